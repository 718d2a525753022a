"""LayerNorm and RMSNorm along the last axis, without their scale and bias."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.format import reciprocal_factors
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.circuit.together import truncate_together
from mpc_approx.kernels.matmul import weighted_rows
from mpc_approx.kernels.octaves import Octaves

# Squares are summed over x/SHRINK, which lifts the default ring's limit on their sum from 2^26 to 2^38.
_SHRINK_BITS = 6
SHRINK = 2**_SHRINK_BITS
_TOP_OCTAVE = 26
# Above this deviation, 1/deviation has too few digits. There x/SHRINK is multiplied by SHRINK/deviation instead.
LARGE_DEVIATION = 16
# In shorter rows the rounding of x/SHRINK does not average out, and one outlier can set the deviation. So they also
# sum the squares of x itself, and shrink x a second time.
LONG_ROW = 128


@dataclass(frozen=True)
class Normalize(Replacement):
    """Rows divided by √(mean square + epsilon), after `centre` has removed their mean."""

    centre: bool
    epsilon: float
    # Return 1/√(mean square + epsilon) itself, as gradients need.
    factor_only: bool = False
    mixed_axes = 1

    @property
    def name(self) -> str:
        return "layer_norm" if self.centre else "rms_norm"

    @staticmethod
    def largest_sum_of_squares(product_limit: float) -> float:
        return min(product_limit, 2.0**_TOP_OCTAVE) * SHRINK**2

    def exact(self, x: Array) -> Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        mean = wide.mean(-1, keepdims=True) if self.centre else 0
        # Flax's one-pass variance, so that a model left as it is costs and fails as it would without us.
        variance = jnp.square(wide).mean(-1, keepdims=True)
        if self.centre:
            variance = jnp.maximum(0, variance - jnp.square(mean))
        factor = lax.rsqrt(variance + self.epsilon)
        return (factor if self.factor_only else (wide - mean) * factor).astype(x.dtype)

    def circuit(self, x: Fixed) -> Fixed:
        n = x.shape[-1]
        x, small = _centred(x) if self.centre else (x, (x * (1 / SHRINK)).truncated)
        unit = n / SHRINK**2  # `total` for a variance of 1.
        total = weighted_rows(small, small.column) + x.fine_constant(unit * self.epsilon)
        versions, squares = [x, small], None
        if n < LONG_ROW:
            versions.append((small * (1 / SHRINK)).truncated)
            squares = weighted_rows(x, x.column) + x.fine_constant(n * self.epsilon)
        low = max(math.floor(math.log2(unit * max(self.epsilon, 2.0**-20))), -_TOP_OCTAVE)
        octaves = Octaves(total, min(low, -1), _TOP_OCTAVE, squares, 2 * _SHRINK_BITS)

        # Each row has a factor for one version of x, and 0 for the others.
        deviations, shrinks = np.sqrt(2.0**octaves.exponents / unit), SHRINK ** np.arange(len(versions))
        chosen = np.searchsorted(LARGE_DEVIATION * shrinks[:-1], deviations)
        scales = [octaves.one_hot.pick(shrink / deviations * (chosen == i)) for i, shrink in enumerate(shrinks)]
        factors = (octaves.of_mantissa("rsqrt") * concatenate(scales)).truncated
        if self.factor_only:
            return factors.pick(1 / shrinks).column
        if not x.arithmetic.oblivious:
            return functools.reduce(Fixed.__add__, (factors.slice(i, i + 1) * each for i, each in enumerate(versions)))
        return weighted_rows(factors, concatenate(versions).reshape(*x.shape[:-1], len(versions), n))

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        if self.factor_only:
            return super().tangent(operands, tangents, result)

        def mean(values: Array) -> Array:
            return values.sum(-1, keepdims=True) / values.shape[-1]

        change = tangents[0] - mean(tangents[0]) if self.centre else tangents[0]
        return dataclasses.replace(self, factor_only=True)(*operands) * (change - result * mean(result * change))


def _centred(x: Fixed) -> tuple[Fixed, Fixed]:
    """x − mean, and the same over SHRINK. 1/n has few digits, so a second pass removes what the first leaves."""
    n = x.shape[-1]
    x = x - (x.sum(keepdims=True) * (1 / n)).truncated
    rest, splits = x.sum(keepdims=True), [reciprocal_factors(n), reciprocal_factors(n * SHRINK)]
    small, *halfway = truncate_together([x * (1 / SHRINK), *(rest * first for first, _ in splits)])
    mean, small_mean = truncate_together([part * second for part, (_, second) in zip(halfway, splits, strict=True)])
    return x - mean, small - small_mean
