"""Takes the drawing of random numbers out of loops, so that it can be done in the clear.

JAX's generators need 32-bit words and IEEE floats, and SPU has neither.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.core import ClosedJaxpr, JaxprEqn

from mpc_approx import _compat
from mpc_approx.compiler.tracing import jaxprs


class Halves(NamedTuple):
    """A jaxpr, split by which of its inputs are known.

    Attributes:
      early: takes the known inputs. Returns its own results, and then the residuals.
      late: takes the residuals, and then the other inputs.
      is_late: for each result, which half returns it.
    """

    early: ClosedJaxpr
    late: ClosedJaxpr
    is_late: list[bool]


def draws(jaxpr: ClosedJaxpr | JaxprEqn) -> bool:
    """Whether it draws random numbers, at any depth."""
    return any(equation.primitive in _compat.RANDOM_PRIMITIVES for equation in jaxprs.equations(jaxpr))


def split_scan(scan: JaxprEqn, known: Sequence[bool]) -> Halves | None:
    """A scan that draws the numbers for all steps, and one that uses them. None if none come from known operands."""
    halves = _split(lambda *arrays: _compat.bind_equation(scan, arrays), scan, known)
    return halves if draws(halves.early) else None


def step_counter(loop: JaxprEqn, known: Sequence[bool]) -> ClosedJaxpr | None:
    """A function of a `while`'s known operands whose first result is its number of steps. None if they do not say."""

    def count(*arrays: Array) -> Array | int:
        parts = _While.of(loop, arrays)
        return lax.while_loop(
            lambda state: parts.goes_on(state[1]), lambda state: (state[0] + 1, parts.step(state[1])), (0, parts.start)
        )[0]

    halves = _split(count, loop, known)
    return None if halves.is_late[0] else halves.early


def as_scan(loop: JaxprEqn, steps: int) -> ClosedJaxpr:
    """A `while` that is known to take this many steps."""

    def scan(*arrays: Array) -> list[Array]:
        parts = _While.of(loop, arrays)
        return lax.scan(lambda carry, _: (parts.step(carry), None), parts.start, length=steps, xs=None)[0]

    return jax.make_jaxpr(scan)(*(var.aval for var in loop.invars))


def _split(function: Any, equation: JaxprEqn, known: Sequence[bool]) -> Halves:
    closed = jax.make_jaxpr(function)(*(var.aval for var in equation.invars))
    return Halves(*_compat.split_jaxpr(closed, [not flag for flag in known]))


class _While(NamedTuple):
    """A `while`, with its operands sorted by what reads them."""

    params: dict[str, Any]
    for_condition: Sequence[Array]
    for_body: Sequence[Array]
    start: list[Array]

    @classmethod
    def of(cls, loop: JaxprEqn, operands: Sequence[Array]) -> _While:
        first_for_body = loop.params["cond_nconsts"]
        first_carry = first_for_body + loop.params["body_nconsts"]
        for_condition, for_body = operands[:first_for_body], operands[first_for_body:first_carry]
        return cls(loop.params, for_condition, for_body, list(operands[first_carry:]))

    def goes_on(self, carry: list[Array]) -> Array:
        condition = self.params["cond_jaxpr"]
        return jax.core.eval_jaxpr(condition.jaxpr, condition.consts, *self.for_condition, *carry)[0]

    def step(self, carry: list[Array]) -> list[Array]:
        body = self.params["body_jaxpr"]
        return jax.core.eval_jaxpr(body.jaxpr, body.consts, *self.for_body, *carry)
