"""Logarithms of sums of exponentials."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.fits import catalogue
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.elementary import Elementary
from mpc_approx.kernels.softmax import Softmax, hide, total_octaves


@dataclass(frozen=True)
class LogSoftmax(Softmax):
    """log(softmax(x)) along the last axis, which is never positive."""

    @property
    def name(self) -> str:
        return "log_softmax"

    def exact(self, x: Array, where: Array | None = None) -> Array:
        shifted = self._shifted(x, where)
        return hide(shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True)), where, -jnp.inf)

    def circuit(self, x: Fixed, where: Fixed | None = None) -> Fixed:
        (top,), (exps,) = self.exponentials(x, where)
        y = x - top - _log_of_sum(exps)
        return y if where is None else where.gate(y) + (1 - where).gate(-np.inf)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        change = tangents[0] - (Softmax(choice=self.choice)(*operands) * tangents[0]).sum(-1, keepdims=True)
        return hide(change, operands[1] if len(operands) > 1 else None, 0)


@dataclass(frozen=True)
class LogSumExp(Softmax):
    """log Σ exp(x) along the last axis, which is kept with length 1. It is never below the row's maximum."""

    @property
    def name(self) -> str:
        return "logsumexp"

    def exact(self, x: Array, where: Array | None = None) -> Array:
        return jax.nn.logsumexp(hide(x, where, -jnp.inf), -1, keepdims=True)

    def circuit(self, x: Fixed, where: Fixed | None = None) -> Fixed:
        # All errors of the exponentials add up in this result, so it takes the next better preset.
        softmax = Softmax(choice="default" if self.choice == "fast" else "precise")
        (top,), (exps,) = softmax.exponentials(x, where)
        return top + _log_of_sum(exps)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        return (Softmax(choice=self.choice)(*operands) * tangents[0]).sum(-1, keepdims=True)


@dataclass(frozen=True)
class LogAddExp(Elementary):
    """log(e^a + e^b), as b + softplus(a − b). In fixed point, adding b back loses nothing even if it is a mask."""

    @property
    def name(self) -> str:
        return "logsumexp"

    def exact(self, a: Array, b: Array) -> Array:
        return jnp.logaddexp(a, b)

    def circuit(self, a: Fixed, b: Fixed) -> Fixed:
        return b + Activation("softplus", choice=self.choice).circuit(a - b)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        share = Activation("sigmoid", choice=self.choice)(operands[0] - operands[1])
        return share * tangents[0] + (1 - share) * tangents[1]


@dataclass(frozen=True)
class PreciseSoftplus(Activation):
    """Softplus as a logarithm, whose error becomes a relative one. So every preset takes the precise fit."""

    function: str = "softplus"

    @property
    def fit(self) -> Piecewise:
        return self.choice if isinstance(self.choice, Piecewise) else catalogue.activation("softplus", "precise")


def _log_of_sum(exps: Fixed) -> Fixed:
    """The maximum's own exponential is 1, so a logarithm below 0 can only be the error of the fits."""
    log = total_octaves(exps.sum(keepdims=True), exps.shape[-1]).log()
    return (log >= 0).gate(log)
