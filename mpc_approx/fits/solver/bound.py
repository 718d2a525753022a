"""The worst error that an approximation can have on SPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import numpy as np
from jax import Array

from mpc_approx.circuit.emulation import Emulation
from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import Format
from mpc_approx.fits import circuits
from mpc_approx.fits.circuits import BLUR, BlurredComparisons, Comparisons
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.fits.solver.target import Target

Circuit = Callable[[Fixed], Fixed]


class _Nudged(Emulation):
    """Rounds constants as SPU does. Truncations are exact, but for one, which is off by the most it can be."""

    def __init__(self, format: Format, nudged: int | None) -> None:
        super().__init__(format, np)
        self.nudged, self.truncations = nudged, 0

    def truncate(self, data: Array) -> Array:
        self.truncations += 1
        if self.truncations != self.nudged:
            return self.overflow(data)
        return self.overflow(data) + self.format.ulp * (data != 0)  # ABY3 truncates 0 without error.

    def evaluate(self, circuit: Circuit, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(self.store(circuit(self.load(x)), np.float64))


def error_bound(fit: Piecewise, target: Target, x: np.ndarray, circuit: Circuit | None = None) -> np.ndarray:
    """At each of the rising points x: the error of the rounded coefficients, plus every truncation at its worst.

    It is infinite where the result might leave the target's limits.
    """
    plain, circuit = _Nudged(target.format, None), circuit or fit.circuit
    y = plain.evaluate(circuit, x)
    noise = sum(np.abs(_Nudged(target.format, i + 1).evaluate(circuit, x) - y) for i in range(plain.truncations))
    # Encoding moves the input by up to one ulp. The smaller slope to a neighbour ignores jumps between pieces.
    slopes = np.abs(np.diff(y) / np.diff(x))
    slope = np.minimum(np.append(slopes, slopes[-2:].min()), np.insert(slopes, 0, slopes[:2].min()))
    position = x if fit.symmetry == "none" else np.abs(x)
    float32_rounding = np.abs(y) * 2.0**-23 * ((position >= fit.breaks[0]) & (position <= fit.breaks[-1]))
    error = np.abs(y - target(x)) + noise + slope * target.format.ulp + float32_rounding
    lowest, highest = target.limits
    return np.where((y - noise < lowest) | (y + noise > highest), np.inf, error / target.scale(x))


def worst_error(fit: Piecewise, target: Target, circuit: Circuit | None = None) -> float:
    """The largest bound on a grid that is dense in each piece, and that looks at both sides of each break."""
    if target.blurred and circuit is None:
        return worst_blurred_error(fit, target, functools.partial(circuits.evaluate, fit))
    return _largest_bound(fit, target, circuit, np.array(fit.breaks))


def worst_blurred_error(fit: Piecewise, target: Target, evaluate: Callable[[Comparisons], Fixed]) -> float:
    """The same for packed comparisons. At any x, what they decide is what one of the two extremes decides."""
    edges = np.array([circuits.on_step(edge) for edge in fit.breaks])
    switches = np.sort(np.concatenate([edges - BLUR, edges + BLUR]))

    def at_extreme(shift: float) -> float:
        return _largest_bound(fit, target, lambda x: evaluate(BlurredComparisons(x, shift)), switches)

    return max(at_extreme(-BLUR), at_extreme(BLUR))


def _largest_bound(fit: Piecewise, target: Target, circuit: Circuit | None, switches: np.ndarray) -> float:
    ulp, count = target.format.ulp, 2048 // len(fit.pieces) + 64
    parts = [np.linspace(a - ulp, b + ulp, count) for a, b in itertools.pairwise(fit.breaks)]
    parts += [switches + shift * ulp for shift in (-4, -2, 0, 2, 4)]
    if fit.symmetry != "none":
        parts += [-part for part in parts]
    if target.landmarks is not None:
        parts.append(target.landmarks)
    x = np.unique(np.round(np.concatenate([*parts, target.grid[::3]]) / ulp) * ulp)
    bounds = error_bound(fit, target, x[(x >= target.low) & (x <= target.high)], circuit)
    return float(np.nan_to_num(bounds, nan=np.inf).max())
