"""What the forms of an activation that make its comparisons in another way have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from mpc_approx.circuit.primitive import Kernel
from mpc_approx.kernels.activation import Activation


@dataclass(frozen=True)
class ActivationForm(Kernel):
    """The same function and fit as `activation`. A subclass gives the circuit."""

    activation: Activation
    mixed_axes = 0

    @property
    def name(self) -> str:
        return self.activation.name

    def exact(self, x: Array) -> Array:
        return self.activation.exact(x)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        return self.activation.tangent(operands, tangents, result)
