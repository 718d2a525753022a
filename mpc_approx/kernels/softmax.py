"""Softmax along the last axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.circuit.together import together, truncate_together
from mpc_approx.fits import catalogue
from mpc_approx.kernels.octaves import Octaves, reciprocal_by_iteration
from mpc_approx.kernels.spans import Span, from_blocks, to_blocks
from mpc_approx.kernels.tournament import maxima

MAX_ROW = 2**20
# Finite in float32, and so is its difference from any score. SPU saturates it.
_LOWEST = -1e38
# Over longer rows, 1/sum would keep too few digits, so it is scaled up by this much and the product down.
_LONG_ROW = 1024
_SHORT_ROW = 32


@dataclass(frozen=True)
class Softmax(Replacement):
    """softmax(scale·x), with an optional second operand that is false where entries are hidden."""

    scale: float = 1.0
    spans: tuple[Span, ...] = ()

    @property
    def name(self) -> str:
        return "softmax"

    @property
    def mixed_axes(self) -> int:
        return 2 if self.spans else 1

    def exact(self, x: Array, where: Array | None = None) -> Array:
        exps = jnp.exp(self._shifted(x, where))
        return hide(exps / exps.sum(-1, keepdims=True), where, 0)

    def _shifted(self, x: Array, where: Array) -> Array:
        x = hide(x, where, -jnp.inf)
        shifted = x - lax.stop_gradient(x.max(-1, keepdims=True))
        return shifted if self.scale == 1 else shifted * self.scale

    def circuit(self, x: Fixed, where: Fixed | None = None) -> Fixed:
        _, exps = self._exponentials(x, where)
        parts = truncate_together([*exps, *(block.sum(keepdims=True) for block in exps)])
        exps, totals = parts[: len(exps)], parts[len(exps) :]
        boost = _LONG_ROW if x.shape[-1] > _LONG_ROW else 1

        def reciprocal(total: Fixed) -> Fixed:
            if x.shape[-1] <= _SHORT_ROW and self.choice != "precise":
                return reciprocal_by_iteration(total, x.shape[-1])
            octaves = total_octaves(total, x.shape[-1])
            return (octaves.of_mantissa("reciprocal") * octaves.pick(lambda e: boost * 2.0**-e)).truncated

        blocks = together(lambda e, r: (e * r * (1 / boost)).truncated, exps, together(reciprocal, totals))
        return from_blocks(blocks, self.spans, x.shape[-1])

    def _exponentials(self, x: Fixed, where: Fixed | None) -> tuple[list[Fixed], list[Fixed]]:
        """For each block, the rows' maxima, and exp(x − maximum) at degree 2."""
        if not x.arithmetic.oblivious:  # SPU does the same when it encodes a number.
            x = x.map(lambda a: jnp.clip(jnp.nan_to_num(a.astype(x.data.dtype)), _LOWEST, -_LOWEST))
        blocks = to_blocks(x, self.spans)
        if where is not None:
            blocks = together(
                lambda a, shown: shown.gate(a) + (1 - shown) * _LOWEST, blocks, to_blocks(where, self.spans)
            )
        tops = maxima(blocks)
        half_exp = catalogue.half_exp(self.choice or "default", x.shape[-1]).stretched(self.scale)
        halves = together(lambda a, top: half_exp.circuit(a - top), blocks, tops)
        if where is not None:  # In a row that is all hidden, every entry equals the maximum.
            halves = together(Fixed.gate, to_blocks(where, self.spans), halves)
        return tops, together(lambda half: half * half, halves)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        change = result * (tangents[0] - (result * tangents[0]).sum(-1, keepdims=True))
        return change if self.scale == 1 else change * self.scale


def total_octaves(total: Fixed, row: int) -> Octaves:
    """The row's maximum contributes 1 to the total, and no entry more."""
    return Octaves(total, 0, max(math.ceil(math.log2(row)), 1))


def hide(x: Array, where: Array, fill: float) -> Array:
    return x if where is None else jnp.where(where, x, fill)
