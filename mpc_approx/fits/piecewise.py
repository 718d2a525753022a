"""An approximation as plain data: polynomial pieces between two straight tails, its circuit and its file."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import polynomial

from mpc_approx.circuit.cost import Cost
from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.format import Format
from mpc_approx.circuit.meter import Meter
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.circuit.reals import Reals
from mpc_approx.errors import UsageError

MAX_DEGREE = 16
MAX_PIECES = 64
MAX_SQUARINGS = 6
Symmetry = Literal["none", "even", "odd"]
Scheme = Literal["horner", "square"]


@dataclass(frozen=True)
class Line:
    intercept: float
    slope: float = 0.0

    def __call__(self, x: Any) -> Any:
        return self.intercept + self.slope * x


@dataclass(frozen=True)
class Piece:
    """A polynomial in t = (x − centre)·gain, lowest degree first."""

    centre: float
    gain: float
    coefficients: tuple[float, ...]


@dataclass(frozen=True)
class Piecewise(Kernel):
    """A differentiable JAX function that runs cheaply on SPU. `mpc_approx.fit` makes one.

    Piece i holds from `breaks[i]` up to `breaks[i + 1]`, and is squared `squarings` times. The lines `left` and
    `right` hold outside; None means that no input falls there. With a symmetry, the breaks apply to |x|, and the
    pieces give what is added to the line on x's side of 0 (even), or added on the right and taken on the left (odd).

    `max_error` holds on SPU in `format`. It is relative to max(|f(x)|, `floor`) if there is a floor, else absolute.
    `gradient` approximates the true derivative; without one, the pieces are differentiated.
    """

    breaks: tuple[float, ...]
    pieces: tuple[Piece, ...]
    left: Line | None = None
    right: Line | None = None
    symmetry: Symmetry = "none"
    scheme: Scheme = "horner"
    squarings: int = 0
    max_error: float = 0.0
    floor: float | None = None
    format: Format = dataclasses.field(default_factory=Format)
    gradient: Piecewise | None = None

    mixed_axes = 0
    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012

    def __post_init__(self) -> None:
        sizes = {len(piece.coefficients) for piece in self.pieces}
        rising = all(a < b for a, b in itertools.pairwise(self.breaks))
        if not (rising and 0 < len(self.pieces) == len(self.breaks) - 1 <= MAX_PIECES):
            raise UsageError(f"A fit needs 1 to {MAX_PIECES} pieces, between breaks that rise")
        if len(sizes) > 1 or not 0 <= self.degree <= MAX_DEGREE or not 0 <= self.squarings <= MAX_SQUARINGS:
            raise UsageError(f"Pieces need one degree, at most {MAX_DEGREE}, and at most {MAX_SQUARINGS} squarings")
        if self.symmetry != "none" and (self.left is None or self.right is None or self.breaks[0] != 0):
            raise UsageError("A symmetric fit needs both tails, and its first break at 0")
        lead = self.pieces[0].coefficients[-1]
        if self.scheme == "square" and (len(self.pieces) > 1 or self.degree % 2 or lead != round(lead) or not lead):
            raise UsageError("The square scheme needs one piece, of even degree, with a whole leading coefficient")

    @property
    def name(self) -> str:
        return "fit"

    @property
    def degree(self) -> int:
        return len(self.pieces[0].coefficients) - 1

    @functools.cached_property
    def cost(self) -> Cost:
        """Bytes per secret element and messages per call, under ABY3."""
        meter = Meter(self.format.ring_bits, np)
        with np.errstate(all="ignore"):
            meter.store(self.circuit(meter.load(np.zeros(1))), np.float32)
        return meter.cost

    def __call__(self, x: Array) -> Array:
        return super().__call__(as_floating(x))

    def exact(self, x: Array) -> Array:
        reals = Reals(jnp.promote_types(x.dtype, np.float32))
        return reals.store(self.circuit(reals.load(x)), x.dtype)

    def circuit(self, x: Fixed) -> Fixed:
        if self.symmetry == "none":
            return self._between_tails(x)
        assert self.left is not None and self.right is not None
        positive = x >= 0
        relu = positive.gate(x)
        negative_part = x - relu if x.arithmetic.oblivious else (1 - positive).gate(x)  # inf − inf is NaN in floats.
        magnitude = relu - negative_part
        if self.symmetry == "odd" and len(self.pieces) == 1:
            # This is sign(x)·[|x| < end] without the product.
            chosen = (positive - (x >= (2 * positive - 1) * self.breaks[-1])).column
            inner = chosen.sum().gate(self._polynomial(magnitude, chosen))
        else:
            below = magnitude.column < np.array(self.breaks[1:])
            inside = below.slice(-1).sum()
            sign = (2 * positive - 1) * inside if self.symmetry == "odd" else inside
            chosen = concatenate([below.slice(0, 1), below.slice(1) - below.slice(0, -1)])
            inner = sign.gate(self._polynomial(magnitude, chosen))
        tails = _line(self.left, 1 - positive, negative_part) + _line(self.right, positive, relu)
        return inner + tails

    def large_circuit(self, x: Fixed) -> Fixed:
        """The same, but if the fit is shaped like ReLU, its messages do not grow with the size of x."""
        left, right = self.left, self.right
        if (
            not (self.symmetry == "even" and len(self.pieces) == 1 and left and right)
            or left.intercept
            or right.intercept
        ):
            return self.circuit(x)
        negative_part = x.if_negative(x)
        magnitude = x - 2 * negative_part
        inner = (magnitude - self.breaks[-1]).if_negative(self._polynomial(magnitude, x.constant([1])))
        return inner + left.slope * negative_part + right.slope * (x - negative_part)

    def _between_tails(self, x: Fixed) -> Fixed:
        edges = self.breaks[self.left is None : len(self.breaks) - (self.right is None)]
        if not edges:
            return self._polynomial(x, x.constant([1]))
        known = [x.column < np.array(edges)]
        if self.left is None:
            known.insert(0, x.constant(0).broadcast_to((*x.shape, 1)))
        if self.right is None:
            known.append(x.constant(1).broadcast_to((*x.shape, 1)))
        below = concatenate(known)
        chosen = below.slice(1) - below.slice(0, -1)
        result = chosen.sum().gate(self._polynomial(x, chosen))
        for line, beyond in (self.left, below.slice(0, 1).sum()), (self.right, 1 - below.slice(-1).sum()):
            if line is not None:
                result = result + _line(line, beyond, beyond.gate(x) if line.slope else x)
        return result

    def _polynomial(self, x: Fixed, chosen: Fixed) -> Fixed:
        """The piece that the one-hot `chosen` selects."""

        def choose(values: Sequence[float]) -> Any:
            return values[0] if len(set(values)) == 1 else chosen.pick(np.array(values))

        t = (x - choose([piece.centre for piece in self.pieces])) * choose([piece.gain for piece in self.pieces])
        coefficients = [choose(column) for column in zip(*(piece.coefficients for piece in self.pieces), strict=True)]
        y = _by_square(t, coefficients) if self.scheme == "square" else _by_horner(t, coefficients)
        for _ in range(self.squarings):
            y = y * y
        return y.truncated

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        if self.gradient is not None:
            return self.gradient(*operands) * tangents[0]
        slope = self._derivative(*operands)
        if self.squarings:  # The derivative of p^n is n·p'·p·p²·p⁴···, up to p^(n/2).
            left, right = (line and Line(1) for line in (self.left, self.right))
            inner = dataclasses.replace(self, squarings=0, left=left, right=right)(*operands)
            for _ in range(self.squarings):
                slope, inner = slope * inner, inner * inner
        return slope * tangents[0]

    @property
    def _derivative(self) -> Piecewise:
        def differentiate(piece: Piece) -> Piece:
            coefficients = polynomial.polyder(piece.coefficients) * piece.gain * 2**self.squarings
            return dataclasses.replace(piece, coefficients=tuple(coefficients.tolist()))

        left, right = (line and Line(line.slope) for line in (self.left, self.right))
        flipped: dict[str, Symmetry] = {"none": "none", "even": "odd", "odd": "even"}
        return Piecewise(self.breaks, tuple(map(differentiate, self.pieces)), left, right, flipped[self.symmetry])

    def stretched(self, factor: float) -> Piecewise:
        """The approximation of x ↦ f(factor·x), for a positive factor."""
        left, right = (line and Line(line.intercept, line.slope * factor) for line in (self.left, self.right))
        pieces = tuple(Piece(piece.centre / factor, piece.gain * factor, piece.coefficients) for piece in self.pieces)
        breaks = tuple(edge / factor for edge in self.breaks)
        return dataclasses.replace(self, breaks=breaks, pieces=pieces, left=left, right=right, gradient=None)

    def with_unit_lead(self) -> Piecewise:
        """A square-scheme fit with its lead moved into its gain, so that the lead does not magnify SPU's rounding."""
        (piece,), ulp = self.pieces, self.format.ulp
        gain = round(piece.gain * abs(piece.coefficients[-1]) ** (1 / self.degree) / ulp) * ulp
        *lower, lead = (value * (piece.gain / gain) ** power for power, value in enumerate(piece.coefficients))
        return dataclasses.replace(self, pieces=(Piece(piece.centre, gain, (*lower, math.copysign(1, lead))),))

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(_File("mpc-approx fit", 1, self)), indent=1) + "\n"

    def save(self, path: Any) -> None:
        """Writes the fit as versioned JSON."""
        from mpc_approx.support import files

        files.write_text(path, self.to_json())

    @staticmethod
    def load(path: Any) -> Piecewise:
        """Reads a file that `save` wrote."""
        from mpc_approx.support import files

        return files.validate(_File, files.read_text(path), f"{path} is not a fit that this release reads").fit

    def export(self, name: str = "approximation") -> str:
        """Python source for the same function that needs only JAX. On SPU it truncates more often, so costs more."""
        from mpc_approx.fits.export import to_source

        return to_source(self, name)


