"""Which arrays may hold masks that arrived in an input.

Any secret might hold one, and guarding all arithmetic would double its cost. So an input is suspected only where the
program goes on to do what is done with masks: a softmax, a maximum, a test for infinity.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Graph, Node
from mpc_approx.compiler.passes.masks.levels import LARGE
from mpc_approx.compiler.patterns import kernel, op, scalar, var
from mpc_approx.kernels.exponential import Exp
from mpc_approx.kernels.rows import compact

Signs = frozenset[int]
NEGATIVE, POSITIVE, BOTH = frozenset({-1}), frozenset({1}), frozenset({-1, 1})

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# Each entry of the result is an entry of an operand, give or take an ordinary value.
SELECTIONS = {
    *clear.MOVES, "select_n", "concatenate", "pad", "rev", "convert_element_type", "cast", "clamp",
    "gather", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter-min", "scatter-max",
    "reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min", "cummax", "cummin", "sort", "top_k",
    "logsumexp", "log_softmax",
}  # fmt: skip
# The sign of the masks that each of these functions ignores.
_IGNORED_BY = {
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", "exp"), NEGATIVE),
    **dict.fromkeys(("reduce_max", "argmax", "top_k"), NEGATIVE),
    **dict.fromkeys(("reduce_min", "argmin"), POSITIVE),
}
# No product reaches this, so only a mask is worth comparing with it.
_BEYOND_PRODUCTS = 2.0**26
# A larger factor is not one over a temperature.
_LARGEST_SCALE = 2.0**20
_COMPARISON_WITH_NUMBER = (op(COMPARISONS, var("x"), scalar("bound")), op(COMPARISONS, scalar("bound"), var("x")))
_RECTIFIER = op("max", var(), scalar().where(lambda node: (node.scalar or 0) >= 0))
_DECAY = kernel(Exp).where(lambda node: node.kernel.rate < 0)


def function_of(node: Node) -> str:
    return node.kernel.name if node.kernel else node.op


def expected_masks(graph: Graph) -> dict[Node, Signs]:
    """For each node that the program treats as if it held masks, their signs."""
    expected: dict[Node, Signs] = collections.defaultdict(frozenset)
    for node in reversed(graph.nodes):
        for operand, signs in (*_looked_for(node), *_passed_back(node, expected.get(node, frozenset()))):
            if operand.is_float and not operand.is_constant:
                expected[operand] |= signs
    return dict(expected)


def _looked_for(node: Node) -> Iterator[tuple[Node, Signs]]:
    if signs := _IGNORED_BY.get(function_of(node)):
        signs = POSITIVE if _DECAY.match(node) else signs
        yield from ((x, signs) for x in node.inputs)
    for pattern in _COMPARISON_WITH_NUMBER:
        if (found := pattern.match(node)) and abs(found.bound) >= _BEYOND_PRODUCTS:
            yield found.x, NEGATIVE if found.bound < 0 else POSITIVE


def _passed_back(node: Node, signs: Signs) -> Iterator[tuple[Node, Signs]]:
    """The operands from which masks of these signs could come."""
    if _RECTIFIER.match(node):
        signs -= NEGATIVE
    if not signs:
        return
    function, opposite = function_of(node), frozenset(-sign for sign in signs)
    if function in SELECTIONS or function in ("add", "scatter-add", "max", "min"):
        yield from ((x, signs) for x in node.inputs)
    elif function == "sub":
        yield from zip(node.inputs, (signs, opposite), strict=True)
    elif function in ("neg", "abs"):
        yield node.inputs[0], opposite if function == "neg" else BOTH
    elif function in ("mul", "div"):
        for x, factor in [node.inputs, node.inputs[::-1]] if function == "mul" else [node.inputs]:
            if factor.is_constant:
                values = compact(factor.value)
                # A factor such as -1e4 is itself the mask, and x says where it goes.
                if np.all((values > -LARGE) & (values < _LARGEST_SCALE)):
                    yield from ((x, each) for each, side in ((signs, 1), (opposite, -1)) if np.any(values * side > 0))
            elif _is_temperature(factor, x):
                yield x, signs


def _is_temperature(factor: Node, x: Node) -> bool:
    """One number for all, or one for each row. A weight for each channel is a normalisation's scale instead."""
    return factor.size < x.size and (factor.size == 1 or (factor.shape[-1] == 1 and not factor.is_weight))
