"""Softmax of short rows in two rounds of comparisons."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.fits import circuits
from mpc_approx.kernels.few_rounds.all_pairs import largest_and_far_below, largest_of_groups
from mpc_approx.kernels.softmax import Clipped, Softmax

# Between sums in this ratio, a straight line is within 1e-4 of 1/sum.
_RATIO = 1.028
# Without lines, the table's steps are equal in 1/√sum. That holds each probability to within this step.
_STEP = 3e-4
# On longer rows, a line's slope would keep too few digits.
LONGEST_ROW = 1024


@dataclass(frozen=True)
class FewRoundSoftmax(Softmax):
    """Finds the maximum in groups of these sizes, and reads 1/sum from a table."""

    # With none, a row is one group, and the same round finds the entries that are too small to count.
    sizes: tuple[int, ...] = ()
    # Whether the table holds a hundred straight lines, which take a product, or thousands of values.
    interpolates: bool = True

    def exponentials(self, x: Fixed, where: Fixed | None) -> tuple[list[Fixed], list[Fixed]]:
        if not x.arithmetic.oblivious:
            return super().exponentials(x, where)
        half_exp = self.half_exp(x.shape[-1]).stretched(self.scale)
        compared: circuits.Comparisons
        if self.sizes:
            top = x
            for size in self.sizes:
                (top,) = largest_of_groups([top], size)
            compared = circuits.Comparisons(x - top)
        else:
            top, dropped = largest_and_far_below(x, -half_exp.breaks[0])
            compared = Clipped(x - top, dropped)
        half = circuits.evaluate(half_exp, compared)
        return [top], [half * half]

    def _reciprocal(self, total: Fixed, row: int) -> Fixed:
        if not self.interpolates:
            reciprocals = np.arange(1.005, row**-0.5 - 0.005, -_STEP) ** 2
            return total.classify(2 / (reciprocals[:-1] + reciprocals[1:])).pick(reciprocals)
        ends = 0.99 * _RATIO ** np.arange(math.ceil(math.log(row / 0.98, _RATIO)) + 1)
        starts, stops = ends[:-1], ends[1:]
        # The chord of 1/x lies above it. Lowered by half its greatest distance, it is the best line.
        lowering = (starts**-0.5 - stops**-0.5) ** 2 / 2
        hot = total.classify(starts[1:])
        return (hot.pick(1 / starts - lowering) - hot.pick(1 / (starts * stops)) * (total - hot.pick(starts))).truncated
