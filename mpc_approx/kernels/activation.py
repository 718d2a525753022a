"""Activations, each of which runs a fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import MAX_BITS_AT_ONCE
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.fits import catalogue
from mpc_approx.fits.functions import FUNCTIONS
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.kernels.fused import fuse


@dataclass(frozen=True)
class Activation(Replacement):
    """`function(stretch·x)`. The choice is a preset's name or a fit."""

    function: str
    stretch: float = 1.0
    # Whether to take the cheaper circuit, which needs an input within the range of a product.
    fused: bool = False
    mixed_axes = 0

    @property
    def name(self) -> str:
        return self.function.removesuffix("_erf")

    @property
    def fit(self) -> Piecewise:
        if isinstance(self.choice, Piecewise):
            return self.choice
        return catalogue.activation(self.function, self.choice or "default")

    def exact(self, x: Array) -> Array:
        return FUNCTIONS[self.function](self._stretched(x))

    def circuit(self, x: Fixed) -> Fixed:
        fit = self.fit.stretched(self.stretch)
        if self.fused and x.arithmetic.rounds and (fused := fuse(fit)):
            return fused.circuit(x)
        # A user's fit keeps the bytes that it states.
        is_large = (
            x.arithmetic.oblivious and math.prod(x.shape) > MAX_BITS_AT_ONCE and not isinstance(self.choice, Piecewise)
        )
        return fit.large_circuit(x) if is_large else fit.circuit(x)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        return self.fit.tangent([self._stretched(operands[0])], [self._stretched(tangents[0])], result)

    def _stretched(self, x: Array) -> Array:
        return x if self.stretch == 1 else x * self.stretch


@dataclass(frozen=True)
class SoftCap(Activation):
    """The tanh in cap·tanh(x/cap). The cap multiplies its error, so every preset takes the precise fit."""

    function: str = "tanh"

    @property
    def name(self) -> str:
        return "soft_cap"

    @property
    def fit(self) -> Piecewise:
        if isinstance(self.choice, Piecewise):
            return self.choice
        return catalogue.activation("tanh", "precise").with_unit_lead()
