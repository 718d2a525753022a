"""Exponentials and logarithms."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.circuit.arithmetic import Arithmetic
from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.kernels.division import Quotient
from mpc_approx.kernels.elementary import Elementary
from mpc_approx.kernels.exponents import Exponent
from mpc_approx.kernels.guards import Guard, restore_epsilon
from mpc_approx.kernels.polynomials import monic_fit
from mpc_approx.kernels.wide import wide_multiple, wide_product

# Exponentials are held beyond these inputs. e^-14 is a fifth of the default resolution, and e^30.4 is 0.9·2^44.
EXP_LOW, EXP_HIGH = -14.0, 30.40625
# The polynomials are for x/16, from which four squarings lead back.
_SQUARINGS = 4


@functools.cache
def _exp_root() -> Piecewise:
    def root(x: np.ndarray) -> np.ndarray:
        return np.exp(x / 2**_SQUARINGS)

    # Below 1e-3, the resolution matters more than the relative error.
    return monic_fit(root, EXP_LOW, EXP_HIGH, 6, leeway=lambda x: root(x) * (1 + 1e-3 * np.exp(-x)))


@functools.cache
def _expm1_root_over_x() -> Piecewise:
    return monic_fit(lambda x: np.expm1(x / 2**_SQUARINGS) / (x / 2**_SQUARINGS), EXP_LOW, EXP_HIGH, 6)


@functools.cache
def _log1p_over_x() -> Piecewise:
    return monic_fit(lambda x: np.log1p(x) / x, -0.5, 0, 6)


@functools.cache
def _softplus_over_exp() -> Piecewise:
    return monic_fit(lambda x: np.log1p(x) / x, 0, 1, 6)


def exp(x: Fixed, rate: float = 1.0) -> Fixed:
    """e^(rate·x), never negative. All steps but the last are ordinary products, so the result's root must fit one."""
    _, inside, above = _regions(x, rate)
    root = _exp_root().circuit(wide_multiple(x, rate))
    for _ in range(_SQUARINGS - 1):
        root = (root * root).truncated
    root = inside.gate(root)
    return wide_product(root, root) + above * math.exp(EXP_HIGH)


def expm1(x: Fixed, rate: float = 1.0) -> Fixed:
    """e^(rate·x) − 1, which keeps its digits near 0.

    With w(n) = n·(e^(x/n) − 1), a squaring reads w(n/2) = w(n) + w(n)²/2n. No step subtracts 1 or magnifies rounding.
    """
    below, inside, above = _regions(x, rate)
    x = inside.gate(wide_multiple(x, rate)) + below * EXP_LOW + above * EXP_HIGH
    w = (x * _expm1_root_over_x().circuit(x)).truncated
    for step in range(_SQUARINGS, 1, -1):
        w = (w + w * (w * 2.0 ** -(step + 1))).truncated
    return w + wide_product(w, (w * 0.25).truncated)


def _regions(x: Fixed, rate: float) -> list[Fixed]:
    """Whether rate·x is below the range of the polynomials, in it, or above it. That product itself might overflow."""
    one_hot = (x if rate > 0 else -x).classify(np.array([EXP_LOW, EXP_HIGH]) / abs(rate))
    return [one_hot.slice(i, i + 1).sum() for i in range(3)]


def log_magnitude(negated: Exponent) -> Fixed:
    """log|x| at degree 2, from the exponent of −x.

    The mantissa of a negative number can be 1, and its logarithm is a multiple of mantissa − 1. So log(1) is 0, and the
    logarithm of a probability is never positive.
    """
    gap = negated.mantissa - 1
    return gap * _log1p_over_x().circuit(gap) + negated.value * gap.fine_constant(math.log(2))


@dataclass(frozen=True)
class Exp(Elementary):
    """exp(rate·x), held at 1.6e13. A policy may choose a fit of the exponential instead."""

    rate: float = 1.0

    @property
    def name(self) -> str:
        return "exp"

    def exact(self, x: Array) -> Array:
        return jnp.exp(x if self.rate == 1 else x * self.rate)

    def run(self, arithmetic: Arithmetic, operands: Sequence[Array], secret: Sequence[bool] = ()) -> list[Array]:
        if isinstance(self.choice, Piecewise):  # A user's fit shows its own error on plain JAX too.
            return Kernel.run(self, arithmetic, operands, secret)
        return super().run(arithmetic, operands, secret)

    def circuit(self, x: Fixed) -> Fixed:
        if isinstance(self.choice, Piecewise):
            return self.choice.circuit(wide_multiple(x, self.rate))
        return exp(x, self.rate)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        return (result if self.rate == 1 else result * self.rate) * tangents[0]


@dataclass(frozen=True)
class Expm1(Elementary):
    """exp(rate·x) − 1, held at 1.6e13."""

    rate: float = 1.0

    @property
    def name(self) -> str:
        return "expm1"

    def exact(self, x: Array) -> Array:
        return jnp.expm1(x if self.rate == 1 else x * self.rate)

    def circuit(self, x: Fixed) -> Fixed:
        return expm1(x, self.rate)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        return (result + 1) * self.rate * tangents[0]


@dataclass(frozen=True)
class Log(Elementary):
    """log(x), or log(1 + x) if `plus_one`. For 0 it gives about 3 less than for the resolution."""

    plus_one: bool = False
    guard: Guard | None = None

    @property
    def name(self) -> str:
        return "log"

    def exact(self, x: Array) -> Array:
        return jnp.log1p(x) if self.plus_one else jnp.log(x)

    def circuit(self, x: Fixed) -> Fixed:
        x, units = restore_epsilon(x + 1 if self.plus_one else x, self.guard)
        return log_magnitude(Exponent(-x, units, precise=True))

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        (x,) = operands
        return Quotient(choice=self.choice)(jnp.ones_like(x), x + 1 if self.plus_one else x) * tangents[0]


@dataclass(frozen=True)
class LogSoftplus(Elementary):
    """log(softplus(x)), which is nearly x where softplus itself falls below the resolution."""

    @property
    def name(self) -> str:
        return "log"

    def exact(self, x: Array) -> Array:
        return jnp.where(x < -20, x, jnp.log(jnp.logaddexp(jnp.maximum(x, -20), 0)))

    def circuit(self, x: Fixed) -> Fixed:
        # With u = e^-|x| and q = log(1 + u)/u, softplus is e^x·q below 0, and x + u·q above.
        is_negative = x < 0
        negative_part = is_negative.gate(x)
        u = exp(2 * negative_part - x)
        rest = x - negative_part + ((u + is_negative.gate(1 - u)) * _softplus_over_exp().circuit(u)).truncated
        return negative_part + log_magnitude(Exponent(-rest, precise=True)).truncated
