"""Proves that two formulas are one function.

Values on a grid prove nothing: a bump can hide between any two points. So the real line is cut wherever a comparison
changes its answer. Between the cuts both formulas must come to the same ratio in `fits.algebra`, and at each cut they
must have the same value. What cannot be decided counts as different.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

from mpc_approx.fits import algebra
from mpc_approx.fits.algebra import Algebra, Ratio, SignChange, Undecided, constant, negative
from mpc_approx.fits.formula import OPERATIONS, Formula
from mpc_approx.fits.functions import SELU_ALPHA, SELU_SCALE

# A glance at these points spares most proofs. It must let constants in bfloat16 pass.
_PROBES = np.array([-2.3, -0.6, 0.4, 1.7])
_MAX_CUTS = 32
# Values at single points agree to about half of the default format's last bit, or to float32's precision.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 2e-6, 1e-6
# Beyond the first of these, each shipped activation draws ever closer to a line. By the second, it has reached it.
_SETTLING, _SETTLED = 5.0, 2.0**25

# Constants of activations that no program holds exactly.
_INEXACT_CONSTANTS = (
    math.sqrt(2 / math.pi),
    2 * math.sqrt(2 / math.pi),
    0.044715,
    0.044715 * math.sqrt(2 / math.pi),
    0.044715 * 2 * math.sqrt(2 / math.pi),
    math.sqrt(2),
    math.sqrt(0.5),
    1.702,
    SELU_ALPHA,
    SELU_SCALE,
    SELU_ALPHA * SELU_SCALE,
)


def look_alike(values: np.ndarray, others: np.ndarray) -> bool:
    """Whether two results of `glance` leave it open that the functions are equal."""
    return bool(np.allclose(values, others, rtol=1e-2, atol=2e-3, equal_nan=True))


def glance(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return function(_PROBES)


@functools.lru_cache(maxsize=1024)
def are_equal(candidate: Formula, reference: Formula, *, settles: bool = False) -> bool:
    """Whether both have the same value for every real x.

    Args:
      settles: the reference is a shipped activation. The candidate may then switch to its asymptote far out, where
        SPU could not tell the two apart. PyTorch's softplus does that at 20.
    """
    if candidate == reference:
        return True
    if not look_alike(glance(candidate), glance(reference)):
        return False
    intervals = [(-math.inf, math.inf)]
    cuts: list[float] = []
    while intervals and len(cuts) <= _MAX_CUTS:
        low, high = intervals.pop()
        rules = Algebra(low, high)
        try:
            ratio = _Evaluation(rules, candidate).result()
            is_asymptote = settles and _is_asymptote(ratio, reference, low, high)
            if not is_asymptote and not rules.equal(ratio, _Evaluation(rules, reference).result()):
                return False
        except SignChange as change:
            cuts.append(change.root)
            intervals += [(low, change.root), (change.root, high)]
        except Undecided:
            return False
    points = np.array(cuts, np.float64)
    return not intervals and _agree(candidate(points), reference(points))


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return bool(np.allclose(a, b, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE, equal_nan=True))


def _is_asymptote(ratio: Ratio, reference: Formula, low: float, high: float) -> bool:
    """Whether this is the line that the reference nears, on an interval where the reference is already that close."""
    line = ratio.polynomial(1)
    if line is None or line[1] not in (0, 1) or (low < _SETTLING and high > -_SETTLING):
        return False
    x = np.array([low, _SETTLED] if low >= _SETTLING else [high, -_SETTLED])
    gap_at_edge, gap_far_out = np.abs(reference(x) - (line[0] + line[1] * x))
    # A line beside the asymptote is a clip. However small, it may be there for a logarithm that follows.
    return bool(gap_at_edge <= _ABSOLUTE_TOLERANCE and gap_far_out == 0)


class _Evaluation:
    """A formula as a ratio. Steps are evaluated on demand, as a branch that is not taken may be undefined."""

    def __init__(self, rules: Algebra, formula: Formula) -> None:
        self._rules, self._steps = rules, formula.steps
        self._values: dict[int, Ratio] = {}

    def result(self) -> Ratio:
        return self._value(len(self._steps) - 1)

    def _value(self, place: int) -> Ratio:
        if place not in self._values:
            self._values[place] = self._compute(place)
        return self._values[place]

    def _compute(self, place: int) -> Ratio:
        step = self._steps[place]
        if step.op == "x":
            return algebra.X
        if step.op == "constant":
            return constant(_as_meant(step.value))
        if step.op == "select_n" and (which := self._value(step.operands[0]).number) is not None:
            return self._value(step.operands[2 if which else 1])
        operands = [self._value(operand) for operand in step.operands]
        if all(operand.number is not None for operand in operands):
            with np.errstate(all="ignore"):
                (value,) = OPERATIONS[step.op].compute(np, *(np.array([operand.number]) for operand in operands))
            return constant(float(value))
        return self._apply(step.op, *operands)

    def _apply(self, op: str, a: Ratio, *others: Ratio) -> Ratio:
        rules, one = self._rules, constant(1)
        if others:
            return self._combine(op, a, *others)
        match op:
            case "neg":
                return negative(a)
            case "abs":
                return self._combine("max", a, negative(a))
            case "sign":
                return rules.subtract(rules.is_positive(a), rules.is_positive(negative(a)))
            case "exp":
                return rules.exp(a)
            case "expm1":
                return rules.subtract(rules.exp(a), one)
            case "log":
                return rules.log(a)
            case "log1p":
                return rules.log(rules.add(one, a))
            case "logistic":
                return rules.divide(rules.exp(a), rules.add(rules.exp(a), one))
            case "tanh":
                square = rules.exp(rules.add(a, a))
                return rules.divide(rules.subtract(square, one), rules.add(square, one))
            case "sinh" | "cosh":
                both = self._combine("sub" if op == "sinh" else "add", rules.exp(a), rules.exp(negative(a)))
                return rules.divide(both, constant(2))
            case "erf":
                return rules.erf(a)
        return rules.atom(op, a)

    def _combine(self, op: str, a: Ratio, b: Ratio, *third: Ratio) -> Ratio:
        rules = self._rules
        match op:
            case "gt":
                return rules.is_positive(rules.subtract(a, b))
            case "ne":
                return rules.add(self._combine("gt", a, b), self._combine("gt", b, a))
            case "max":
                return self._combine("select_n", self._combine("gt", a, b), b, a)
            case "min":
                return self._combine("select_n", self._combine("gt", a, b), a, b)
            case "select_n" if a.number is not None:
                return third[0] if a.number else b
            case "select_n":
                return rules.add(b, rules.multiply(a, rules.subtract(third[0], b)))
        arithmetic = {
            "add": rules.add,
            "sub": rules.subtract,
            "mul": rules.multiply,
            "div": rules.divide,
            "pow": rules.power,
        }
        return arithmetic[op](a, b) if op in arithmetic else rules.atom(op, a, b)


@functools.lru_cache(maxsize=1024)
def _as_meant(value: float) -> float:
    """The constant of an activation that this number is a spelling of, up to a sign and a power of two; or itself."""
    mantissa = abs(math.frexp(value)[0])
    for spelling, correction in _spellings():
        if math.isclose(mantissa, spelling, rel_tol=1.5e-7):
            return value / mantissa * spelling * correction
    return value


@functools.cache
def _spellings() -> list[tuple[float, float]]:
    """The mantissa of each way to write an inexact constant or its reciprocal, and the factor that makes it exact."""

    def written(exact: float) -> Iterator[float]:
        yield exact
        yield from (float(np.array(exact, half)) for half in (np.float16, jnp.bfloat16))
        for digits in range(4, 8):
            unit = 10.0 ** (math.floor(math.log10(exact)) + 1 - digits)
            yield from (round(exact / unit) * unit, math.floor(exact / unit) * unit)

    return [
        (math.frexp(spelling**power)[0], (exact / spelling) ** power)
        for exact in _INEXACT_CONSTANTS
        for spelling in written(exact)
        for power in (1, -1)
    ]
