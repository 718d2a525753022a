"""From a function, or points on one, and an error budget to the cheapest `Piecewise`."""

from __future__ import annotations

import dataclasses
import math
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from mpc_approx.circuit.format import Format
from mpc_approx.errors import UsageError, require_choice
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.fits.points import Points
from mpc_approx.fits.solver.search import OBJECTIVES, Pricing, blurred_if_free, pricing, search
from mpc_approx.fits.solver.target import EVERYWHERE, Function, Samples, Target, reach

Fittable = Function | tuple[ArrayLike, ArrayLike]
_SAMPLE_BINS = 512
# After a failure, budgets are tried that are each five times looser, this many times.
_LOOSER_BUDGETS = 6


def fit(
    fn: Fittable,
    *,
    domain: tuple[float, float] | None = None,
    max_error: float,
    relative: bool = False,
    floor: float = 0.0,
    limits: tuple[float, float] = EVERYWHERE,
    samples: ArrayLike | None = None,
    minimize: str = "bytes",
    elements: int = 100_000,
    ring_bits: int = 64,
    fraction_bits: int = 0,
) -> Piecewise:
    """The cheapest SPU circuit that stays within `max_error` of `fn` on `domain`.

    The fit of an odd function is exactly 0 at 0, and has the function's sign close by. Outside the domain, a fit keeps
    to the function if that costs nothing. Otherwise it holds its edge value, and its `domain` says from where.

    Args:
      fn: a NumPy or JAX function that works element by element, or points on one as a pair of arrays `(x, y)`.
      domain: `(low, high)`; by default all inputs, or the range of the points. An infinite end stands for the largest
        input that the ring allows, 2^25 by default.
      max_error: the bound on SPU, with coefficient rounding, truncation noise and overflow counted.
      relative: divide errors by max(|fn(x)|, `floor`).
      floor: see `relative`.
      limits: `(lowest, highest)` values that the fit must never pass, such as (0, 1) for a probability.
      samples: typical inputs. Within the bound, the fit is most accurate where they fall.
      minimize: "bytes", "messages", or the time on a "lan" or a "wan".
      elements: how many elements one call handles, which weighs bytes against messages on a network.
      ring_bits: 32, 64 or 128.
      fraction_bits: 0 for SPU's default.
    """
    require_choice("objective", minimize, OBJECTIVES)
    if not 0 < max_error < math.inf or not 0 <= floor < math.inf or elements < 1:
        raise UsageError("max_error and elements must be positive numbers, and floor must not be negative.")
    target = as_target(fn, domain, max_error, floor if relative else None, Format(ring_bits, fraction_bits))
    target = _with_limits(target, limits)
    if samples is not None:
        target = dataclasses.replace(target, samples=summarize(samples, target))
    price = pricing(minimize, elements)
    found = search(target, price) or _explain_failure(target)
    return _beyond_the_domain(found, target, price)


def as_target(
    fn: Fittable, domain: tuple[float, float] | None, budget: float, floor: float | None, format: Format
) -> Target:
    """The solver's task, after all that can be checked about the function and its domain."""
    landmarks = None
    if isinstance(fn, tuple | list) and len(fn) == 2:
        fn = Points(fn[0], fn[1], tolerance=budget / 4)
        low, high = fn.domain if domain is None else _interval("domain", domain)
        if low >= fn.domain[1] or high <= fn.domain[0]:
            raise UsageError(f"The points run from {fn.x[0]:g} to {fn.x[-1]:g}. Choose a domain there, or none.")
        domain, landmarks = (max(low, fn.domain[0]), min(high, fn.domain[1])), fn.x
    if not callable(fn):
        raise UsageError(f"fn must be a function of an array, or a pair of arrays (x, y), not {type(fn).__name__}.")
    low, high = _within_reach(EVERYWHERE if domain is None else _interval("domain", domain), format)
    target = Target(fn, low, high, budget, floor, format, landmarks=landmarks)
    target.check()
    return dataclasses.replace(target, keeps_zero=target.is_odd)


