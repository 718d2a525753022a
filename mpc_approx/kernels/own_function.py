"""An elementwise function that a user names in a policy, and for which the user brings a fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.fits.formula import Formula
from mpc_approx.fits.piecewise import Piecewise


@dataclass(frozen=True)
class OwnFunction(Replacement):
    label: str
    formula: Formula
    mixed_axes = 0

    @property
    def name(self) -> str:
        return self.label

    @property
    def fit(self) -> Piecewise:
        assert isinstance(self.choice, Piecewise), "only a rule with a fit makes this kernel"
        return self.choice

    def exact(self, x: Array) -> Array:
        return self.formula(x)

    def circuit(self, x: Fixed) -> Fixed:
        return self.fit.circuit(x)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        return self.fit.tangent(operands, tangents, result)
