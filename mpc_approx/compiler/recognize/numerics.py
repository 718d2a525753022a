"""Gives each division, root, power and transcendental function on secrets a kernel that is right over the ring."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from jax import Array, lax

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.patterns import Rule, either, kernel, op, rewrite, rule, scalar, var
from mpc_approx.compiler.recognize.logarithms import recognize_logarithms
from mpc_approx.compiler.recognize.operands import broadcasting, guard_of, negated
from mpc_approx.compiler.recognize.ranking import recognize_ranking
from mpc_approx.compiler.recognize.roots import over_root, quotient, recognize_roots
from mpc_approx.compiler.tracing.capture import inline_function
from mpc_approx.kernels.division import IntegerQuotient, Remainder
from mpc_approx.kernels.exponential import Exp, Expm1, Log
from mpc_approx.kernels.powers import ConstantPower, Power
from mpc_approx.kernels.waves import Wave

# What depends on weights alone is left for their owner to compute in the clear.
_X = var("x", dtype="float", role="activation").where(lambda node: node.size)
_A, _B = var("a"), var("b")
_NUMERICAL = {
    "div", "rem", "sqrt", "rsqrt", "cbrt", "pow", "integer_pow", "exp", "exp2", "expm1", "log", "log1p",
    "softplus", "sin", "cos",
}  # fmt: skip


def recognize_compositions(graph: Graph) -> Graph:
    """Rankings, logarithms and ratios of exponentials. These must be seen before any rewrite takes them apart."""
    if not _has_numerical_steps(graph):
        return recognize_ranking(graph)
    return recognize_logarithms(recognize_ranking(rewrite(graph, _exp, _exp2, _power_of_a_number)))


def recognize_numerics(graph: Graph) -> Graph:
    """Norms, and then each primitive that is left."""
    if not _has_numerical_steps(graph):
        return graph
    graph = recognize_roots(rewrite(graph, _exp, _exp2, _power_of_a_number))
    floats = _divide, _remainder, _rsqrt, _cbrt, _integer_power, _power, _expm1, _exp_minus_one, _log
    return rewrite(graph, *floats, _wave, _integer_division())


def _has_numerical_steps(graph: Graph) -> bool:
    """A transformer has none left once its layers are recognised, and is spared several passes."""
    return any(node.kind in _NUMERICAL and node.is_secret for node in graph.nodes)


@rule(op("exp", _X))
def _exp(builder: Builder, x: Node) -> Node:
    return builder.kernel(Exp(), x)


@rule(op("exp2", _X))
def _exp2(builder: Builder, x: Node) -> Node:
    return builder.kernel(Exp(math.log(2)), x)


@rule(op("pow", scalar("base"), var("y", role="activation"), dtype="float"))
def _power_of_a_number(builder: Builder, root: Node, base: float, y: Node) -> Node | None:
    if base == 1:
        return builder.broadcast(builder.literal(1, root.dtype), root.shape)
    if not 0 < base < math.inf or not y.size:
        return None
    return builder.broadcast(builder.kernel(Exp(math.log(base)), _as_float(builder, y, root)), root.shape)


@rule(op("expm1", _X))
def _expm1(builder: Builder, x: Node) -> Node:
    return builder.kernel(Expm1(), x)


_EXP = kernel(Exp, _X, name="power").where(lambda node: node.kernel.pending)


@rule(either(_EXP - 1, _EXP + -1, 1 - _EXP))
def _exp_minus_one(builder: Builder, root: Node, power: Node, x: Node) -> Node:
    """The difference would lose the digits near 0, as in Adam's 1 − 0.999^t."""
    y = builder.broadcast(builder.kernel(Expm1(power.kernel.rate), x), root.shape)
    return negated(builder, y) if root.op == "sub" and root.inputs[1] is power else y


@rule(op({"log", "log1p"}, _X))
def _log(builder: Builder, root: Node, x: Node) -> Node:
    return builder.kernel(Log(plus_one=True) if root.op == "log1p" else Log(guard=guard_of(x)), x)


@rule(op("rsqrt", _X))
def _rsqrt(builder: Builder, x: Node) -> Node:
    return over_root(builder, builder.literal(1, x.dtype), x)


@rule(op({"sin", "cos"}, _X))
def _wave(builder: Builder, root: Node, x: Node) -> Node:
    return builder.kernel(Wave(root.op), x)


@rule(op("cbrt", _X))
def _cbrt(builder: Builder, x: Node) -> Node:
    return builder.kernel(ConstantPower(1 / 3, odd=True), x)


@rule(op("div", _A, _B, dtype="float", role="activation"))
def _divide(builder: Builder, root: Node, a: Node, b: Node) -> Node | None:
    if b.is_constant or b.is_weight or not root.size:  # The reciprocal of these is computed in the clear.
        return None
    return quotient(builder, a, b)


@rule(op("rem", _A, _B, dtype="float", role="activation"))
def _remainder(builder: Builder, root: Node, a: Node, b: Node) -> Node | None:
    return broadcasting(builder, Remainder(), a, b) if root.size else None


@rule(op("integer_pow", _X))
def _integer_power(builder: Builder, root: Node, x: Node) -> Node | None:
    return _constant_power(builder, x, root.params["y"]) if root.params["y"] < 0 else None


@rule(op("pow", _A, _B, dtype="float", role="activation"))
def _power(builder: Builder, root: Node, a: Node, b: Node) -> Node | None:
    if not root.size:
        return None
    if b.scalar is not None:
        return builder.broadcast(_constant_power(builder, a, b.scalar), root.shape)
    return broadcasting(builder, Power(), a, _as_float(builder, b, root))


def _constant_power(builder: Builder, x: Node, power: float) -> Node:
    if power in (0, 1):
        return x if power else builder.literal(1, x.dtype)
    if power in (-1, -2):
        return quotient(builder, builder.literal(1, x.dtype), x, int(-power))
    return builder.kernel(ConstantPower(float(power), odd=power % 2 == 1), x)


def _as_float(builder: Builder, y: Node, like: Node) -> Node:
    """JAX lets a float have an integer power."""
    return y if y.is_float else inline_function(builder, _conversion(like.dtype), y)[0]


@functools.cache
def _conversion(dtype: np.dtype) -> Callable[[Array], Array]:
    return lambda x: x.astype(dtype)


def _integer_division() -> Rule:
    """A rule for one graph, in which a quotient and a remainder of the same operands share a kernel."""
    quotients: dict[tuple[Node, Node], Node] = {}

    @rule(op({"div", "rem"}, _A, _B, dtype="int", role="activation").where(lambda node: node.size))
    def divide(builder: Builder, root: Node, a: Node, b: Node) -> Node:
        if (a, b) not in quotients:
            quotients[a, b] = broadcasting(builder, IntegerQuotient(8 * root.dtype.itemsize), a, b)
        if root.op == "div":
            return quotients[a, b]
        return builder.bind(lax.sub_p, a, builder.bind(lax.mul_p, quotients[a, b], b))

    return divide
