"""Activations and lookups with all their comparisons in one round."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.fits.circuits import Comparisons
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.activation_forms import ActivationForm
from mpc_approx.kernels.lookup import Embed


@dataclass(frozen=True)
class StackedActivation(ActivationForm):
    """Compares x with 0 and with each edge on both sides at once, instead of finding its sign first."""

    @staticmethod
    def suits(activation: Activation) -> bool:
        return activation.fit.symmetry != "none"

    def circuit(self, x: Fixed) -> Fixed:
        edges = np.divide(self.activation.fit.breaks[1:], self.activation.stretch)
        return self.activation.evaluate(_StackedComparisons(x, edges))


class _StackedComparisons(Comparisons):
    """Answers for these edges alone."""

    def __init__(self, x: Fixed, edges: np.ndarray) -> None:
        super().__init__(x)
        below = x.column < np.concatenate([[0], edges, -edges])
        self.positive = 1 - below.slice(0, 1).sum()
        self._below_right, self._below_left = below.slice(1, 1 + len(edges)), below.slice(1 + len(edges))

    def signed_inside(self, end: float) -> Fixed:
        right, left = self._below_right.slice(-1).sum(), self._below_left.slice(-1).sum()
        return right + left - 2 * (1 - self.positive)

    def magnitude_below(self, edges: Sequence[float]) -> Fixed:
        return self._below_right - self._below_left


@dataclass(frozen=True)
class DirectEmbed(Embed):
    """Compares each id with every row's number, and reads the table in one product."""

    def circuit(self, table: Fixed, ids: Fixed) -> Fixed:
        rows, width = table.shape
        return ids.reshape(-1).classify(np.arange(1, rows)).native_matmul(table).reshape(*ids.shape, width)
