"""Floating point for a moment: |x| = mantissa·2^exponent, over all that the ring can hold.

One conversion to Boolean shares finds the highest bit of x. A polynomial in the mantissa then gives a power or a
logarithm, and the exponent scales the result. This takes few bytes; `octaves` does the same in few messages.

The exponent is kept as 12·group − lift, with a lift from 0 to 11. Multiplying by 2^lift is a product of integers. The
group is one-hot, so any public table of it is free, and each group is one truncation away from the next.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpc_approx.circuit.fixed import Fixed, intervals
from mpc_approx.circuit.together import together, truncate_together
from mpc_approx.circuit.word import Word
from mpc_approx.kernels.wide import wide_product

STEP = 12
# A group holds the magnitudes from 2^(top − STEP) to 2^top.
GROUP_TOPS = np.arange(-2, 5) * STEP
_EXPONENTS = np.arange(GROUP_TOPS[0] - STEP + 1, GROUP_TOPS[-1] + 1)
_LIFT_BITS = (STEP - 1).bit_length()
_CONSTANT_BITS = 30


@dataclass(frozen=True)
class Units:
    """An array counts in units of 2^exponents[i], for the i that `one_hot` names. These are multiples of STEP."""

    one_hot: Fixed
    exponents: Sequence[int]


class Exponent:
    """Splits a number of degree 1 with a magnitude from 2^-36 to 2^48, which its `units` may scale beyond that.

    The mantissa is in [1/2, 1) for a positive x, and in (1/2, 1] for a negative one. For 0 it is 0, with the exponent
    of the resolution. It is right to 2^-12, or to the resolution if `precise`.
    """

    def __init__(self, x: Fixed, units: Units | None = None, *, precise: bool = False) -> None:
        self.x, self.units, self.precise = x, units, precise
        word = Word.of(x)
        sign = word.sign
        filled = (word ^ sign).filled_down
        # One bit is set, the lowest that is above the magnitude. Any test of the exponent is then a mask and a parity.
        leading = filled ^ (filled << 1) ^ 1
        lifts = -_EXPONENTS % STEP
        tests = [*(top >= _EXPONENTS for top in GROUP_TOPS[:-1]), *(lifts >> i & 1 for i in range(_LIFT_BITS))]
        answers = (_column(leading) & _masks(x, np.array(tests, int))).parity
        bits = answers.map(lambda a, b: x.arithmetic.xp.concatenate([a, b], -1), _column(sign & 1)).field()

        bounds = len(GROUP_TOPS) - 1
        self.group = intervals(bits.slice(0, bounds))
        self.lift_bits = [bits.slice(i, i + 1).sum() for i in range(bounds, bounds + _LIFT_BITS)]
        self.is_negative = bits.slice(-1).sum()

    @property
    def value(self) -> Fixed:
        """The exponent, as an integer."""
        exponent = self.group.pick(GROUP_TOPS) - sum(bit * 2**i for i, bit in enumerate(self.lift_bits))
        return exponent + self.units.one_hot.pick(np.array(self.units.exponents)) if self.units else exponent

    @property
    def is_odd(self) -> Fixed:
        return self.lift_bits[0]

    @functools.cached_property
    def mantissa(self) -> Fixed:
        return (self._own_normalizer.nearly(self.x, self.precise) * self._own_normalizer.rest).truncated

    @functools.cached_property
    def normalizer(self) -> Scaling:
        """Multiplies by sign(x)·2^-exponent."""
        if self.units is None:
            return self._own_normalizer
        shifts = -np.add.outer(self.units.exponents, GROUP_TOPS)
        return Scaling.by_table(shifts, self.group, self._signed_lift, self.units.one_hot)

    def root_normalizer(self, unit_power: int) -> Scaling:
        """Multiplies by 2^-⌈e/2⌉ for the exponent e of x alone, and by the root of its unit to this power."""
        lift = product(_powers_of_two(self.lift_bits[1:]))
        if self.units is None:
            return Scaling.by_table(-GROUP_TOPS // 2, self.group, lift)
        shifts = np.add.outer(unit_power * np.array(self.units.exponents), -GROUP_TOPS) // 2
        return Scaling.by_table(shifts, self.group, lift, self.units.one_hot)

    @functools.cached_property
    def _own_normalizer(self) -> Scaling:
        """The normalizer of x alone, without its units."""
        return Scaling.by_table(-GROUP_TOPS, self.group, self._signed_lift)

    @functools.cached_property
    def _signed_lift(self) -> Fixed:
        return product([*_powers_of_two(self.lift_bits), 1 - 2 * self.is_negative])


@dataclass(frozen=True)
class Scaling:
    """A secret power of two, as boost·2^(−STEP·steps)·rest, in parts that neither overflow nor lose digits."""

    # For each number of steps from 0 up, an integer that is 0 unless that number applies. The first is the boost.
    selectors: list[Fixed]
    # From 2^-STEP to 2^STEP. It is at least 1 with a boost, and at most 1 after any steps.
    rest: Fixed

    @staticmethod
    def by_table(shifts: np.ndarray, column: Fixed, lift: Fixed, row: Fixed | None = None) -> Scaling:
        """lift·2^shift, for the entry of `shifts` that the one-hots `column` and, in a matrix, `row` select."""
        steps = np.maximum((-shifts - 1) // STEP, 0)
        left_over = shifts + STEP * steps

        def look_up(table: np.ndarray) -> Fixed:
            if row is None:
                return column.pick(_public(column, table))
            return select(row, [column.pick(_public(column, line)) for line in table])

        boost = 2.0 ** np.maximum(left_over, 0) * (steps == 0)
        selectors = [look_up(table) for table in (boost, *(steps == i for i in range(1, steps.max() + 1)))]
        fraction = look_up(2.0 ** np.minimum(left_over, 0))
        return Scaling(selectors, lift * fraction)

    def nearly(self, x: Fixed, precise: bool = True) -> Fixed:
        """x times all but `rest`. Unless `precise`, a result that took steps is right only to 2^-STEP."""
        stepped, dropped = [x], []
        for _ in self.selectors[1:]:
            whole = stepped[-1].rounded
            dropped.append((stepped[-1] - whole) * 2.0**-STEP)
            stepped.append(whole * 2.0**-STEP)
        if precise and dropped:
            stepped[1:] = [a + b for a, b in zip(stepped[1:], truncate_together(dropped), strict=True)]
        if not x.secret:  # Joined with secrets, a public x would become one.
            return _total([selector * each for selector, each in zip(self.selectors, stepped, strict=True)])
        return _total(together(Fixed.gate, self.selectors, stepped))

    def times(self, x: Fixed, factor: Fixed) -> Fixed:
        """x·factor, scaled, for a factor from 1 to 2. Only the result has to fit the ring."""
        return wide_product(self.nearly(x), factor * self.rest)


def select(one_hot: Fixed, options: Sequence[Fixed]) -> Fixed:
    """The option that the last axis of `one_hot` names. The others may be garbage that overflowed."""
    first, *others = options
    if not others:
        return first
    chosen = [one_hot.slice(i, i + 1).sum() for i in range(1, len(options))]
    if not first.arithmetic.oblivious:  # In doubles, the difference from garbage would lose digits.
        return _total([one_hot.slice(0, 1).sum().gate(first), *map(Fixed.gate, chosen, others)])
    return first + _total(together(Fixed.gate, chosen, [other - first for other in others]))


def product(factors: Sequence[Fixed]) -> Fixed:
    """The product of integers, in as few messages as can be."""
    while len(factors) > 1:
        half = len(factors) // 2
        factors = [*together(lambda a, b: a * b, factors[:half], factors[half : 2 * half]), *factors[2 * half :]]
    return factors[0]


def _powers_of_two(bits: Sequence[Fixed]) -> list[Fixed]:
    """Factors whose product is 2^n, for the n that the bits spell."""
    return [1 + bit * (2 ** (2**i) - 1) for i, bit in enumerate(bits)]


def _public(like: Fixed, values: np.ndarray) -> Fixed:
    """Constants that are not negative. Whole ones stay integers even if they have more than 31 bits."""
    high, low = np.divmod(values, 2.0**_CONSTANT_BITS)
    return like.constant(low) + like.constant(high) * 2**_CONSTANT_BITS if high.any() else like.constant(low)


def _total(terms: Sequence[Fixed]) -> Fixed:
    return sum(terms[1:], terms[0])


def _column(word: Word) -> Word:
    return word.map(lambda words: words[..., None])


def _masks(like: Fixed, tests: np.ndarray) -> Word:
    """For each row of `tests`, a word with the bits of the powers 2^exponent that pass.

    The place of those bits depends on the format, which SPU's program does not know. So it encodes them as numbers.
    """
    terms = tests * 2.0**_EXPONENTS
    fraction = like.constant(terms[:, _EXPONENTS < 0]).sum()
    whole = _public(like, terms[:, _EXPONENTS >= 0].sum(-1))
    return Word.of(fraction) ^ Word.of(whole.at_degree(1))