def _interval(what: str, ends: tuple[float, float]) -> tuple[float, float]:
    try:
        low, high = map(float, ends)
    except (TypeError, ValueError):
        raise UsageError(f"The {what} must be two numbers, (low, high), not {ends!r}.") from None
    if not low < high:
        remedy = f"Did you mean ({high:g}, {low:g})?" if high < low else "Give two different numbers."
        raise UsageError(f"The {what} ({low:g}, {high:g}) must run from low to high. {remedy}")
    return low, high


def _within_reach(domain: tuple[float, float], format: Format) -> tuple[float, float]:
    largest, narrowest = reach(format), 16 * format.ulp
    low, high = max(domain[0], -largest), min(domain[1], largest)
    if any(largest < abs(end) < math.inf for end in domain) or high - low < narrowest:
        raise UsageError(f"The domain must lie within ±{largest:.0f} and be at least {narrowest:.2g} wide.")
    return low, high


def _with_limits(target: Target, limits: tuple[float, float]) -> Target:
    lowest, highest = _interval("limits", limits)
    y = target(target.grid)
    if y.min() < lowest or y.max() > highest:
        raise UsageError(f"The function runs from {y.min():g} to {y.max():g}, beyond the limits. Widen the limits.")
    return dataclasses.replace(target, limits=(lowest, highest))


def summarize(samples: ArrayLike, target: Target) -> Samples:
    """The samples within the domain as equally likely values, for the mean square error."""
    values = np.asarray(samples, np.float64).ravel()
    if not np.isfinite(values).all():
        raise UsageError("The samples hold NaN or infinity. Remove those first.")
    values = values[(values >= target.low) & (values <= target.high)]
    if not values.size:
        raise UsageError("No sample lies in the domain. Give inputs to the function, or widen the domain.")
    quantiles = np.quantile(values, (np.arange(_SAMPLE_BINS) + 0.5) / _SAMPLE_BINS)
    return Samples(quantiles, np.eye(_SAMPLE_BINS) / math.sqrt(_SAMPLE_BINS))


def _beyond_the_domain(found: Piecewise, target: Target, price: Pricing) -> Piecewise:
    """A fit that holds for all inputs at the same price, or else `found`, marked with where it holds."""
    if isinstance(target.fn, Points):  # Its tails are a guess.
        return dataclasses.replace(found, domain=(target.low, target.high))
    largest, (left, right) = reach(target.format), target.asymptotes
    holds = (-largest if left else target.low, largest if right else target.high)
    wide = dataclasses.replace(target, low=-largest, high=largest)
    if holds == (-largest, largest):
        return blurred_if_free(found, wide, price) if _has_straight_tails(wide) else found
    if _has_straight_tails(wide) and (everywhere := search(wide, price, ceiling=price(found.cost))):
        return blurred_if_free(everywhere, wide, price)
    return dataclasses.replace(found, domain=holds)


def _has_straight_tails(target: Target) -> bool:
    try:
        target.check()
    except (ArithmeticError, ValueError):  # The function need not be defined outside the domain that the user gave.
        return False
    return all(target.asymptotes)


def _explain_failure(target: Target) -> NoReturn:
    """Raises an error that names a budget that can be met."""
    start = f"No circuit meets max_error={target.budget:g} with {target.format.fraction_bits} fraction bits."
    if target.floor == 0 and np.abs(target(target.grid)).min() < target.format.ulp / target.budget:
        remedy = "Set floor, so that errors are relative to max(|f(x)|, floor), or use absolute error."
        raise UsageError(f"{start} The function comes too close to 0 for that relative error. {remedy}")
    budget = max(target.budget, target.format.ulp)
    for _ in range(_LOOSER_BUDGETS):
        budget = float(f"{budget * 5:.0e}")
        if search(dataclasses.replace(target, budget=budget, samples=None)):
            remedy = "narrow the domain, or raise ring_bits and fraction_bits"
            if isinstance(target.fn, Points):
                remedy = "smooth the points if they are noisy"
            raise UsageError(f"{start} max_error={budget:g} can be had; for less, {remedy}.")
    raise UsageError(f"{start} The function is too steep or too wavy, even for {budget:g}. Narrow the domain.")
