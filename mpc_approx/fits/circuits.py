"""The circuit of a fit: compare to find where x lies, evaluate that piece, and add the tails."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.fits import schemes
from mpc_approx.fits.curve import Curve, Line

# Packed comparisons round x at random to steps of this many in a unit, and each edge to a whole step. So a decision
# may fall anywhere within half a step of its edge.
STEPS_PER_UNIT = 64
BLUR = 0.5 / STEPS_PER_UNIT


class Comparisons:
    """The sign and the range of x, as integers. A fit's circuit compares nowhere else.

    Comparisons are most of a fit's cost. A subclass that knows more about x can answer the same questions more cheaply.
    """

    def __init__(self, x: Fixed) -> None:
        self.x = x

    @functools.cached_property
    def positive(self) -> Fixed:
        """1 where x ≥ 0, else 0."""
        return self.x >= 0

    def signed_inside(self, end: float) -> Fixed:
        """The sign of x where −end ≤ x < end, else 0. Comparing x with sign·end spares the product that |x| takes."""
        return self.positive - (self.x >= self.sign * end)

    def magnitude_below(self, edges: Sequence[float]) -> Fixed:
        """Whether |x| < edge, on a new last axis."""
        return self.magnitude.column < np.array(edges)

    def below(self, edges: Sequence[float]) -> Fixed:
        """Whether x < edge, on a new last axis."""
        return self.x.column < np.array(edges)

    # The rest follows from `positive`, with one product for all of it.

    @functools.cached_property
    def sign(self) -> Fixed:
        """1 where x ≥ 0, else −1."""
        return 2 * self.positive - 1

    @functools.cached_property
    def positive_part(self) -> Fixed:
        return self.positive.gate(self.x)

    @functools.cached_property
    def negative_part(self) -> Fixed:
        if self.x.arithmetic.oblivious:
            return self.x - self.positive_part
        return (1 - self.positive).gate(self.x)  # In floats, inf − inf would be NaN.

    @functools.cached_property
    def magnitude(self) -> Fixed:
        return self.positive_part - self.negative_part


class BlurredComparisons(Comparisons):
    """One extreme of what packed comparisons may answer: that for x + shift, with edges on whole steps."""

    def __init__(self, x: Fixed, shift: float) -> None:
        super().__init__(x)
        self._shifted = Comparisons(x + shift)

    @functools.cached_property
    def positive(self) -> Fixed:
        return self._shifted.positive

    def signed_inside(self, end: float) -> Fixed:
        return self._shifted.signed_inside(on_step(end))

    def magnitude_below(self, edges: Sequence[float]) -> Fixed:
        return self._shifted.magnitude_below([on_step(edge) for edge in edges])

    def below(self, edges: Sequence[float]) -> Fixed:
        return self._shifted.below([on_step(edge) for edge in edges])


def on_step(edge: float) -> float:
    return round(edge * STEPS_PER_UNIT) / STEPS_PER_UNIT


def evaluate(curve: Curve, compared: Comparisons) -> Fixed:
    """The curve at `compared.x`."""
    return _between_tails(curve, compared) if curve.symmetry == "none" else _symmetric(curve, compared)


def evaluate_large(curve: Curve, x: Fixed) -> Fixed:
    """The same, but for a curve shaped like ReLU, the messages do not grow with the size of x.

    SPU can turn only so many bits into integers at once. This circuit multiplies by the bits instead, for more bytes.
    """
    left, right = curve.left, curve.right
    is_like_relu = curve.symmetry == "even" and len(curve.pieces) == 1
    if not is_like_relu or left is None or right is None or left.intercept or right.intercept:
        return evaluate(curve, Comparisons(x))
    negative_part = x.if_negative(x)
    magnitude = x - 2 * negative_part
    inner = (magnitude - curve.breaks[-1]).if_negative(_polynomial(curve, magnitude, x.constant([1])))
    return inner + left.slope * negative_part + right.slope * (x - negative_part)


def _symmetric(curve: Curve, compared: Comparisons) -> Fixed:
    """The tail on x's side of 0, and a correction that depends on |x|."""
    assert curve.left is not None and curve.right is not None
    if curve.symmetry == "odd" and len(curve.pieces) == 1:
        weight, chosen = compared.signed_inside(curve.breaks[-1]), compared.x.constant([1])
    else:
        below = compared.magnitude_below(curve.breaks[1:])
        inside = below.slice(-1).sum()
        weight = compared.sign * inside if curve.symmetry == "odd" else inside
        chosen = concatenate([below.slice(0, 1), below.slice(1) - below.slice(0, -1)])
    correction = weight.gate(_polynomial(curve, compared.magnitude, chosen))
    left = _tail(curve.left, 1 - compared.positive, compared.negative_part)
    right = _tail(curve.right, compared.positive, compared.positive_part)
    return correction + (left + right)


def _between_tails(curve: Curve, compared: Comparisons) -> Fixed:
    x, edges = compared.x, list(curve.breaks)
    # No input falls beyond a side that has no tail, so the answers for its break are known.
    never, always = [], []
    if curve.left is None:
        del edges[0]
        never.append(x.constant(0).broadcast_to((*x.shape, 1)))
    if curve.right is None:
        del edges[-1]
        always.append(x.constant(1).broadcast_to((*x.shape, 1)))
    if not edges:
        return _polynomial(curve, x, x.constant([1]))

    below = concatenate([*never, compared.below(edges), *always])
    chosen = below.slice(1) - below.slice(0, -1)
    result = chosen.sum().gate(_polynomial(curve, x, chosen))
    for line, beyond in (curve.left, below.slice(0, 1).sum()), (curve.right, 1 - below.slice(-1).sum()):
        if line is not None:
            result = result + _tail(line, beyond, beyond.gate(x) if line.slope else x)
    return result


def _polynomial(curve: Curve, x: Fixed, chosen: Fixed) -> Fixed:
    """The piece that the one-hot `chosen` selects. Picking coefficients is free, so all pieces share one evaluation."""

    def choose(values: Sequence[float]) -> Fixed | float:
        return values[0] if len(set(values)) == 1 else chosen.pick(np.array(values))

    pieces = curve.pieces
    t = (x - choose([piece.centre for piece in pieces])) * choose([piece.gain for piece in pieces])
    if curve.scheme == "square":
        y = schemes.by_square(t, pieces[0].coefficients)
    elif curve.scheme == "factored":
        y = schemes.by_factor(x, t, pieces[0])
    else:
        columns = zip(*(piece.coefficients for piece in pieces), strict=True)
        y = schemes.by_horner(t, [choose(column) for column in columns])
    for _ in range(curve.squarings):
        y = y * y
    return y.truncated


def _tail(line: Line, active: Fixed, gated_x: Fixed) -> Fixed | int:
    """The line where `active` is 1, and 0 elsewhere. `gated_x` is x·active."""
    return sum(factor * value for factor, value in ((line.intercept, active), (line.slope, gated_x)) if factor)
