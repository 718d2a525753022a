"""Refuses what is left to stock SPU and would leak, fail or come out wrong there, and counts what is only costly."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from mpc_approx import _compat
from mpc_approx.compiler.graph import Graph, Node
from mpc_approx.compiler.passes.choose import ledger_at
from mpc_approx.compiler.recognize.indexing import has_secret_index
from mpc_approx.compiler.tracing import control_flow
from mpc_approx.errors import UnsupportedError
from mpc_approx.policy.ledger import Ledger

# Stock operations that are safe on secrets, and why each deserves a look all the same.
HAZARDS = {
    "div": "costs 1,400 bytes an element, and is wrong for divisors above 2^18",
    "sqrt": "costs 1,800 bytes an element, and is wrong from 2^17 up",
    "rsqrt": "costs 1,500 bytes an element, and is wrong from 2^17 up",
    "exp": "explodes below -512",
    "logistic": "is wrong for large inputs",
    **dict.fromkeys(("log", "log1p", "expm1", "exp2", "pow", "erf", "erfc", "tanh"), "is costly"),
    **dict.fromkeys(("sin", "cos", "asin", "acos", "atan", "atan2"), "is costly"),
    **dict.fromkeys(("floor", "ceil", "round", "rem"), "is costly, as it takes a number apart into bits"),
    **dict.fromkeys(("sort", "argmax", "argmin"), "is costly"),
}
# By SPU's source, these open nothing, and their traffic depends on shapes alone. Indices must be public.
_SAFE = {
    *HAZARDS, "mpc_kernel", "scan", "while", "cond",
    "add", "sub", "neg", "mul", "integer_pow", "abs", "sign", "max", "min", "clamp", "nextafter",
    "dot_general", "conv_general_dilated", "complex", "real", "imag", "conj",
    "eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to", "is_finite", "select_n", "convert_element_type",
    "and", "or", "xor", "not", "shift_left", "shift_right_arithmetic", "population_count",
    "reshape", "transpose", "broadcast_in_dim", "slice", "concatenate", "pad", "rev",
    "gather", "dynamic_slice", "dynamic_update_slice",
    "scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max",
    "reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "reduce_xor",
    "reduce_window_sum", "reduce_window_max", "reduce_window_min",
    "cumsum", "cumprod", "cummax", "cummin",
}  # fmt: skip
# SPU lacks these even for public operands.
_MISSING = {"tan", "fft", "clz", "reduce_precision", "eigh", "eig", "svd", "schur", "igamma", "igammac"}

_FIT = "Replace it by a fit on the range that you need: see mpc_approx.fit."
_IN_THE_CLEAR = "Compute it before sharing or after revealing, or write it with products, sums and divisions."
_REMEDIES = {
    **dict.fromkeys(("tan", "erf_inv", "lgamma", "digamma", "igamma", "igammac", "bessel_i0e", "bessel_i1e"), _FIT),
    "fft": "Multiply by the matrix of the transform instead.",
    "bitcast_convert_type": "SPU holds no IEEE bits. Use arithmetic or comparisons instead.",
    "shift_right_logical": "SPU's words are wider than the dtype. Shift by a constant, or use an unsigned dtype.",
    "reduce_precision": "All floats have one precision on SPU, so leave it out.",
    **dict.fromkeys(("reduce", "reduce_window"), "Use a reduction that JAX names, such as a sum or a maximum."),
}


def audit(graph: Graph, ledger: Ledger) -> None:
    """Raises for the first operation that must not reach SPU, and fills `ledger.remaining`."""
    # `approximate()` takes all inputs for secrets, though the device may be given public ones. There, loops are left to
    # the audit of the compiled program, which knows.
    knows_roles = any(node.is_weight for node in graph.inputs)
    for node in graph.nodes:
        if not node.inputs:
            continue
        problem = _problem(node) or (_secret_loop(node) if knows_roles else None)
        if problem and not ledger.baseline:
            raise UnsupportedError(node.op, node.path, *problem)
        if _is_hazard(node):
            remaining = ledger_at(node, ledger).remaining
            remaining[node.op] = remaining.get(node.op, 0) + 1


def describe_hazard(op: str) -> str:
    return HAZARDS.get(op, "gives away secret indices or ties")


def _is_hazard(node: Node) -> bool:
    if node.is_weight:  # Its owner computes it.
        return False
    if node.op == "div" and node.is_float:
        return node.inputs[1].is_secret
    return has_secret_index(node) or (node.is_secret and (node.op in HAZARDS or node.op == "top_k"))


def _problem(node: Node) -> tuple[str, str] | None:
    """What is wrong with running the node on SPU, and the remedy."""
    if _reads_past_the_end(node):
        rows, last = node.inputs[0].shape[0], int(node.inputs[1].value.max())
        return (
            f"reads row {last:,} of a table of {rows:,}, which gives NaN on plain JAX",
            "If this is a table of positions, the input is too long for the model: shorten it.",
        )
    if node.is_constant or node.is_weight:  # These are computed in the clear.
        return None
    if node.primitive in _compat.RANDOM_PRIMITIVES or node.op in ("rng_bit_generator", "rng_uniform"):
        return (
            "draws random numbers from a key that is known only on SPU, where JAX's generators do not work",
            "Draw them first, and pass them as a secret input. If the key may be public, close over it, and loop with "
            "scan or fori_loop.",
        )
    if has_secret_index(node):
        return "would give away its secret indices", "Use .at[].set, add, multiply, min or max, which we can hide."
    if node.op == "conv_general_dilated" and node.params["batch_group_count"] > 1:
        return (
            "is the gradient of a grouped convolution, which SPU cannot run",
            "Write the layer as one convolution for each group.",
        )
    if node.op == "conv_general_dilated" and len(node.params["window_strides"]) > 2:
        return "has more than two spatial axes, which SPU cannot run", "Write it as a sum of 2-D convolutions."
    if node.op in _MISSING:
        return "cannot run on SPU", _REMEDIES.get(node.op, _IN_THE_CLEAR)
    if node.is_secret and node.op not in _SAFE and not _is_safe_on_its_dtypes(node):
        return "is not known to be right and secret on SPU", _REMEDIES.get(node.op, _IN_THE_CLEAR)
    return None


def _secret_loop(node: Node) -> tuple[str, str] | None:
    if node.op != "while" or node.is_weight or not control_flow.bodies(node)[0].outputs[0].is_secret:
        return None
    return "runs for a secret number of turns", "Loop a fixed number of times, and keep the result with `where`."


def _is_safe_on_its_dtypes(node: Node) -> bool:
    return node.op == "shift_right_logical" and bool(jnp.issubdtype(node.dtype, jnp.unsignedinteger))


def _reads_past_the_end(node: Node) -> bool:
    """Whether known indices leave a table, in the mode that JAX's lookups use to show this fault."""
    if node.op != "gather" or not node.is_float or not node.inputs[1].is_constant:
        return False
    if node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or not math.isnan(node.params["fill_value"]):
        return False
    table, indices = node.inputs
    last_starts = np.subtract(table.shape, node.params["slice_sizes"])
    return bool(np.any(indices.value > last_starts[list(node.params["dimension_numbers"].start_index_map)]))
