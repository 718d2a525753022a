"""From a function and an error budget to the cheapest `Piecewise`."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mpc_approx.circuit.cost import NETWORKS, Cost
from mpc_approx.circuit.format import Format
from mpc_approx.circuit.reals import Reals
from mpc_approx.errors import UsageError, require_choice
from mpc_approx.fits.piecewise import MAX_DEGREE, MAX_PIECES, Piece, Piecewise, Scheme
from mpc_approx.fits.solver.bound import worst_error
from mpc_approx.fits.solver.polynomials import Interval
from mpc_approx.fits.solver.target import Frame, Function, Target

OBJECTIVES = ("bytes", "messages", *NETWORKS)
Price = Callable[[Cost], tuple[float, float]]

# The tails first get nearly the whole budget, which leaves the polynomials the shortest interval.
_TAIL_SHARES = tuple(np.geomspace(0.97, 0.1, 18))
_SAMPLE_BINS = 512


def fit(
    fn: Function,
    *,
    domain: tuple[float, float],
    max_error: float,
    relative: bool = False,
    floor: float = 0.0,
    samples: ArrayLike | None = None,
    minimize: str = "bytes",
    elements: int = 100_000,
    ring_bits: int = 64,
    fraction_bits: int = 0,
) -> Piecewise:
    """The cheapest SPU circuit that stays within `max_error` of `fn` on `domain`.

    Outside the domain the result follows the function's straight tails if it has them, and else holds its edge value.

    Args:
      fn: maps a NumPy array to an array of the same shape.
      domain: `(low, high)`. An infinite end stands for the largest input that the ring allows, 2^25 by default.
      max_error: the bound on SPU, with coefficient rounding, truncation noise and overflow counted.
      relative: divide errors by max(|fn(x)|, `floor`).
      floor: see `relative`.
      samples: typical inputs. Within the bound, the fit is most accurate where they fall.
      minimize: "bytes", "messages", or the time on a "lan" or a "wan".
      elements: how many elements one call handles, which weighs bytes against messages on a network.
      ring_bits: 32, 64 or 128.
      fraction_bits: 0 for SPU's default.
    """
    require_choice("objective", minimize, OBJECTIVES)
    format = Format(ring_bits, fraction_bits)
    if not callable(fn):
        raise UsageError(f"fn must be a function of a NumPy array, not {type(fn).__name__}.")
    if not 0 < max_error < math.inf or not 0 <= floor < math.inf or elements < 1:
        raise UsageError("max_error and elements must be positive numbers, and floor must not be negative.")
    target = Target(fn, *_clip_domain(domain, format), max_error, floor if relative else None, format)
    if samples is not None:
        target = dataclasses.replace(target, samples=_summarize(samples, target))
    target.check()
    price = _price(minimize, elements)
    return search(target, price) or _explain_failure(target)


def search(target: Target, price: Price = lambda cost: (cost.bytes, round(cost.messages, 3))) -> Piecewise | None:
    """The cheapest fit that meets the target, made as accurate as that cost allows."""
    winners = _cheapest(target, price, _TAIL_SHARES[0]) or _cheapest(target, price, 0.3)
    fits = list(winners.values())
    for design in winners:
        layouts = {
            (frame.start, frame.stop): frame
            for share in _TAIL_SHARES
            for frame in filter(design.suits, target.frames(share))
        }
        for frame in list(layouts.values())[: None if design.single else int(target.samples is not None)]:
            fits += itertools.islice(design.fits(frame, favour_samples=target.samples is not None), 1)
    fits = [each for each in fits if price(each.cost) <= price(fits[0].cost)]
    return min(fits, key=lambda each: sample_error(each, target) if target.samples else each.max_error, default=None)


def _summarize(samples: ArrayLike, target: Target) -> tuple[np.ndarray, np.ndarray]:
    """The samples within the domain as equally likely values, for the mean square error."""
    values = np.asarray(samples, np.float64).ravel()
    if not np.isfinite(values).all():
        raise UsageError("The samples hold NaN or infinity. Remove those first.")
    values = values[(values >= target.low) & (values <= target.high)]
    if not values.size:
        raise UsageError("No sample lies in the domain. Give inputs to the function, or widen the domain.")
    return np.quantile(values, (np.arange(_SAMPLE_BINS) + 0.5) / _SAMPLE_BINS), np.eye(_SAMPLE_BINS) / math.sqrt(
        _SAMPLE_BINS
    )


@dataclass(frozen=True)
class _Design:
    """A choice of circuit, without its coefficients."""

    symmetry: str
    squarings: int
    scheme: Scheme
    degree: int
    # For several pieces, the inner breaks.
    cuts: tuple[float, ...] = ()

    @property
    def single(self) -> bool:
        return not self.cuts

    def suits(self, frame: Frame) -> bool:
        return (frame.symmetry, frame.squarings) == (self.symmetry, self.squarings)

    def least_cost(self, frame: Frame) -> Cost:
        """The cost if the input needs no scaling."""
        breaks = tuple(map(float, range(len(self.cuts) + 2)))
        lead = (1.0,) if self.scheme == "square" else ()
        pieces = [Piece(0, 1, (edge + 0.3,) * (self.degree + 1 - len(lead)) + lead) for edge in breaks[1:]]
        return self._assemble(frame, breaks, pieces).cost

    def fits(self, frame: Frame, favour_samples: bool = False) -> Iterator[Piecewise]:
        """Those coefficients for this design that meet the budget on SPU, cheapest first."""
        breaks = (frame.start, *(cut for cut in self.cuts if frame.start < cut < frame.stop), frame.stop)
        intervals = [Interval(frame, *ends, self.degree) for ends in itertools.pairwise(breaks)]
        if any(interval.least_squares()[1] > 1 for interval in intervals):
            return
        solutions = [interval.minimax() for interval in intervals]
        if max(error for _, error in solutions) > 1:
            return
        # Rounding on SPU takes part of the budget, so a fit that leans on the bound must stop short of it.
        for limit in (0.985, 0.95, 0.85, 0.6) if favour_samples else (None,):
            for pieces in self._layouts(intervals, [series for series, _ in solutions], limit):
                candidate = self._assemble(frame, breaks, pieces)
                if (error := worst_error(candidate, frame.target)) <= frame.target.budget:
                    yield dataclasses.replace(candidate, max_error=error)

    def _layouts(
        self, intervals: list[Interval], series: list[np.ndarray], limit: float | None
    ) -> Iterator[list[Piece]]:
        if limit:
            series = [part.favour_samples(each, limit, False) for part, each in zip(intervals, series, strict=True)]
        unit_gains = [2.0 ** -math.ceil(math.log2(interval.radius)) for interval in intervals]
        if self.scheme == "horner":  # A shared, whole gain is free; one for each piece rounds better.
            for gains in [max(1.0, min(unit_gains))] * len(intervals), unit_gains:
                yield [part.piece(each, gain) for part, each, gain in zip(intervals, series, gains, strict=True)]
            return
        # Scale the input down until the leading coefficient can be a whole number, and refit the others around it.
        interval, top = intervals[0], series[0][-1]
        scales = (max(1.0, unit_gains[0]) * 2.0**-shift for shift in range(32))
        for gain in itertools.islice((g for g in scales if 0.5 <= abs(top * interval.lead_per_top(g)) < 2**24), 3):
            whole = round(top * interval.lead_per_top(gain)) or math.copysign(1, top)
            refitted, error = interval.minimax(whole / interval.lead_per_top(gain))
            if error <= 1:
                refitted = interval.favour_samples(refitted, limit, True) if limit else refitted
                yield [interval.piece(refitted, gain, whole_lead=True)]

    def _assemble(self, frame: Frame, breaks: Sequence[float], pieces: Sequence[Piece]) -> Piecewise:
        target = frame.target
        return Piecewise(
            tuple(breaks),
            tuple(pieces),
            *target.tails,
            frame.symmetry,
            self.scheme,
            self.squarings,
            floor=target.floor,
            format=target.format,
        )


def _cheapest(target: Target, price: Price, tail_share: float) -> dict[_Design, Piecewise]:
    """The designs that meet the target at the least price, each with one fit."""
    found: dict[_Design, Piecewise] = {}
    lowest = (math.inf, math.inf)

    def could_win(design: _Design, frame: Frame) -> bool:
        least = price(design.least_cost(frame))
        return least < lowest or (least == lowest and design.single)

    def attempt(design: _Design, frame: Frame) -> bool:
        nonlocal lowest
        for candidate in itertools.islice(design.fits(frame), 1):
            found[design], lowest = candidate, min(lowest, price(candidate.cost))
        return design in found

    frames = list(target.frames(tail_share))
    schemes: list[tuple[Scheme, range]] = [("square", range(2, MAX_DEGREE + 1, 2)), ("horner", range(MAX_DEGREE + 1))]
    for (scheme, degrees), frame in itertools.product(schemes, frames):
        for degree in degrees:
            design = _Design(frame.symmetry, frame.squarings, scheme, degree)
            if not could_win(design, frame) or attempt(design, frame):
                break
    for degree, frame in itertools.product((8, 6, 5, 4, 3, 2, 1, 0), frames):
        for share in (1.0, 0.7, 0.35) if frame.squarings in (0, 3) else ():
            design = _Design(frame.symmetry, frame.squarings, "horner", degree)
            for cut in _greedy_cuts(frame, degree, share):
                design = dataclasses.replace(design, cuts=(*design.cuts, cut))
                if len(design.cuts) >= MAX_PIECES or not could_win(design, frame):
                    break
            else:
                if not design.single and not attempt(design, frame):
                    continue  # Rounding broke the budget, so leave it more room.
            break
    return {design: candidate for design, candidate in found.items() if price(candidate.cost) == lowest}


def _greedy_cuts(frame: Frame, degree: int, share: float) -> Iterator[float]:
    """Makes each piece as long as it can be, from left to right."""
    ulp, start = frame.target.format.ulp, frame.start

    def error(stop: float) -> float:
        return Interval(frame, start, stop, degree).least_squares()[2]

    while frame.stop - start > 1.5 * ulp and error(frame.stop) > share:
        good, bad = 1, round((frame.stop - start) / ulp)  # Lengths in ulps. One point always fits.
        while bad - good > 1:
            middle = max(math.isqrt(good * bad), good + 1)
            good, bad = (middle, bad) if error(start + middle * ulp) <= share else (good, middle)
            # A smooth function fails gradually. Only a jump needs its place found to the last bit.
            if bad - good < good / 64 and error(start + bad * ulp) < 2 * share:
                break
        start += good * ulp
        yield start


def sample_error(candidate: Piecewise, target: Target) -> float:
    assert target.samples is not None
    (x, mixing), reals = target.samples, Reals(np.float64, np)
    errors = (reals.store(candidate.circuit(reals.load(x)), np.float64) - target(x)) / target.scale(x)
    return float(np.sum((mixing @ errors) ** 2))


def _price(objective: str, elements: int) -> Price:
    if objective in NETWORKS:
        return lambda cost: (NETWORKS[objective].seconds(cost.stacked(elements)), cost.bytes)
    if objective == "messages":
        return lambda cost: (round(cost.messages, 3), cost.bytes)
    return lambda cost: (cost.bytes, round(cost.messages, 3))


def _clip_domain(domain: tuple[float, float], format: Format) -> tuple[float, float]:
    try:
        low, high = map(float, domain)
    except (TypeError, ValueError):
        raise UsageError(f"The domain must be two numbers, (low, high), not {domain!r}.") from None
    if not low < high:
        remedy = f"Did you mean ({high:g}, {low:g})?" if high < low else "Give two different numbers."
        raise UsageError(f"The domain ({low:g}, {high:g}) must run from low to high. {remedy}")
    reach = min(format.limit(2) / 2, 2.0**25)
    if any(reach < abs(end) < math.inf for end in (low, high)) or min(high, reach) - max(low, -reach) < 16 * format.ulp:
        raise UsageError(f"The domain must lie within ±{reach:.0f} and be at least {16 * format.ulp:.2g} wide.")
    return max(low, -reach), min(high, reach)


def _explain_failure(target: Target) -> Piecewise:
    """Raises an error that names a budget that can be met."""
    start = f"No circuit meets max_error={target.budget:g} with {target.format.fraction_bits} fraction bits."
    if target.floor == 0 and np.abs(target(target.grid)).min() < target.format.ulp / target.budget:
        remedy = "Set floor, so that errors are relative to max(|f(x)|, floor), or use absolute error."
        raise UsageError(f"{start} The function comes too close to 0 for that relative error. {remedy}")
    budget = max(target.budget, target.format.ulp)
    for _ in range(6):
        budget = float(f"{budget * 5:.0e}")
        if search(dataclasses.replace(target, budget=budget, samples=None)):
            raise UsageError(f"{start} max_error={budget:g} can be had; for less, raise ring_bits and fraction_bits.")
    raise UsageError(f"{start} The function is too steep or too wavy, even for {budget:g}. Narrow the domain.")