@dataclass(frozen=True)
class _File:
    kind: Literal["mpc-approx fit"]
    version: Literal[1]
    fit: Piecewise


def as_floating(x: Array) -> Array:
    """`x` as a JAX array of floats, as `jax.nn` would read it."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise UsageError(f"Kernels take real numbers, not {x.dtype}. Pass the real and imaginary parts separately.")
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(np.float32)


def _line(line: Line, active: Fixed, gated_x: Fixed) -> Any:
    return sum(factor * value for factor, value in ((line.intercept, active), (line.slope, gated_x)) if factor)


def _by_horner(t: Fixed, coefficients: Sequence[Any]) -> Fixed:
    y = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        y = t * y + coefficient
    return t.constant(y)


def _by_square(t: Fixed, coefficients: Sequence[float]) -> Fixed:
    """Degree 2n in n products, as lead·root(t)² + rest(t) with a monic root of degree n and a rest of lower degree.

    After Paterson and Stockmeyer (1973). The lead is a whole number, so multiplying by it is free.
    """
    lead, n = coefficients[-1], len(coefficients) // 2
    root = np.zeros(n + 1)
    root[n] = 1
    for i in reversed(range(n)):
        root[i] = (coefficients[n + i] / lead - np.convolve(root, root)[n + i]) / 2
    rest = (np.array(coefficients) - lead * np.convolve(root, root))[:n]
    powers = [t.constant(1), t.truncated]
    for i in range(2, n + 1):
        powers.append(powers[i // 2].truncated * powers[math.ceil(i / 2)].truncated)

    def combine(weights: np.ndarray) -> Any:
        return sum(power.truncated * weight for power, weight in zip(powers, weights.tolist(), strict=False))

    half = powers[1] + root[0] if n == 1 else powers[n] + combine(root[:n])
    return half * half * lead + combine(rest)
