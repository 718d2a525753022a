"""Small steps that the rules for numerical functions share."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax import lax

from mpc_approx.circuit.primitive import Kernel
from mpc_approx.compiler.graph import Builder, Node
from mpc_approx.compiler.passes.simplify import unshaped
from mpc_approx.compiler.patterns import Pattern, either, kernel, op, reshaped, scalar, var
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.guards import MAX_EPSILON, Guard

_AT_LEAST_EPSILON = op("max", var(), scalar("epsilon"))
_GUARDED = reshaped(
    either(
        var("addend") + scalar("epsilon"),
        _AT_LEAST_EPSILON,
        op("min", _AT_LEAST_EPSILON, scalar()),
        op("clamp", scalar("epsilon"), var(), scalar()),
    )
)


def activation(function: str, x: Pattern, name: str | None = None) -> Pattern:
    """The kernel for this activation of x."""
    return kernel(Activation, x, name=name).where(
        lambda node: node.kernel.function == function and node.kernel.stretch == 1
    )


def broadcasting(builder: Builder, function: Kernel, *operands: Node) -> Node:
    """An elementwise kernel on operands that broadcast. Scalars get the rank of the others."""
    rank = max(len(x.shape) for x in operands)
    return builder.kernel(function, *(builder.reshape(x, (1,) * (rank - len(x.shape)) + x.shape) for x in operands))


def negated(builder: Builder, x: Node) -> Node:
    return x.inputs[0] if x.op == "neg" else builder.bind(lax.neg_p, x)


def plus(builder: Builder, x: Node, number: float) -> Node:
    return builder.bind(lax.add_p, x, builder.literal(number, x.dtype)) if number else x


def as_rows(builder: Builder, x: Node, axes: Sequence[int]) -> Node:
    """x with these axes merged into a last one."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = (*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes))
    return builder.reshape(builder.transpose(x, [*kept, *axes]), shape)


def guard_of(x: Node, *, may_be_negative: bool = False) -> Guard | None:
    """The small constant that keeps x away from 0, if it has one."""
    for found in _GUARDED.matches(x):
        if 0 < found.epsilon < MAX_EPSILON:
            is_sum = hasattr(found, "addend")
            return Guard(found.epsilon, signed=may_be_negative and is_sum and not _is_magnitude(found.addend))
    return None


def _is_magnitude(x: Node) -> bool:
    return unshaped(x).kind in ("sqrt", "norm", "abs") and not getattr(unshaped(x).kernel, "inverse", False)
