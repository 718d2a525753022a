"""Activations, each of which runs a fit."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import MAX_BITS_AT_ONCE
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.errors import UsageError
from mpc_approx.fits import catalogue, circuits
from mpc_approx.fits.functions import FUNCTIONS, LIMITS, SELU_ALPHA, SELU_SCALE
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.fits.solver.bound import worst_blurred_error, worst_error
from mpc_approx.fits.solver.target import EVERYWHERE, Target, reach
from mpc_approx.kernels.fused import Fused, fuse
from mpc_approx.support.arrays import SameArray

# The alphas for which ELU's scaled fit still has constants that encode well.
SMALLEST_ALPHA, LARGEST_ALPHA = 1 / 64, 8

# The fused circuit rounds differently. The errors stated for the shipped fits leave it this much room.
ROUNDING_ROOM = 1.03


class _ExponentialUnit(NamedTuple):
    """depth·(exp(x/width) − 1) below 0, and slope·x above."""

    depth: float
    width: float
    slope: float


@dataclass(frozen=True)
class Activation(Replacement):
    """`function(stretch·x)`. The choice is a preset's name or a fit."""

    function: str
    stretch: float = 1.0
    # Whether to take the cheaper circuit, which needs an input within the range of a product.
    fused: bool = False
    # The parameter of elu and celu.
    alpha: float = 1.0
    mixed_axes = 0

    def __post_init__(self) -> None:
        if not SMALLEST_ALPHA <= self.alpha <= LARGEST_ALPHA:
            raise UsageError(
                f"alpha must be from 1/64 to 8, not {self.alpha}. For others, use jax.nn under approximate()."
            )

    @property
    def name(self) -> str:
        return self.function.removesuffix("_erf")

    @property
    def fit(self) -> Piecewise:
        if isinstance(self.choice, Piecewise):
            return self.choice
        if unit := self._exponential_unit:
            return catalogue.exponential_unit(self.choice or "default", *unit)
        return catalogue.activation(self.function, self.choice or "default")

    def reference(self, x: SameArray) -> SameArray:
        """The function itself, with its parameter and without the stretch, for NumPy or JAX."""
        function = FUNCTIONS[self.function]
        return function(x) if self.alpha == 1 else function(x, self.alpha)

    def exact(self, x: Array) -> Array:
        return self.reference(self._stretched(x))

    def circuit(self, x: Fixed) -> Fixed:
        is_large = x.arithmetic.oblivious and math.prod(x.shape) > MAX_BITS_AT_ONCE
        # A user's fit keeps the bytes that it states.
        if is_large and not self._fused_form(x) and not isinstance(self.choice, Piecewise):
            return circuits.evaluate_large(self.fit.stretched(self.stretch), x)
        return self.evaluate(circuits.Comparisons(x))

    def evaluate(self, compared: circuits.Comparisons) -> Fixed:
        """The activation at `compared.x`."""
        if fused := self._fused_form(compared.x):
            return fused.evaluate(compared)
        return circuits.evaluate(self.fit.stretched(self.stretch), compared)

    @property
    def holds_when_blurred(self) -> bool:
        """Whether `evaluate` keeps the stated error and limits under packed comparisons."""
        return _holds_when_blurred(dataclasses.replace(self, stretch=1.0))

    def _fused_form(self, x: Fixed) -> Fused | None:
        # The fused circuit's tails are a few ulps off, which would take a softplus below 0.
        can_fuse = self.fused and x.arithmetic.rounds and self.function not in LIMITS
        return fuse(self.fit.stretched(self.stretch)) if can_fuse else None

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        x, change = self._stretched(operands[0]), self._stretched(tangents[0])
        unit = self._exponential_unit
        if unit and not isinstance(self.choice, Piecewise):  # An exponential's slope follows from its value.
            return jnp.where(x > 0, unit.slope, (result + unit.depth) / unit.width) * change
        return self.fit.tangent([x], [change], result)

    @property
    def _exponential_unit(self) -> _ExponentialUnit | None:
        return {
            "elu": _ExponentialUnit(self.alpha, 1.0, 1.0),
            "celu": _ExponentialUnit(self.alpha, self.alpha, 1.0),
            "selu": _ExponentialUnit(SELU_SCALE * SELU_ALPHA, 1.0, SELU_SCALE),
        }.get(self.function)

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


@functools.lru_cache(maxsize=256)
def _holds_when_blurred(kernel: Activation) -> bool:
    fit = kernel.fit
    largest = min(reach(fit.format), 2 * max(map(abs, fit.span)))  # Further out, nothing is decided.
    low, high = fit.domain or EVERYWHERE
    target = Target(kernel.reference, max(low, -largest), min(high, largest), fit.max_error, fit.floor, fit.format)
    if kernel.alpha == 1 and kernel.function in LIMITS:
        limited = dataclasses.replace(target, limits=LIMITS[kernel.function])
        target = limited if worst_error(fit, limited) < math.inf else target  # A user's fit need not have limits.
    room = 1 if fit is kernel.choice else ROUNDING_ROOM
    return worst_blurred_error(fit, target, kernel.evaluate) <= fit.max_error * room
