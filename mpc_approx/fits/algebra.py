"""Exact algebra on functions of x, within one interval.

A function is a ratio of two sums of terms c·xⁿ·exp(polynomial in x)·atoms. Sigmoid and tanh are such ratios, so every
way to write them comes out the same. An *atom* is a call that has no such form, such as erf(u) or sin(u); calls with
equal operands share one atom. Two ratios are equal if their cross products cancel term by term.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

# Numbers this close are taken as one. Constants reach us in float32, whose steps are up to 1.2e-7 of a value.
TOLERANCE = 3e-7
_EXPONENT_DEGREE = 4
_MAX_POWER = 16
_MAX_PRODUCT_TERMS = 4096


class Undecided(Exception):
    """The algebra cannot express this, so nothing is proven."""


class SignChange(Exception):
    """A comparison changes its answer at `root`, inside the interval. Each side must be examined by itself."""

    def __init__(self, root: float) -> None:
        self.root = root


class Term(NamedTuple):
    """x^power · exp(Σ exponent[i]·x^(i + 1)) · the atoms with these numbers."""

    power: int = 0
    exponent: tuple[float, ...] = (0.0,) * _EXPONENT_DEGREE
    atoms: tuple[int, ...] = ()

    @property
    def is_exponential(self) -> bool:
        """Whether it is exp(...) alone, and so positive everywhere."""
        return not self.power and not self.atoms


Sum = dict[Term, float]
_ONE: Sum = {Term(): 1.0}


class Ratio(NamedTuple):
    top: Sum
    bottom: Sum = _ONE

    def polynomial(self, degree: int) -> list[float] | None:
        """The coefficients from the lowest up, if this is a polynomial in x of at most that degree."""
        terms = [Term(power) for power in range(degree + 1)]
        if self.bottom != _ONE or not set(self.top) <= set(terms):
            return None
        return [self.top.get(term, 0.0) for term in terms]

    @property
    def number(self) -> float | None:
        coefficients = self.polynomial(0)
        return None if coefficients is None else coefficients[0]


class _Atom(NamedTuple):
    function: str
    operands: tuple[Ratio, ...]


X = Ratio({Term(power=1): 1.0})


def constant(value: float) -> Ratio:
    if not math.isfinite(value):
        raise Undecided
    return Ratio({Term(): value} if value else {})


def negative(a: Ratio) -> Ratio:
    return Ratio({term: -factor for term, factor in a.top.items()}, a.bottom)


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=TOLERANCE)


def _add_numbers(a: float, b: float) -> float:
    return 0.0 if _is_close(a, -b) else a + b


def _collect(terms: Iterable[tuple[Term, float]]) -> Sum:
    total: Sum = {}
    for term, factor in terms:
        if not math.isfinite(factor):
            raise Undecided
        total[term] = _add_numbers(total.get(term, 0.0), factor)
    return {term: factor for term, factor in total.items() if factor}


def _is_positive(terms: Sum) -> bool:
    return bool(terms) and all(term.is_exponential and factor > 0 for term, factor in terms.items())


class Algebra:
    """Ratios that hold for low < x < high. Only those from one `Algebra` can be compared."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high
        self._atoms: list[_Atom] = []
        self._rates: list[float] = [0.0]

    def equal(self, a: Ratio, b: Ratio) -> bool:
        return not self.subtract(a, b).top

    def add(self, a: Ratio, b: Ratio) -> Ratio:
        if a.bottom == b.bottom:
            return self._ratio(_collect([*a.top.items(), *b.top.items()]), a.bottom)
        top = _collect([*self._product(a.top, b.bottom).items(), *self._product(b.top, a.bottom).items()])
        return self._ratio(top, self._product(a.bottom, b.bottom))

    def subtract(self, a: Ratio, b: Ratio) -> Ratio:
        return self.add(a, negative(b))

    def multiply(self, a: Ratio, b: Ratio) -> Ratio:
        return self._ratio(self._product(a.top, b.top), self._product(a.bottom, b.bottom))

    def divide(self, a: Ratio, b: Ratio) -> Ratio:
        return self.multiply(a, Ratio(b.bottom, b.top))

    def power(self, base: Ratio, exponent: Ratio) -> Ratio:
        count = exponent.number
        if count is None or count != round(count) or abs(count) > _MAX_POWER:
            return self.atom("pow", base, exponent)
        product = functools.reduce(self.multiply, [base] * abs(round(count)), constant(1))
        return product if count >= 0 else self.divide(constant(1), product)

    def exp(self, u: Ratio) -> Ratio:
        """A term if u is a polynomial, times a power of each sum whose logarithm u holds."""
        if u.bottom != _ONE:
            return self.atom("exp", u)
        coefficients, product = [0.0] * (_EXPONENT_DEGREE + 1), constant(1)
        for term, factor in u.top.items():
            if term == Term(term.power) and term.power <= _EXPONENT_DEGREE:
                coefficients[term.power] = factor
            elif term == Term(atoms=term.atoms[:1]) and self._atoms[term.atoms[0]].function == "log of sum":
                (inner,) = self._atoms[term.atoms[0]].operands
                product = self.multiply(product, self.power(inner, constant(factor)))
            else:
                return self.atom("exp", u)
        if abs(coefficients[0]) > 200:  # Products of such numbers would leave the range of doubles.
            raise Undecided
        exponential = Term(exponent=tuple(map(self._rate, coefficients[1:])))
        return self.multiply(product, Ratio({exponential: math.exp(coefficients[0])}))

    def log(self, u: Ratio) -> Ratio:
        if not (_is_positive(u.top) and _is_positive(u.bottom)):
            return self.atom("log", u)
        return self.subtract(self._log_of_sum(u.top), self._log_of_sum(u.bottom))

    def erf(self, u: Ratio) -> Ratio:
        if self._find("erf", (negative(u),)) is not None:
            return negative(self.atom("erf", negative(u)))
        return self.atom("erf", u)

    def is_positive(self, u: Ratio) -> Ratio:
        """1 where u > 0, else 0. It is a number if the interval decides it, and else an atom."""
        sign = self._sign(u.top) if _is_positive(u.bottom) else None
        return self.atom("is_positive", u) if sign is None else constant(float(sign > 0))

    def atom(self, function: str, *operands: Ratio) -> Ratio:
        number = self._find(function, operands)
        if number is None:
            number = len(self._atoms)
            self._atoms.append(_Atom(function, operands))
        return Ratio({Term(atoms=(number,)): 1.0})

    def _find(self, function: str, operands: tuple[Ratio, ...]) -> int | None:
        for number, atom in enumerate(self._atoms):
            if atom.function == function and all(map(self.equal, atom.operands, operands)):
                return number
        return None

    def _log_of_sum(self, terms: Sum) -> Ratio:
        """Takes out one term, so that log(1 + eˣ) and x + log(1 + e⁻ˣ) come out the same."""
        first = max(terms)
        outside = {Term(power): rate for power, rate in enumerate(first.exponent, 1) if rate}
        logarithm = self.add(Ratio(outside), constant(math.log(terms[first])))
        if len(terms) == 1:
            return logarithm
        return self.add(logarithm, self.atom("log of sum", self._ratio(terms, {first: terms[first]})))

    def _sign(self, terms: Sum) -> float | None:
        """The sign of a sum throughout the interval, if it has none but one, or crosses 0 at a known point."""
        signs = {math.copysign(1, factor) for factor in terms.values()}
        if len(signs) <= 1 and all(term.is_exponential for term in terms):
            return signs.pop() if signs else 0
        varying = [term for term in terms if term != Term()]
        if len(varying) != 1:
            return None
        (term,), offset = varying, terms.get(Term(), 0.0)
        factor, rate = terms[term], term.exponent[0]
        if term == Term(power=1):
            root, rises = -offset / factor, factor > 0
        elif term.is_exponential and not any(term.exponent[1:]):
            root, rises = math.log(-offset / factor) / rate, factor * rate > 0
        else:
            return None
        if root <= self.low or _is_close(root, self.low):
            return 1 if rises else -1
        if root >= self.high or _is_close(root, self.high):
            return -1 if rises else 1
        raise SignChange(root)

    def _ratio(self, top: Sum, bottom: Sum) -> Ratio:
        """The ratio, with a denominator of 1 if it can have that."""
        if not bottom:
            raise Undecided
        if not top:
            return Ratio(top)
        (term, factor), *others = bottom.items()
        if others or not term.is_exponential:
            return Ratio(top, bottom)
        return Ratio(self._product(top, {Term(exponent=tuple(-rate for rate in term.exponent)): 1 / factor}))

    def _product(self, a: Sum, b: Sum) -> Sum:
        if len(a) * len(b) > _MAX_PRODUCT_TERMS:
            raise Undecided
        return _collect((self._times(p, q), a[p] * b[q]) for p in a for q in b)

    def _times(self, p: Term, q: Term) -> Term:
        exponent = tuple(self._rate(_add_numbers(*rates)) for rates in zip(p.exponent, q.exponent, strict=True))
        return Term(p.power + q.power, exponent, tuple(sorted(p.atoms + q.atoms)))

    def _rate(self, value: float) -> float:
        """The first number seen that is close to this one, so that equal terms are equal keys."""
        for known in self._rates:
            if _is_close(known, value):
                return known
        self._rates.append(value)
        return value
