"""Searches the layouts for the cheapest fit of a target, and then for the most accurate one at that price."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mpc_approx.circuit.cost import NETWORKS, Cost
from mpc_approx.fits.circuits import STEPS_PER_UNIT
from mpc_approx.fits.curve import MAX_DEGREE, MAX_PIECES, Scheme
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.fits.solver import sparse
from mpc_approx.fits.solver.frames import Frame, frames
from mpc_approx.fits.solver.layouts import Layout
from mpc_approx.fits.solver.polynomials import Interval
from mpc_approx.fits.solver.target import Target

OBJECTIVES = ("bytes", "messages", *NETWORKS)

# The tails first get nearly the whole budget, which leaves the polynomials the shortest interval.
_TAIL_SHARES = tuple(np.geomspace(0.97, 0.1, 18))
_CAUTIOUS_TAIL_SHARE = 0.3
# For several pieces. High degrees come first: they need few pieces, and so set a price that cuts the others short.
_PIECE_DEGREES = (8, 6, 5, 4, 3, 2, 1, 0)
_PIECE_SQUARINGS = (0, 3)
# The share of the budget that places the cuts. If SPU's rounding then breaks the budget, the next leaves it more room.
_CUT_SHARES = (1.0, 0.7, 0.35)


class Price(NamedTuple):
    amount: float
    tie_break: float


_ANY_PRICE = Price(math.inf, math.inf)
Pricing = Callable[[Cost], Price]


def by_bytes(cost: Cost) -> Price:
    return Price(cost.bytes, round(cost.messages, 3))


def pricing(objective: str, elements: int) -> Pricing:
    """How to rank the costs of one element, for calls on this many."""
    if objective in NETWORKS:
        return lambda cost: Price(NETWORKS[objective].seconds(cost.stacked(elements)), cost.bytes)
    if objective == "messages":
        return lambda cost: Price(round(cost.messages, 3), cost.bytes)
    return by_bytes


def search(target: Target, price: Pricing = by_bytes, ceiling: Price = _ANY_PRICE) -> Piecewise | None:
    """The cheapest fit that meets the target at no more than `ceiling`, made as accurate as its price allows."""
    for tail_share in _TAIL_SHARES[0], _CAUTIOUS_TAIL_SHARE:
        if winners := _Cheapest(price, ceiling).among(list(frames(target, tail_share))):
            break
    else:
        return None
    fits = list(winners.values())
    lowest = price(fits[0].cost)
    fits += [fit for layout in winners for fit in _refined(layout, target) if price(fit.cost) <= lowest]
    return min(fits, key=lambda fit: sample_error(fit, target) if target.samples else fit.max_error)


def blurred_if_free(found: Piecewise, target: Target, price: Pricing = by_bytes) -> Piecewise:
    """A fit that also holds under packed comparisons if one costs no more, and else `found`."""
    return search(dataclasses.replace(target, blurred=True), price, ceiling=price(found.cost)) or found


def sample_error(fit: Piecewise, target: Target) -> float:
    """What the target's samples ask to keep small."""
    assert target.samples is not None
    x, mixing = target.samples
    errors = (fit.in_doubles(x) - target(x)) / target.scale(x)
    return float(np.sum((mixing @ errors) ** 2))


def _refined(layout: Layout, target: Target) -> Iterator[Piecewise]:
    """The layout's fits under other divisions of the budget between tails and polynomial, and tuned to the samples."""
    has_samples = target.samples is not None
    if not layout.cuts:
        shares = _TAIL_SHARES
    elif has_samples:
        shares = _TAIL_SHARES[:1]  # The cuts suit only the interval that they were made for.
    else:
        return
    suitable = (frame for share in shares for frame in frames(target, share) if layout.suits(frame))
    for frame in {(frame.start, frame.stop): frame for frame in suitable}.values():
        if fit := layout.solve(frame, favour_samples=has_samples):
            yield fit


