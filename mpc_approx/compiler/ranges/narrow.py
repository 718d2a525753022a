"""Takes the narrow circuits wherever a range can be proven, and lists what the weights' owner must then prove.

The ranges are constants, and no value is read here, so the program still depends on shapes alone.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax import lax

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.passes.simplify import unbroadcast
from mpc_approx.compiler.patterns import op, var
from mpc_approx.compiler.ranges.affine import Analysis, Bound, Values
from mpc_approx.errors import RangeError, UsageError
from mpc_approx.kernels import attention
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.matmul import Matmul
from mpc_approx.kernels.narrow_activation import ACTIVATION_RANGE, NarrowActivation
from mpc_approx.kernels.narrow_softmax import DEEPEST_MASK, SCORE_RANGE, NarrowSoftmax
from mpc_approx.kernels.rows import compact
from mpc_approx.kernels.softmax import Softmax
from mpc_approx.kernels.spans import visible_count

# Below these sizes, padding and the fixed number of rounds outweigh what packing saves.
_FEWEST_ACTIVATIONS = 256
_FEWEST_ROWS, _SHORTEST_ROW = 128, 48
# Bounding a secret mask costs as much for each of its entries as packing saves on this many scores.
_SCORES_PER_SECRET_MASK = 4


@dataclass(frozen=True)
class Premise:
    """What must hold of the weights for a narrow circuit to be right on every input."""

    what: str
    layer: str
    bound: Bound
    limit: float

    @functools.cached_property
    def name(self) -> str:
        """Equal for premises that say the same, in programs for any shapes."""
        return hashlib.sha256(repr((self.bound.key, self.limit)).encode()).hexdigest()[:20]

    def prove(self, values: Values) -> None:
        """Raises unless the weights meet it. The message holds no number that comes from them."""
        with np.errstate(all="ignore"):
            bound = self.bound.compute(values)
        if np.isnan(bound):
            raise UsageError("The weights hold NaN, which SPU would turn into 0. `mpc-approx check` names the layer.")
        if bound > self.limit:
            raise RangeError(self.what, self.layer)


def narrow(graph: Graph, proven: Collection[str] | None = None) -> tuple[Graph, list[Premise]]:
    """The graph with narrow circuits, and their premises. With `proven`, only premises of those names are used."""
    narrowing = _Narrowing(graph, proven)
    return graph.rewritten_knowing(narrowing.replace), narrowing.premises


class _Narrowing:
    def __init__(self, graph: Graph, proven: Collection[str] | None) -> None:
        self._graph, self._proven, self._analysis = graph, proven, Analysis()
        self.premises: list[Premise] = []

    def replace(self, builder: Builder, node: Node, original: Node) -> Node | None:
        if isinstance(node.kernel, Activation):
            return self._activation(builder, node)
        if type(node.kernel) is Softmax:
            return self._softmax(builder, node)
        if isinstance(node.kernel, Matmul):
            for side, operand in enumerate(original.inputs):
                has_other_readers = any(len(self._graph.users[x]) > 1 for x in (operand, _before_stacking(operand)))
                if not has_other_readers and (found := self._attention(builder, node, side)):
                    return found
        return None

    def _may_assume(self, premise: Premise) -> bool:
        if self._proven is not None and premise.name not in self._proven:
            return False
        self.premises.append(premise)
        return True

    def _activation(self, builder: Builder, node: Node) -> Node | None:
        bound = self._analysis.element_bound(node.inputs[0])
        if bound is None or node.size < _FEWEST_ACTIVATIONS or not node.kernel.holds_when_blurred:
            return None
        premise = Premise(f"the input of {node.kind}", node.path, bound, ACTIVATION_RANGE / node.kernel.stretch)
        return builder.kernel(NarrowActivation(node.kernel), *node.inputs) if self._may_assume(premise) else None

    def _softmax(self, builder: Builder, node: Node) -> Node | None:
        softmax, row = node.kernel, node.shape[-1]
        if len(node.inputs) > 1 or row < _SHORTEST_ROW or node.size < row * _FEWEST_ROWS or softmax.scale <= 0:
            return None
        parts = _split(builder, node.inputs[0], self._analysis)
        if parts is None:
            return None
        x, bound, mask = parts
        if mask is not None:
            if not mask.is_constant and mask.size * _SCORES_PER_SECRET_MASK > node.size:
                return None
            x = builder.bind(lax.add_p, x, _bounded(builder, mask, DEEPEST_MASK / softmax.scale))
        if not self._may_assume(Premise("every attention score", node.path, bound, SCORE_RANGE / softmax.scale)):
            return None
        return builder.kernel(NarrowSoftmax(softmax.scale, softmax.spans, choice=softmax.choice), x)

    def _attention(self, builder: Builder, node: Node, side: int) -> Node | None:
        probabilities, values = _before_stacking(node.inputs[side]), node.inputs[1 - side]
        softmax, product = probabilities.kernel, node.kernel
        if type(softmax) not in (Softmax, NarrowSoftmax) or len(probabilities.inputs) > 1:
            return None
        *outer, row = node.inputs[side].shape
        sums_rows = tuple(product.dimensions[0][side]) == (len(outer),)
        if not sums_rows or product.spans or product.order_only or row > attention.MAX_ROW:
            return None
        if visible_count(probabilities.shape, softmax.spans) <= node.size:  # There are no fewer results to divide.
            return None
        bound = self._analysis.element_bound(values)
        if bound is None or not self._may_assume(
            Premise("every attended value", node.path, bound, attention.VALUE_RANGE)
        ):
            return None
        scores = builder.reshape(probabilities.inputs[0], node.inputs[side].shape)
        return builder.kernel(attention.Attend(softmax, product, side), scores, values)


def _before_stacking(node: Node) -> Node:
    """The node before a reshape that leaves its matrices as they are, as PyTorch's merges the batch with the heads."""
    is_stacking = node.op == "reshape" and len(node.shape) > 1 and node.shape[-2:] == node.inputs[0].shape[-2:]
    return node.inputs[0] if is_stacking else node


