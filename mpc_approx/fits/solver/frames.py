"""What is left for the polynomials to do, once tails, symmetry and squarings are taken out of a target."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpc_approx.fits.circuits import BLUR, STEPS_PER_UNIT
from mpc_approx.fits.curve import Symmetry
from mpc_approx.fits.solver.target import EVERYWHERE, Target

_MIRRORS: dict[Symmetry, int] = {"even": 1, "odd": -1}
_MOST_SQUARINGS = 5
# A kept zero: within this share of the frame's length from 0, but not beyond 1/4, the room shrinks with |x|.
_NEAR_ZERO = 1 / 48
# This share of the room is kept clear of a limit, for SPU's rounding.
_CLEARANCE = 0.1


class Band(NamedTuple):
    """The value to aim at, and how far below and above it a polynomial may be."""

    ideal: np.ndarray
    below: np.ndarray
    above: np.ndarray


@dataclass(frozen=True)
class Frame:
    """The polynomials' task on [start, stop]."""

    target: Target
    symmetry: Symmetry
    start: float
    stop: float
    squarings: int = 0

    def band(self, x: np.ndarray) -> Band:
        """What the budget allows."""
        target = self.target
        y, room = target(x), target.budget * target.scale(x)
        right = target.tails[1]
        if self.symmetry != "none" and right is not None:
            room = np.minimum(room, target.budget * target.scale(-x))
            return Band(y - right(x), room, room)
        if not self.squarings:
            return Band(y, room, room)
        power = 2.0**-self.squarings
        root = np.maximum(y, 0) ** power
        return Band(root, np.maximum(root - np.maximum(y - room, 0) ** power, 1e-12), (y + room) ** power - root)

    def narrowed_band(self, x: np.ndarray) -> Band:
        """The part of the band that also keeps the target's limits, and its sign near a kept zero."""
        target, band = self.target, self.band(x)
        if self.squarings or (target.limits == EVERYWHERE and not target.keeps_zero):
            return band
        room = band.above
        if target.keeps_zero:
            near = min((self.stop - self.start) * _NEAR_ZERO, 1 / 4)
            room = room * np.clip(np.abs(x) / near, 1e-9, 1)

        # The errors allowed at x. With a symmetry, the same error is made at −x, or its negative is.
        least, most = self._errors_within_limits(x, room)
        if self.symmetry != "none":
            mirrored = np.sort(_MIRRORS[self.symmetry] * np.stack(self._errors_within_limits(-x, room)), axis=0)
            least, most = np.maximum(least, mirrored[0]), np.minimum(most, mirrored[1])
        if target.keeps_zero:
            y, is_near = target(x), np.abs(x) < near
            least = np.where(is_near & (y > 0), np.maximum(least, -y), least)
            most = np.where(is_near & (y < 0), np.minimum(most, -y), most)
        half_width = np.maximum((most - least) / 2, room * 1e-3)
        return Band(band.ideal + (least + most) / 2, half_width, half_width)

    def _errors_within_limits(self, x: np.ndarray, room: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y, (lowest, highest) = self.target(x), self.target.limits
        clearance = _CLEARANCE * room
        return np.maximum(-room, lowest + clearance - y), np.minimum(room, highest - clearance - y)

    def tail_errors(self, x: np.ndarray) -> np.ndarray:
        """The error in units of the budget where a tail holds, and 0 elsewhere."""
        target, errors = self.target, np.zeros_like(x)
        start = self.start if self.symmetry == "none" else -self.stop
        for line, beyond in zip(target.tails, (x < start, x >= self.stop), strict=True):
            if line is not None and beyond.any():
                errors[beyond] = (line(x[beyond]) - target(x[beyond])) / target.scale(x[beyond]) / target.budget
        return errors


def frames(target: Target, tail_share: float) -> Iterator[Frame]:
    """The ways to lay out the polynomials, when the tails may use this share of the budget."""
    start, stop = _between_tails(target, tail_share)
    yield from _symmetric_frames(target, start, stop)
    yield Frame(target, "none", start, stop)
    inside = target.grid[(target.grid >= start) & (target.grid <= stop)]
    if np.all(target(inside) > 0):
        yield from (Frame(target, "none", start, stop, squarings) for squarings in range(1, _MOST_SQUARINGS + 1))


def _between_tails(target: Target, tail_share: float) -> tuple[float, float]:
    """The shortest interval beyond which the tails are good enough, with ends that SPU holds exactly."""
    x, y = target.grid, target(target.grid)
    allowed = tail_share * target.budget * target.scale(x)
    left, right = target.tails
    off_left = np.flatnonzero(np.abs(y - left(x)) > allowed) if left else [0]
    off_right = np.flatnonzero(np.abs(y - right(x)) > allowed) if right else [len(x) - 1]
    start = x[max(off_left[0] - 1, 0)] if len(off_left) else target.high
    stop = x[min(off_right[-1] + 1, len(x) - 1)] if len(off_right) else target.low
    ulp = target.format.ulp
    start, stop = (math.ceil(end / ulp) * ulp for end in sorted((start, stop)))
    if target.keeps_zero:
        start, stop = min(start, 0.0), max(stop, 0.0)
    if target.blurred:  # The tails may begin half a step early. A break at 0 stays, so that ELU's fit can be scaled.
        start = start and math.floor((start - BLUR) * STEPS_PER_UNIT) / STEPS_PER_UNIT
        stop = stop and math.ceil((stop + BLUR) * STEPS_PER_UNIT) / STEPS_PER_UNIT
    return start, max(stop, start + ulp)


def _symmetric_frames(target: Target, start: float, stop: float) -> Iterator[Frame]:
    left, right = target.tails
    both_sides, needed = min(-target.low, target.high), max(-start, stop)
    if left is None or right is None or not start < 0 < stop or needed > both_sides * 1.01:
        return
    x = np.linspace(0, min(needed, both_sides), 513)[1:]
    for symmetry, mirror in _MIRRORS.items():
        mismatch = np.abs(target(x) - right(x) - mirror * (target(-x) - left(-x)))
        if np.all(mismatch <= target.budget / 100 * target.scale(x)):
            yield Frame(target, symmetry, 0.0, float(x[-1]))