class _Cheapest:
    """Branch and bound: a layout is solved only if its least cost could match the best price so far."""

    def __init__(self, price: Pricing, ceiling: Price) -> None:
        self._price, self._lowest = price, ceiling
        self._found: dict[Layout, Piecewise] = {}

    def among(self, choices: list[Frame]) -> dict[Layout, Piecewise]:
        """The layouts that meet the target at the least price, each with one fit."""
        for frame in choices:
            if frame.target.keeps_zero:
                self._try_one_piece(frame, "factored", range(3, MAX_DEGREE + 1, 2))
            else:
                self._try_one_piece(frame, "square", range(2, MAX_DEGREE + 1, 2))
        for frame in choices:
            layout = Layout(frame.symmetry, frame.squarings, "square", sparse.DEGREE, is_sparse=True)
            # It is slow to solve, and cannot favour samples, so it must win outright.
            is_cheaper = self._price(layout.least_cost(frame)).amount < self._lowest.amount
            if is_cheaper and frame.symmetry == "none" and not frame.target.keeps_zero:
                self._solve(layout, frame)
        for frame in choices:
            self._try_one_piece(frame, "horner", range(MAX_DEGREE + 1))
        for degree, frame in itertools.product(_PIECE_DEGREES, choices):
            if frame.squarings in _PIECE_SQUARINGS:
                self._try_several_pieces(frame, degree)
        return {layout: fit for layout, fit in self._found.items() if self._price(fit.cost) == self._lowest}

    def _try_one_piece(self, frame: Frame, scheme: Scheme, degrees: range) -> None:
        for degree in degrees:
            if degree == 0 and frame.target.keeps_zero:
                continue
            layout = Layout(frame.symmetry, frame.squarings, scheme, degree)
            if not self._could_win(layout, frame) or self._solve(layout, frame):
                return

    def _try_several_pieces(self, frame: Frame, degree: int) -> None:
        if degree == 0 and frame.target.keeps_zero:
            return
        for share in _CUT_SHARES:
            layout = self._cut(frame, degree, share)
            if layout is None or self._solve(layout, frame):
                return

    def _cut(self, frame: Frame, degree: int, share: float) -> Layout | None:
        """None if one piece is enough, or as soon as the pieces are too many to win."""
        layout = Layout(frame.symmetry, frame.squarings, "horner", degree)
        for cut in _greedy_cuts(frame, degree, share):
            layout = dataclasses.replace(layout, cuts=(*layout.cuts, cut))
            if len(layout.cuts) >= MAX_PIECES or not self._could_win(layout, frame):
                return None
        return layout if layout.cuts else None

    def _could_win(self, layout: Layout, frame: Frame) -> bool:
        """A tie is worth having only for one piece, which can be refined."""
        least = self._price(layout.least_cost(frame))
        return least < self._lowest or (least == self._lowest and not layout.cuts)

    def _solve(self, layout: Layout, frame: Frame) -> bool:
        if fit := layout.solve(frame):
            self._found[layout] = fit
            self._lowest = min(self._lowest, self._price(fit.cost))
        return fit is not None


def _greedy_cuts(frame: Frame, degree: int, share: float) -> Iterator[float]:
    """Makes each piece as long as it can be, from left to right."""
    unit = 1 / STEPS_PER_UNIT if frame.target.blurred else frame.target.format.ulp
    start = frame.start

    def error(stop: float) -> float:
        return Interval(frame, start, stop, degree).least_squares().at_most

    while frame.stop - start > 1.5 * unit and error(frame.stop) > share:
        good, bad = 1, round((frame.stop - start) / unit)  # Lengths in units. A piece takes at least one.
        while bad - good > 1:
            middle = max(math.isqrt(good * bad), good + 1)
            if error(start + middle * unit) <= share:
                good = middle
            else:
                bad = middle
            # A smooth function fails gradually. Only a jump needs its place found to the last bit.
            if bad - good < good / 64 and error(start + bad * unit) < 2 * share:
                break
        start += good * unit
        yield start