class _Split(NamedTuple):
    """The input of a softmax as scores + mask. The mask is all else that is added, before any broadcast."""

    scores: Node
    bound: Bound
    mask: Node | None = None


_SCORES_AND_TERM = op(("add", "sub"), var("x"), var("term"))


def _split(builder: Builder, node: Node, analysis: Analysis) -> _Split | None:
    if bound := analysis.score_bound(node):
        return _Split(node, bound)
    for found in _SCORES_AND_TERM.matches(node):
        if found.x.shape == node.shape and (inner := _split(builder, found.x, analysis)):
            term = unbroadcast(found.term)
            term = builder.bind(lax.neg_p, term) if node.op == "sub" else term
            return inner._replace(mask=term if inner.mask is None else builder.bind(lax.add_p, inner.mask, term))
    if node.op == "select_n" and len(node.inputs) == 3:
        which, *cases = node.inputs
        for kept in 0, 1:
            if cases[1 - kept].is_constant and (inner := _split(builder, cases[kept], analysis)):
                zero, select = builder.literal(0, node.dtype), functools.partial(_select, builder, which, kept)
                return _Split(select(inner.scores, zero), inner.bound, select(inner.mask or zero, cases[1 - kept]))
    return None


def _select(builder: Builder, which: Node, place: int, chosen: Node, other: Node) -> Node:
    """`select_n` with `chosen` as its case at this place, in the smallest shape that its operands broadcast to."""
    operands = [unbroadcast(x) for x in (which, *((other, chosen) if place else (chosen, other)))]
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    return builder.bind(lax.select_n_p, *(builder.broadcast(x, shape) for x in operands))


def _bounded(builder: Builder, mask: Node, depth: float) -> Node:
    """A mask from −depth to 0 that gives the same softmax. Each row's top becomes 0, and what is deeper is raised."""
    if mask.is_constant:
        finite = np.nan_to_num(np.atleast_1d(compact(mask.value))).astype(np.float64)
        bounded = np.maximum(finite - finite.max(-1, keepdims=True), -depth)
        return builder.literal(np.broadcast_to(bounded.astype(mask.dtype), mask.shape or (1,)).reshape(mask.shape))
    if not mask.shape:
        return builder.literal(0, mask.dtype)
    tops = builder.reshape(builder.bind(lax.reduce_max_p, mask, axes=(len(mask.shape) - 1,)), (*mask.shape[:-1], 1))
    return builder.bind(lax.max_p, builder.bind(lax.sub_p, mask, tops), builder.literal(-depth, mask.dtype))
