"""Keeps `stop_gradient` and custom rules in a graph that will be differentiated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from mpc_approx import _compat
from mpc_approx.circuit.arithmetic import Arithmetic
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.kernels.elementwise import cast


@dataclass(frozen=True, eq=False)
class DerivativeRule(Kernel):
    """Gives values that were computed elsewhere the derivative of an equation.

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

        return jax.jvp(original, tuple(operands[count:]), tuple(tangents[count:]))[1]
