"""Gives rewritten code the derivatives of the code that it came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from mpc_approx import _compat
from mpc_approx.circuit.arithmetic import Arithmetic
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.kernels.elementwise import cast


def jvp_for_rule(function: Callable[..., Any], arrays: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`jax.jvp` as a `custom_jvp` rule needs it: integers, and arrays whose tangent is known to be zero, hold still."""
    moving = {
        place: tangent
        for place, (x, tangent) in enumerate(zip(arrays, tangents, strict=True))
        if jnp.issubdtype(x.dtype, jnp.inexact) and not isinstance(tangent, SymbolicZero)
    }

    def of_moving(moved: dict[int, Array]) -> Any:
        return function(*(moved.get(place, x) for place, x in enumerate(arrays)))

    results, changes = jax.jvp(of_moving, ({place: arrays[place] for place in moving},), (moving,))
    return results, jax.tree.map(_compat.tangent_for_custom_jvp, results, changes)


@dataclass(frozen=True, eq=False)
class DerivativeRule(Kernel):
    """Keeps `stop_gradient` or a custom rule in a graph: gives values computed elsewhere an equation's derivative.

    Its operands are the equation's results and then the equation's operands. It returns the former, at no cost.
    """

    equation: Any

    @property
    def name(self) -> str:
        return "derivative_rule"

    def exact(self, *operands: Array) -> list[Array]:
        return list(operands[: len(self.equation.outvars)])

    def run(self, arithmetic: Arithmetic, operands: Sequence[Array], secret: Sequence[bool] = ()) -> list[Array]:
        return self.exact(*operands)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Any) -> list[Array]:
        count = len(self.equation.outvars)

        def original(*arrays: Array) -> list[Array]:
            """The graph is in float32, and the equation may be in half precision."""
            narrow = [cast(x, var.aval.dtype) for x, var in zip(arrays, self.equation.invars, strict=True)]
            results = _compat.bind_equation(self.equation, narrow)
            return [cast(y, like.dtype) for y, like in zip(results, operands[:count], strict=True)]

        return jvp_for_rule(original, operands[count:], tangents[count:])[1]
