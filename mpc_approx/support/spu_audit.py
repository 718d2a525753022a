"""The last check on a program: its compiled text may hold only operations that are known to keep secrets.

An operation is on the list if, by SPU's source, it opens nothing but masked or freshly shuffled values, and its traffic
does not depend on any secret. `compiler.audit` refuses the same things earlier, where it can still name the layer. This
one sees what SPU will really run, including what XLA and SPU's own passes made.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from mpc_approx.errors import UsageError

_STRUCTURE = "func.func pphlo.return pphlo.free pphlo.constant pphlo.iota pphlo.epsilon pphlo.rng"
_ARITHMETIC = """
    abs add and atan2 bitcast_convert ceil clamp complex convert convolution cosine divide dot dot_general equal
    exponential exponential_minus_one floor greater greater_equal imag less less_equal log log_plus_one logistic maximum
    minimum multiply negate not not_equal or popcnt power real reciprocal remainder round_nearest_afz round_nearest_even
    rsqrt select shift_left shift_right_arithmetic shift_right_logical sign sine sqrt subtract tanh xor
"""
_MOVES = "broadcast broadcast_as concatenate pad reshape reverse slice transpose"
_REDUCTIONS = "argmax maxpool_scatter reduce reduce_window select_and_scatter"
# On a secret, `if` and `case` run every branch. `sort` is a fixed network, and `simple_sort` is a radix sort.
_CONTROL = "case if while simple_sort sort"
_CALLS = "mhlo.erf mhlo.is_finite spu.prefer_a spu.epsilon spu.make_cached_var spu.drop_cached_var"
_SAFE = frozenset(
    _STRUCTURE.split()
    + _CALLS.split()
    + [f"pphlo.{name}" for name in f"{_ARITHMETIC} {_MOVES} {_REDUCTIONS} {_CONTROL}".split()]
)
# Their results are public, whatever their operands: one reads only a shape, and SPU answers the other with True.
_IGNORE_VALUES = frozenset({"pphlo.broadcast_as", "mhlo.is_finite"})

_USE_THE_REWRITES = "Run the function under `mpc_approx.approximate()` or `prepare`, which rewrite it safely"
_SECRET_READ = (
    f"reads at a secret index, which gives away most of the index. {_USE_THE_REWRITES}, or multiply by a one-hot"
)
_SECRET_WRITE = f"writes at a secret index, which SPU would open. {_USE_THE_REWRITES}, or use `jnp.where`"
_OPENS_COMPARISONS = f"opens comparisons of secrets, which show their ties. {_USE_THE_REWRITES}, or slice `jnp.sort`"
_OPENS = "opens a secret to every party. Return the value instead, and reveal it to its receiver alone"


class _Condition(NamedTuple):
    """An operation is safe only if its operands from `first_public` on are public. Otherwise it does `harm`."""

    first_public: int
    harm: str


_SAFE_ON_PUBLIC = {
    "pphlo.dynamic_slice": _Condition(1, _SECRET_READ),
    "spu.gather": _Condition(1, _SECRET_READ),
    # The operands are the array, the update and the indices. If the first index is secret, SPU compares it with every
    # position. If it is public, even only at run time, SPU opens the others.
    "pphlo.dynamic_update_slice": _Condition(3, _SECRET_WRITE),
    "mhlo.topk": _Condition(0, _OPENS_COMPARISONS),
    "spu.reveal": _Condition(0, _OPENS),
    "spu.dbg_print": _Condition(0, _OPENS),
}

# One step of the program, at any depth: its operation, the function that it calls if any, and the rest of its line.
_STEP = re.compile(r'^ *(?:%[^=\n]*= )?"?(\w+\.[\w.]+)"?(?: @"?([\w.]+))?(.*)', re.MULTILINE)
_SECRET = "!pphlo.secret"
_SECRET_CONDITION = re.compile(r"secret<i1>>\n *\} do \{")


def require_safe(text: str) -> None:
    """Refuses a program, given as SPU's compiler prints it, that could leak a secret."""
    for step in _STEP.finditer(text):
        operation, callee, rest = step.groups()
        name = callee or operation if operation == "pphlo.custom_call" else operation
        if reason := _objection(name, rest):
            raise UsageError(f"The compiled program is refused: SPU's operation {name.split('.')[-1]} {reason}.")
    if _SECRET_CONDITION.search(text):
        raise UsageError(
            "The compiled program is refused: SPU's operation while has a secret condition, and the number of turns "
            "cannot be hidden. Loop a fixed number of times, and keep the result with `jnp.where`."
        )


def compile_safely(compile_: Callable[[Any, Any], bytes], source: Any, options: Any) -> bytes:
    """Stands in for `spu.api.compile`, which is `compile_`, so that a user's own device gets only audited programs."""
    options = copy.copy(options)
    options.disable_partial_sort_optimization = True  # That pass turns a slice of a sort into SPU's top-k.
    code = compile_(source, options)
    require_safe(code.decode())
    return code


def _objection(name: str, rest: str) -> str | None:
    """What is wrong with a step, which ends in `: (operand types) -> result types` unless all have one type."""
    operands, arrow, results = rest.rpartition(" : ")[2].partition(" -> ")
    if name in _SAFE_ON_PUBLIC:
        first_public, harm = _SAFE_ON_PUBLIC[name]
        must_be_public = operands.split(", ")[first_public:] if arrow else [operands]
        return harm if any(_SECRET in operand for operand in must_be_public) else None
    if name not in _SAFE:
        return "is not known to keep secrets. Write the function without it"
    if arrow and _SECRET in operands and _SECRET not in results and name not in {"func.func", *_IGNORE_VALUES}:
        return _OPENS
    return None
