"""Normalisation in one round of comparisons: a row's sum of squares meets thousands of bounds, and picks its factor."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mpc_approx.circuit.fixed import Fixed, concatenate, intervals
from mpc_approx.circuit.format import MAX_SHIFT
from mpc_approx.circuit.together import truncate_together
from mpc_approx.kernels.matmul import weighted_rows
from mpc_approx.kernels.normalization import LARGE_DEVIATION, LONG_ROW, SHRINK, Normalize

# Neighbouring deviations of the table are in this ratio, so a factor is within 1.2e-3.
_RATIO = 1.0024
# From this sum of squares of x/SHRINK up, bounds would not fit every ring, and those for x/SHRINK² take over.
_LARGEST_BOUND = 2.0**12


@dataclass(frozen=True)
class TableNormalize(Normalize):
    """`Normalize` for rows that `suits` allows."""

    @staticmethod
    def suits(kernel: Normalize, width: int) -> bool:
        return not kernel.factor_only and LONG_ROW <= width <= 2**MAX_SHIFT

    def circuit(self, x: Fixed) -> Fixed:
        if not x.arithmetic.rounds:
            return super().circuit(x)
        *outer, n = x.shape
        epsilon = max(self.epsilon, 2.0**-20)
        size = 1.0  # What x has been multiplied by.
        if self.centre:  # n·x − Σx is exact, where a mean would take a second pass to get its digits.
            shift = 2.0 ** -math.floor(math.log2(n))
            x, size = ((x * n - x.sum(keepdims=True)) * shift).truncated, n * shift
        small, tiny = truncate_together([x * (1 / SHRINK), x * (1 / SHRINK**2)])
        both = concatenate([small, tiny]).reshape(*outer, 2, n)
        sums = weighted_rows(both, both.column).reshape(*outer, 2)

        # Each entry of the table is √(variance + epsilon), and each bound lies halfway between two entries.
        largest = math.sqrt(self.largest_sum_of_squares(math.inf) / n)
        deviations = math.sqrt(epsilon) * _RATIO ** np.arange(math.log(largest / math.sqrt(epsilon), _RATIO) + 1)
        bounds = (deviations[:-1] * deviations[1:] - self.epsilon) * n * (size / SHRINK) ** 2
        low, high = bounds[bounds < _LARGEST_BOUND], bounds[bounds >= _LARGEST_BOUND] / SHRINK**2
        margins = [sums.slice(0, 1) - x.fine_constant(low), sums.slice(1) - x.fine_constant(high)]
        hot = intervals(concatenate(margins) < 0)

        # Each row has a factor for one version of x, which keeps its digits, and 0 for the others.
        shrinks = SHRINK ** np.arange(3)
        chosen = np.searchsorted(LARGE_DEVIATION * shrinks[:-1], deviations)
        factors = [hot.pick(shrink / (size * deviations) * (chosen == i)).column for i, shrink in enumerate(shrinks)]
        return weighted_rows(concatenate(factors), concatenate([x, small, tiny]).reshape(*outer, 3, n))
