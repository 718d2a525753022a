"""What the kernels of the elementary functions share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax import Array

from mpc_approx.circuit.arithmetic import Arithmetic
from mpc_approx.circuit.primitive import Replacement


@dataclass(frozen=True, kw_only=True)
class Elementary(Replacement):
    """A function that is right to 1e-3 of its value, or to a few units of resolution, for all that the ring holds.

    Its circuit works round the limits of fixed point. Floats have none of those, so plain JAX runs the exact function.
    Operands have one rank, and broadcast.
    """

    mixed_axes = 0

    def run(self, arithmetic: Arithmetic, operands: Sequence[Array], secret: Sequence[bool] = ()) -> list[Array]:
        if not arithmetic.rounds:
            return jax.tree.leaves(self.exact(*operands))
        return super().run(arithmetic, operands, secret)
