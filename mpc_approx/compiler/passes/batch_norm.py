"""Folds a BatchNorm's factor into the convolution or dense layer before it.

Sharing rounds the folded weights, which moves each result by about 2^-19 times the length of the layer's input. That is
harmless for an input that an earlier BatchNorm has scaled. Raw input may have any size, so a first layer is left alone.
"""

from __future__ import annotations

from jax import lax

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node, in_order
from mpc_approx.compiler.passes.fold_weights import is_tied
from mpc_approx.compiler.passes.prune import same_axis
from mpc_approx.compiler.patterns import either, kernel, op, rewrite, rule, var
from mpc_approx.kernels.activation import Activation


def _is_batch_norm_factor(node: Node) -> bool:
    """One number for each channel, which the owner derives from a variance."""
    is_vector = node.size > 1 and node.size in node.shape
    return is_vector and any(step.op in ("rsqrt", "sqrt") for step in in_order([node]))


_BATCH_NORM = var("x", dtype="float", role="activation") * var("factor", role="weight").where(_is_batch_norm_factor)
_LAYER = op(
    {"dot_general", "conv_general_dilated"}, var("x", role="activation"), var("matrix", dtype="float", role="weight")
)
_INNER, _SHIFT = var("inner", role="activation"), var(role="weight").where(lambda node: node.size in node.shape)
_BEFORE_THE_FACTOR = either(_INNER + _SHIFT, _INNER - _SHIFT, op({"transpose", "reshape"}, _INNER))
_POOLING = ("reduce_max", "reduce_window_max")
# Activations, pooling, residual sums and the patches of a convolution keep the size of their operands.
_KEEPS_THE_SIZE = either(
    op({*clear.MOVES, "add", "sub", "max", "min", "pad", "concatenate", "gather", "rev", *_POOLING}),
    kernel(Activation),
)


def fold_batch_norms(graph: Graph) -> Graph:
    scaled: set[Node] = set()
    for node in graph.nodes:
        operands = [x for x in node.inputs if not x.is_constant and not x.is_weight]
        if _BATCH_NORM.match(node) or (_KEEPS_THE_SIZE.match(node) and operands and scaled.issuperset(operands)):
            scaled.add(node)

    def is_foldable(node: Node) -> bool:
        """Whether the node is a layer and its biases, and nothing else reads any of them."""
        if len(graph.users[node]) > 1:
            return False
        if layer := _LAYER.match(node):
            return layer.x in scaled and not is_tied(graph, layer.matrix)
        step = _BEFORE_THE_FACTOR.match(node)
        return step is not None and step.inner.size == node.size and is_foldable(step.inner)

    @rule(_BATCH_NORM)
    def fold(builder: Builder, original: Node, root: Node, x: Node, factor: Node) -> Node | None:
        if x.shape != root.shape or not is_foldable(original.inputs[root.inputs.index(x)]):
            return None
        return _times(builder, x, factor, factor.shape.index(factor.size))

    return rewrite(graph, fold)


def _times(builder: Builder, node: Node, factor: Node, axis: int) -> Node | None:
    """The node with each place on an axis multiplied by its factor, if that axis comes from the layer's matrix."""

    def multiplied(weight: Node, along: int) -> Node:
        shape = [factor.size if each == along else 1 for each in range(len(weight.shape))]
        return builder.bind(lax.mul_p, weight, builder.reshape(factor, shape))

    inner_axis = _axis_in_operand(node, axis)
    if inner_axis is None:
        return None
    if layer := _LAYER.match(node):
        return builder.with_inputs(node, [layer.x, multiplied(layer.matrix, inner_axis)])
    (inner,) = (x for x in node.inputs if not x.is_weight)
    folded = _times(builder, inner, factor, inner_axis)
    if folded is None:
        return None
    operands = [folded if x is inner else multiplied(x, axis) for x in node.inputs]
    return builder.with_inputs(node, operands)


def _axis_in_operand(node: Node, axis: int) -> int | None:
    """The axis of a step's operand, or of a layer's matrix, that becomes this axis of the result."""
    if node.op == "transpose":
        return node.params["permutation"][axis]
    if node.op == "reshape":
        return same_axis(node.shape, axis, node.inputs[0].shape)
    if node.op == "conv_general_dilated":
        numbers = node.params["dimension_numbers"]
        return numbers.rhs_spec[0] if axis == numbers.out_spec[1] else None
    if node.op == "dot_general":
        (_, summed), (_, stacked) = node.params["dimension_numbers"]
        free = [each for each in range(len(node.inputs[1].shape)) if each not in (*summed, *stacked)]
        place = axis - (len(node.shape) - len(free))
        return free[place] if place >= 0 else None
    return axis
