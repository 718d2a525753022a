"""Roots of sums of squares, which may lie far outside the range of the format while the root does not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed, concatenate, intervals
from mpc_approx.circuit.together import negative_together, together
from mpc_approx.kernels.division import Quotient
from mpc_approx.kernels.elementary import Elementary
from mpc_approx.kernels.exponents import STEP, Exponent, Units, select
from mpc_approx.kernels.matmul import weighted_rows
from mpc_approx.kernels.powers import over_root, square_root
from mpc_approx.kernels.wide import wide_multiple

# The sum S is taken in four units, as S/2^unit. Each serves up to its limit, beyond which it may have overflowed.
_UNITS = (-2 * STEP, 0, STEP, 3 * STEP)
_LIMITS = (2.0**-7, 2.0**38, 2.0**50)
# From this length up, a row's squares are summed by a matrix product, which pays for the sum alone.
_LONG_ROW = 16


@dataclass(frozen=True)
class Norm(Elementary):
    """√total, or numerator/√total if `inverse`, where total = weight·Σx² + offset_weight·offset + epsilon.

    The operands are x, then the numerator if `inverse`, then the offset if there is an `offset_weight`. The last axis
    of x is summed; the others and the result have length 1 there. √(total/weight) may reach 2^40, or 2^22 with an
    offset.
    """

    weight: float = 1.0
    epsilon: float = 0.0
    offset_weight: float = 0.0
    inverse: bool = False
    mixed_axes = 1

    @property
    def name(self) -> str:
        return "norm"

    def exact(self, x: Array, *others: Array) -> Array:
        total = self.weight * jnp.square(x).sum(-1, keepdims=True) + self.epsilon
        if self.offset_weight:
            total = total + self.offset_weight * others[-1]
        return others[0] * lax.rsqrt(total) if self.inverse else lax.sqrt(total)

    def circuit(self, x: Fixed, *others: Fixed) -> Fixed:
        sums = self._sums(x, others[-1] if self.offset_weight else None)
        units = Units(_smallest_unit_that_fits(sums), _UNITS[: len(sums)])
        exponent = Exponent(select(units.one_hot, sums), units)
        if not self.inverse:
            return wide_multiple(square_root(exponent), self.weight**0.5)
        gain = self.weight**-0.5
        if gain < 1:
            return wide_multiple(over_root(others[0], exponent), gain)
        # Only the whole part of the gain goes to the numerator, where any rounding would be magnified.
        return over_root(others[0] * math.floor(gain), exponent, gain / math.floor(gain))

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        if self.inverse or self.offset_weight:  # Only the compiler makes these, and it does so after differentiation.
            return super().tangent(operands, tangents, result)
        direction = Quotient(choice=self.choice)(operands[0], result)
        return self.weight * (direction * tangents[0]).sum(-1, keepdims=True)

    def _sums(self, x: Fixed, offset: Fixed | None) -> list[Fixed]:
        """total/weight in each unit. With an offset, which must itself fit the format, the first two will do."""
        whole = x.rounded
        fraction = x - whole
        # x² = fraction² + whole·(x + fraction), and the larger part needs no truncation.
        small, large = _row_products([(fraction, fraction), (whole, x + fraction)])
        total = small.truncated + large
        # In the finest unit, the digits that the truncation dropped come back.
        sums = [total * 4**STEP + ((small - small.truncated) * 4**STEP).truncated, total]
        if offset is not None:
            offset_weight = self.offset_weight / self.weight
            sums[0] += wide_multiple(offset, offset_weight * 2**STEP) * 2**STEP
            sums[1] += wide_multiple(offset, offset_weight)
        else:
            coarse = (whole * 2.0**-STEP).rounded
            sums += [each * 2.0**-STEP for each in _row_products([(whole, whole), (coarse, coarse)])]
        epsilon = self.epsilon / self.weight
        return [each + epsilon / 2.0**unit for each, unit in zip(sums, _UNITS, strict=False)]


def _row_products(pairs: Sequence[tuple[Fixed, Fixed]]) -> list[Fixed]:
    """Σ a·b along the last axis, which is kept, for each pair."""
    if pairs[0][0].shape[-1] >= _LONG_ROW:
        return [weighted_rows(a, b.column) for a, b in pairs]
    lefts, rights = ([side.relabelled(0) for side in sides] for sides in zip(*pairs, strict=True))
    products = together(lambda a, b: a * b, lefts, rights)
    return [
        each.relabelled(a.degree + b.degree).sum(keepdims=True) for each, (a, b) in zip(products, pairs, strict=True)
    ]


def _smallest_unit_that_fits(sums: Sequence[Fixed]) -> Fixed:
    """A one-hot over the units. Each limit is tested in the next unit, which is sound if all larger tests pass."""
    tests = zip(sums[1:], _UNITS[1:], _LIMITS, strict=False)
    below = negative_together([each - limit / 2.0**unit for each, unit, limit in tests])
    for i in reversed(range(len(below) - 1)):
        below[i] = below[i] * below[i + 1]
    return intervals(concatenate([each.column for each in below]))
