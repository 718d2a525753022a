"""Moves multiplications into the weights, where their owner does them in the clear.

Sharing rounds each weight to 2^-18, so a weight that folding has made smaller keeps fewer digits. The program may not
depend on the weights' values, so we fold only where that cannot matter whatever they are:

- The layer reads normalised rows. Rounding then moves each of its results by about √width·2^-19, or 5e-5 for GPT-2. On
  other inputs, which may be large, there is no such bound.
- Its result goes on into an activation or into attention, whose own error is larger than that.
"""

from __future__ import annotations

import dataclasses

from jax import lax

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node, in_order
from mpc_approx.compiler.passes.simplify import unshaped
from mpc_approx.compiler.patterns import either, kernel, op, reshaped, rewrite, rule, var
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.normalization import Normalize

# Scaling weights down costs them as many bits as it scales by.
_SMALLEST_GAIN = 1 / 8
# The steps between a layer and its activation or attention: heads, biases, rotary positions and the key-value cache.
_ON_THE_WAY = {*clear.MOVES, "add", "sub", "neg", "mul", "concatenate", "select_n", "dynamic_update_slice", "gather"}


def _sums_the_last_axis(node: Node) -> bool:
    (summed, _), (stacked, _) = node.params["dimension_numbers"]
    return tuple(summed) == (len(node.inputs[0].shape) - 1,) and not stacked


def _is_vector(node: Node) -> bool:
    """Whether it has one entry for each place on the last axis."""
    return bool(node.shape) and node.size == node.shape[-1]


_ROWS = kernel(Normalize, name="rows", role="activation").where(lambda node: not node.kernel.factor_only)
_MATRIX = var("matrix", dtype="float", role="weight")
_SCALED_ROWS = _ROWS * var("scale", role="weight").where(_is_vector)
_NORM_LAYER = either(_SCALED_ROWS + var("bias", role="weight").where(_is_vector), _SCALED_ROWS)
_DENSE = op("dot_general", var(dtype="float", role="activation"), _MATRIX).where(_sums_the_last_axis)
_DENSE_ON_ROWS = op("dot_general", reshaped(_ROWS), _MATRIX).where(_sums_the_last_axis)
_PLUS_WEIGHT = var("inner", role="activation") + var(role="weight")
_PRODUCT_OF_ACTIVATIONS = op({"dot_general", "mul"}, var(role="activation"), var(role="activation"))


def fold_norm_scales(graph: Graph) -> Graph:
    return rewrite(graph, _fold_norm_scale)


def fold_activation_gains(graph: Graph) -> Graph:
    return rewrite(graph, _fold_gain)


@rule(op("dot_general", reshaped(_NORM_LAYER).named("h"), _MATRIX).where(_sums_the_last_axis))
def _fold_norm_scale(
    builder: Builder,
    graph: Graph,
    original: Node,
    root: Node,
    h: Node,
    rows: Node,
    scale: Node,
    matrix: Node,
    bias: Node | None = None,
) -> Node | None:
    """(rows·scale + bias) @ W is rows @ (scale·W) + bias @ W."""
    width = rows.shape[-1]
    if {h.shape[-1], scale.size, (bias or scale).size} != {width} or not _can_take_a_scale(graph, original):
        return None
    # The product with the scale goes only if no reader needs it. Else we fold just to let an activation's gain follow.
    readers = _readers(graph, unshaped(original.inputs[0]))
    if not all(reader and _can_take_a_scale(graph, reader) for reader in readers) and not _activation(graph, original):
        return None
    (summed_axis,) = root.params["dimension_numbers"][0][1]
    column = builder.reshape(scale, [width if axis == summed_axis else 1 for axis in range(len(matrix.shape))])
    y = builder.with_inputs(root, [builder.reshape(rows, h.shape), builder.bind(lax.mul_p, matrix, column)])
    if bias is None:
        return y
    row = builder.reshape(bias, (1,) * (len(h.shape) - 1) + (width,))
    return builder.bind(lax.add_p, y, builder.bind(root.primitive, row, matrix, **root.params))


@rule(kernel(Activation, var("x")).where(lambda node: node.kernel.stretch == 1))
def _fold_gain(builder: Builder, graph: Graph, original: Node, root: Node, x: Node) -> Node | None:
    """An activation first scales its input down, which takes a truncation. The layer before it can do that instead."""
    dense = original.inputs[0]
    while inner := _inside_bias(dense):
        dense = inner
    if not _DENSE_ON_ROWS.match(dense) or _activation(graph, dense) is not original or is_tied(graph, dense.inputs[1]):
        return None
    gain, *other_gains = {piece.gain for piece in root.kernel.fit.pieces}
    if other_gains or not _SMALLEST_GAIN <= gain < 1:
        return None
    return builder.kernel(dataclasses.replace(root.kernel, stretch=1 / gain), _scaled_layer(builder, x, gain))


def _scaled_layer(builder: Builder, node: Node, gain: float) -> Node:
    """A dense layer with its matrix and its biases multiplied by the gain."""
    inner = _inside_bias(node)
    operands = []
    for x in node.inputs:
        if x.is_weight:
            operands.append(builder.times(x, gain))
        elif x is inner:
            operands.append(_scaled_layer(builder, x, gain))
        else:
            operands.append(x)
    return builder.with_inputs(node, operands)


def _inside_bias(node: Node) -> Node | None:
    """The operand of a step that only adds a bias or reshapes."""
    found = either(_PLUS_WEIGHT, op("reshape", var("inner"))).match(node)
    return found.inner if found else None


def _activation(graph: Graph, node: Node) -> Node | None:
    """The activation that alone reads a dense layer."""
    reader, *others = graph.users[node]
    if reader is None or others:
        return None
    if isinstance(reader.kernel, Activation):
        return reader
    return _activation(graph, reader) if _inside_bias(reader) is node else None


def _can_take_a_scale(graph: Graph, node: Node) -> bool:
    return bool(_DENSE.match(node)) and not is_tied(graph, node.inputs[1]) and _feeds_an_approximation(graph, node)


def _feeds_an_approximation(graph: Graph, dense: Node) -> bool:
    """Whether the layer's result reaches an activation, a gate or attention before any other layer."""
    waiting, seen = [dense], {dense}
    while waiting:
        for reader in filter(None, graph.users[waiting.pop()]):
            if isinstance(reader.kernel, Activation) or _PRODUCT_OF_ACTIVATIONS.match(reader):
                return True
            is_head_norm = isinstance(reader.kernel, Normalize) and reader.shape[-1] < dense.shape[-1]
            if (reader.op in _ON_THE_WAY or is_head_norm) and reader not in seen:
                seen.add(reader)
                waiting.append(reader)
    return False


def is_tied(graph: Graph, matrix: Node) -> bool:
    """Whether the matrix, in any layout, also serves something else. To change it would be to share it twice."""

    def reads_it_on_spu(reader: Node | None) -> bool:  # A folded bias reads it too, but on the owner's side.
        return not (reader and reader.is_weight and reader.size < matrix.size)

    layouts = in_order([matrix], skip=lambda node: node.size != matrix.size)
    return any(sum(map(reads_it_on_spu, graph.users[layout])) > 1 for layout in layouts)


def _readers(graph: Graph, node: Node) -> list[Node | None]:
    """What reads the node, directly or through a reshape. None stands for being an output."""
    return [
        each
        for reader in graph.users[node]
        for each in (_readers(graph, reader) if reader and reader.op == "reshape" else [reader])
    ]
