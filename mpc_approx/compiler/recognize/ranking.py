"""Argmax, top-k and thresholds, each taken before any function that only keeps the order.

An approximation need not rise where its function does, and sigmoid, tanh and softmax give many inputs one value.
"""

from __future__ import annotations

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.passes.prune import same_axis
from mpc_approx.compiler.passes.simplify import scaled
from mpc_approx.compiler.patterns import either, op, rewrite, rule, scalar, var
from mpc_approx.compiler.recognize.operands import activation, as_rows, negated
from mpc_approx.compiler.tracing.capture import inline_function
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.exponential import Exp
from mpc_approx.kernels.selection import Argmax, TopK
from mpc_approx.kernels.softmax import Softmax

_X = var("x", role="secret").where(lambda node: node.size)
_RISING_ACTIVATIONS = {"sigmoid", "log_sigmoid", "tanh", "erf", "softplus", "elu", "celu", "selu"}
_RISING_PRIMITIVES = {"log", "log1p", "expm1", "sqrt", "cbrt"}


def recognize_ranking(graph: Graph) -> Graph:
    return rewrite(graph, _argmax, _top_k, _threshold)


@rule(either(op("argmax", _X), op("argmin", _X.where(lambda node: node.is_float))))
def _argmax(builder: Builder, root: Node, x: Node) -> Node:
    (axis,) = root.params["axes"]
    rows = as_rows(builder, _ordered_alike(builder, x, axis), [axis])
    return builder.kernel(Argmax(root.dtype), rows if root.op == "argmax" else negated(builder, rows))


@rule(op("top_k", _X))
def _top_k(builder: Builder, graph: Graph, original: Node, root: Node, x: Node) -> Node:
    top_k, keys = TopK(root.params["k"]), _ordered_alike(builder, x, len(x.shape) - 1)
    if keys is x or root.result == 1:
        return builder.kernel(top_k, keys, result=root.result)
    # Computed a second time, a value would round otherwise, and no longer equal its entry in a test such as y >= top.
    has_no_other_use = all(user and user.op == "top_k" for user in graph.users[original.inputs[0]])
    if _rises(x) and x.inputs[0] is keys and has_no_other_use:
        return builder.bind(x.primitive, builder.kernel(top_k, keys), **x.params)
    return inline_function(builder, _take_along_rows, x, builder.kernel(top_k, keys, result=1))[0]


def _take_along_rows(x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(x, indices, -1, mode="clip")


_SQUASHED = either(activation("sigmoid", _X, name="y"), activation("tanh", _X, name="y"))
_ORDERS = {"lt", "le", "gt", "ge"}


@rule(either(op(_ORDERS, _SQUASHED, scalar("level")), op(_ORDERS, scalar("level"), _SQUASHED)))
def _threshold(builder: Builder, root: Node, x: Node, y: Node, level: float) -> Node | None:
    """sigmoid(x) > 0.5 is x > 0."""
    is_sigmoid = y.kernel.function == "sigmoid"
    as_tanh = 2 * level - 1 if is_sigmoid else level
    if not -1 < as_tanh < 1:
        return None
    bound = builder.literal(math.atanh(as_tanh) * (2 if is_sigmoid else 1), x.dtype)
    return builder.broadcast(
        builder.bind(root.primitive, *(x if each is y else bound for each in root.inputs)), root.shape
    )


def _rises(node: Node) -> bool:
    """Whether the node is a strictly rising function of each element of its one operand."""
    if isinstance(node.kernel, Activation):
        return node.kernel.function in _RISING_ACTIVATIONS and node.kernel.stretch > 0
    return node.op in _RISING_PRIMITIVES or (isinstance(node.kernel, Exp) and node.kernel.rate > 0)


def _ordered_alike(builder: Builder, x: Node, axis: int | None) -> Node:
    """An earlier node whose elements have the same order along the axis. None stands for the order of all elements."""
    again = functools.partial(_ordered_alike, builder)
    if _rises(x):
        return again(x.inputs[0], axis)
    if isinstance(x.kernel, Softmax) and x.kernel.name in ("softmax", "log_softmax") and axis == len(x.shape) - 1:
        scores, *shown = x.inputs
        hidden = builder.broadcast(builder.literal(-np.inf, x.dtype), x.shape)
        return builder.bind(lax.select_n_p, *shown, hidden, again(scores, axis)) if shown else again(scores, axis)
    inner, factor = scaled(x)
    if inner is not x and factor > 0:
        return x if (earlier := again(inner, axis)) is inner else earlier
    if x.op in ("slice", "transpose", "reshape"):
        return builder.with_inputs(x, [again(x.inputs[0], None if axis is None else _axis_before(x, axis))])
    return x


def _axis_before(moved: Node, axis: int) -> int | None:
    """The axis of the operand that a move turns into this one, if there is one."""
    if moved.op != "reshape":
        return moved.params["permutation"][axis] if moved.op == "transpose" else axis
    return same_axis(moved.shape, axis, moved.inputs[0].shape)
