"""Traces a function with a tracer standing in for each secret array that it closes over.

The function then never sees their values, so nothing that it does with them can shape the program: not a slice, a
scaled copy or a maximum either. What it computes from no such array, such as a mask, is public.
"""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mpc_approx.compiler.graph import SECRET, WEIGHT, Node
from mpc_approx.compiler.tracing import jaxprs, secrecy
from mpc_approx.compiler.tracing.secrecy import ClosedOver, ClosedOverArrays, Withheld
from mpc_approx.compiler.tracing.trace import Arguments, Trace, trace_function
from mpc_approx.errors import UsageError

_REMEDIES = "Pass it as an argument, or mark it with mpc_approx.public(array) if every party may read it."
# Stand-ins in a class or a module are seen by every thread, so only one trace has them at a time.
_lock = threading.RLock()


@dataclass(frozen=True)
class GuardedTrace:
    """A trace whose inputs are the arguments' arrays, then the stand-ins, then any outer tracers."""

    trace: Trace
    stand_ins: dict[Node, ClosedOver]

    @property
    def used(self) -> dict[Node, ClosedOver]:
        return {node: array for node, array in self.stand_ins.items() if self.trace.graph.users.get(node)}


def trace_refusing_secrets(function: Callable[..., Any], arguments: Arguments) -> GuardedTrace:
    """For `approximate()`, which cannot add inputs to a program. All of the arguments' arrays count as secret."""
    with _lock:
        arrays = ClosedOverArrays(arguments.bind(function))
        guarded = _trace(arrays, arrays.secret, arguments, [SECRET] * len(arguments.arrays), SECRET)
    if used := list(guarded.used.values()):
        others = f", and {len(used) - 1} more" if len(used) > 1 else ""
        raise UsageError(
            f"The function closes over the array {used[0]}{others}. It would become a constant of the program, which "
            f"every party can read. {_REMEDIES}"
        )
    return guarded


def refuse_secrets(function: Callable[..., Any], arguments: Arguments, jaxpr: Any) -> GuardedTrace | None:
    """For a function that has been traced to `jaxpr` already. Traces it again only if it may hold a secret array."""
    # A table that NumPy computed is a NumPy array. One of JAX's is seldom made while tracing.
    made_by_jax = [x for x in jaxprs.constants(jaxpr) if isinstance(x, jax.Array) and not secrecy.is_public(x)]
    with _lock:
        if ClosedOverArrays(arguments.bind(function)).secret or any(map(secrecy.looks_secret, made_by_jax)):
            return trace_refusing_secrets(function, arguments)
    _require_no_secret_constant(jaxpr, [])
    return None


def trace_with_secrets_as_weights(
    function: Callable[..., Any], arguments: Arguments, roles: Sequence[str]
) -> GuardedTrace:
    """For `prepare`. Once a function is seen to close over weights, its small arrays count as weights too."""
    for leaf in arguments.static.values():
        held = ClosedOverArrays([leaf])
        if secrecy.is_from_torch(leaf) or held.secret or held.small:
            raise UsageError(
                f"The weights or inputs hold a {type(leaf).__name__}, whose arrays JAX cannot see, so they would not "
                "be shared. Pass NumPy or JAX arrays in dicts, lists, tuples or a class that is registered as a pytree."
            )
    with _lock:
        arrays = ClosedOverArrays(arguments.bind(function))
        guarded = _trace(arrays, arrays.secret, arguments, roles, WEIGHT)
        if guarded.used and arrays.small:
            guarded = _trace(arrays, arrays.secret + arrays.small, arguments, roles, WEIGHT)
    return guarded


def _trace(
    arrays: ClosedOverArrays, hidden: Sequence[ClosedOver], arguments: Arguments, roles: Sequence[str], role: str
) -> GuardedTrace:
    count = len(arguments.arrays)

    def trace_hiding(some: Sequence[ClosedOver]) -> Trace:
        def with_stand_ins(*given: jax.Array) -> Any:
            with arrays.replaced(some, given[count:]) as function:
                return function(*given[:count])

        return trace_function(
            with_stand_ins,
            [*arguments.arrays, *(array.abstract for array in some)],
            [*roles, *[role] * len(some)],
            names=[*range(count), *(array.name for array in some)],
            reuse_traces=not some,  # A cached trace would hold the arrays themselves, or dead stand-ins.
        )

    existing = [*jax.live_arrays(), *(owner for array in hidden for owner in _owners(array.value))]
    try:
        trace = trace_hiding(hidden)
    except UsageError:
        raise
    except Exception as error:
        if (culprit := _first_that_is_read(hidden, trace_hiding)) is None:
            raise
        raise UsageError(
            f"The function reads the values of the array {culprit}, which it closes over, with NumPy or Python. They "
            f"would shape the program, which every party can read. Compute with jax.numpy instead. {_REMEDIES}"
        ) from error
    _require_no_secret_constant(trace.jaxpr, existing)
    _keep_cached_tables_public(arrays.that_are_new(), trace.jaxpr)
    return GuardedTrace(trace, dict(zip(trace.graph.inputs[count:], hidden, strict=False)))


def _first_that_is_read(
    hidden: Sequence[ClosedOver], trace_hiding: Callable[[Sequence[ClosedOver]], Trace]
) -> ClosedOver | None:
    """The array whose stand-in made the trace fail, or None if it fails with the arrays themselves too."""
    withheld = [array for array in hidden if isinstance(array.value, Withheld)]
    at_hand = [array for array in hidden if not isinstance(array.value, Withheld)]

    def fails(count: int) -> bool:
        try:
            trace_hiding([*withheld, *at_hand[:count]])
        except Exception:
            return True
        return False

    if not at_hand or fails(0):
        return None
    return at_hand[bisect.bisect_left(range(1, len(at_hand)), True, key=fails)]


def _require_no_secret_constant(jaxpr: Any, existing: Sequence[Any]) -> None:
    """Catches the arrays that got no stand-in, because they are kept where Python cannot find or replace them."""
    existed = {id(array) for array in existing}
    for constant in filter(secrecy.is_concrete_array, jaxprs.constants(jaxpr)):
        owners = list(_owners(constant))
        is_old = any(id(x) in existed or secrecy.is_marked_secret(x) or secrecy.is_from_torch(x) for x in owners)
        if is_old and not any(map(secrecy.is_public, owners)) and secrecy.looks_secret(constant):
            raise UsageError(
                f"The function uses an array of shape {constant.shape} and dtype {constant.dtype} that is not among "
                f"its arguments. It would become a constant of the program, which every party can read. {_REMEDIES}"
            )


def _keep_cached_tables_public(new_arrays: Sequence[Any], jaxpr: Any) -> None:
    """A table that the function computed, used and cached in this trace is still public in the next one."""
    constants = [x for x in jaxprs.constants(jaxpr) if isinstance(x, np.ndarray)]
    viewed = {id(owner) for constant in constants for owner in _owners(constant)}
    for array in new_arrays:
        copies = (x for x in constants if x.shape == array.shape and isinstance(array, np.ndarray))
        is_used = id(array) in viewed or any(np.array_equal(x, array.astype(x.dtype)) for x in copies)
        if is_used and not secrecy.is_marked_secret(array):
            secrecy.public(array)


def _owners(array: Any) -> Iterator[Any]:
    """The array, and the objects whose memory it is a view of."""
    while isinstance(array, np.ndarray | memoryview):
        yield array
        array = array.obj if isinstance(array, memoryview) else array.base
    if array is not None:
        yield array
