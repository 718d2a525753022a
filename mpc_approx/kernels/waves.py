"""Sine and cosine."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import MAX_SHIFT
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.kernels.elementary import Elementary
from mpc_approx.kernels.polynomials import monic_fit
from mpc_approx.kernels.wide import wide_multiple

_TURN = 2 * math.pi
# The part of a turn that every format holds exactly.
_COARSE_TURN = round(_TURN * 2**MAX_SHIFT) / 2**MAX_SHIFT


@functools.cache
def _of_the_square(function: str) -> Piecewise:
    """cos(x), or sin(x)/x, as a polynomial in x² for |x| up to a turn."""
    if function == "cos":
        return monic_fit(lambda square: np.cos(np.sqrt(square)), 0, _TURN**2, 8, leeway=np.ones_like)
    return monic_fit(lambda square: np.sinc(np.sqrt(square) / math.pi), 0, _TURN**2, 6, leeway=np.ones_like)


def _within_a_turn(x: Fixed) -> Fixed:
    """x less a whole number of turns. An error in 2π is multiplied by that number, so 2π comes in two parts."""
    turns = wide_multiple(x, 1 / _TURN).rounded
    x = x - turns * _COARSE_TURN - wide_multiple(turns * 2.0**-MAX_SHIFT, (_TURN - _COARSE_TURN) * 2**MAX_SHIFT)
    # For a large x, the count above was a few turns off.
    return x - (x * (1 / _TURN)).rounded * _TURN


@dataclass(frozen=True)
class Wave(Elementary):
    """The "sin" or "cos" of x, with an absolute error of 1e-3 for |x| up to 2^29."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    def exact(self, x: Array) -> Array:
        return lax.sin(x) if self.function == "sin" else lax.cos(x)

    def circuit(self, x: Fixed) -> Fixed:
        x = _within_a_turn(x)
        even_part = _of_the_square(self.function).circuit((x * x).truncated)
        return x * even_part if self.function == "sin" else even_part

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        if self.function == "sin":
            return replace(self, function="cos")(*operands) * tangents[0]
        return -replace(self, function="sin")(*operands) * tangents[0]
