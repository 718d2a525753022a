"""Softmax along the last axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.circuit.together import together, truncate_together
from mpc_approx.fits import catalogue, circuits
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.kernels.octaves import Octaves, reciprocal_by_iteration
from mpc_approx.kernels.spans import Span, from_blocks, to_blocks
from mpc_approx.kernels.tournament import maxima

MAX_ROW = 2**20
# Finite in float32, and so is its difference from any score. SPU saturates it.
_LOWEST = -1e38
_LONG_ROW = 1024
_SHORT_ROW = 32


@dataclass(frozen=True)
class Softmax(Replacement):
    """softmax(scale·x), with an optional second operand that is false where entries are hidden."""

    scale: float = 1.0
    spans: tuple[Span, ...] = ()
    # That of the row's maximum, which is also at least 1.
    largest_exponential: ClassVar[float] = 1.0

    @property
    def name(self) -> str:
        return "softmax"

    @property
    def mixed_axes(self) -> int:
        return 2 if self.spans else 1

    def exact(self, x: Array, where: Array | None = None) -> Array:
        exps = jnp.exp(self._shifted(x, where))
        return hide(exps / exps.sum(-1, keepdims=True), where, 0)

    def _shifted(self, x: Array, where: Array | None) -> Array:
        x = hide(x, where, -jnp.inf)
        shifted = x - lax.stop_gradient(x.max(-1, keepdims=True))
        return shifted if self.scale == 1 else shifted * self.scale

    def circuit(self, x: Fixed, where: Fixed | None = None) -> Fixed:
        exps, reciprocals = self.unnormalised(x, where)
        boost = reciprocal_boost(x.shape[-1])
        blocks = together(lambda e, r: (e * r * (1 / boost)).truncated, exps, reciprocals)
        return from_blocks(blocks, self.spans, x.shape[-1])

    def unnormalised(self, x: Fixed, where: Fixed | None = None) -> tuple[list[Fixed], list[Fixed]]:
        """For each block, the exponentials, and for each of its rows `reciprocal_boost` over their sum."""
        _, exps = self.exponentials(x, where)
        parts = truncate_together([*exps, *(block.sum(keepdims=True) for block in exps)])
        exps, totals = parts[: len(exps)], parts[len(exps) :]
        return exps, together(lambda total: self._reciprocal(total, x.shape[-1]), totals)

    def _reciprocal(self, total: Fixed, row: int) -> Fixed:
        largest = math.ceil(row * self.largest_exponential)
        if largest <= _SHORT_ROW and self.choice != "precise":
            return reciprocal_by_iteration(total, largest)
        octaves, boost = total_octaves(total, largest), reciprocal_boost(row)
        return (octaves.of_mantissa("reciprocal") * octaves.pick(lambda e: boost * 2.0**-e)).truncated

    def half_exp(self, row: int) -> Piecewise:
        """exp(x/2). Its square is never negative, and has a smaller error where that matters."""
        return catalogue.half_exp(self.choice or "default", row)

    def exponentials(self, x: Fixed, where: Fixed | None) -> tuple[list[Fixed], list[Fixed]]:
        """For each block, the rows' maxima, and exp(x − maximum) at degree 2."""
        if not x.arithmetic.oblivious:  # SPU does the same when it encodes a number.
            x = x.map(lambda a: jnp.clip(jnp.nan_to_num(a.astype(x.data.dtype)), _LOWEST, -_LOWEST))
        blocks = to_blocks(x, self.spans)
        if where is not None:
            blocks = together(
                lambda a, shown: shown.gate(a) + (1 - shown) * _LOWEST, blocks, to_blocks(where, self.spans)
            )
        tops = maxima(blocks)
        half_exp = self.half_exp(x.shape[-1]).stretched(self.scale)
        halves = together(lambda a, top: half_exp.circuit(a - top), blocks, tops)
        if where is not None:  # In a row that is all hidden, every entry equals the maximum.
            halves = together(Fixed.gate, to_blocks(where, self.spans), halves)
        return tops, together(lambda half: half * half, halves)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        change = result * (tangents[0] - (result * tangents[0]).sum(-1, keepdims=True))
        return change if self.scale == 1 else change * self.scale


class Clipped(circuits.Comparisons):
    """For the exponential, where the search for the maximum has already found the entries that are too small."""

    def __init__(self, x: Fixed, is_below: Fixed) -> None:
        super().__init__(x)
        self._is_below = is_below

    def below(self, edges: Sequence[float]) -> Fixed:
        return self._is_below.column


def reciprocal_boost(row: int) -> int:
    """Over long rows, 1/sum would keep too few digits, so it is scaled up by this much and its product down."""
    return _LONG_ROW if row > _LONG_ROW else 1


def total_octaves(total: Fixed, row: int) -> Octaves:
    """The row's maximum contributes 1 to the total, and no entry more."""
    return Octaves(total, 0, max(math.ceil(math.log2(row)), 1))


def hide(x: Array, where: Array | None, fill: float) -> Array:
    return x if where is None else jnp.where(where, x, fill)
