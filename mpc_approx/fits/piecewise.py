"""A fit: a curve with its stated error, as a JAX function that can be saved and exported."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mpc_approx.circuit.cost import Cost
from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import Format
from mpc_approx.circuit.meter import Meter
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.circuit.reals import Reals
from mpc_approx.errors import ApproximationWarning, UsageError
from mpc_approx.fits import circuits, curve, derivative, export, saving
from mpc_approx.fits.curve import Curve, Line, Piece
from mpc_approx.support import files

__all__ = ["Line", "Piece", "Piecewise", "as_floating"]


@dataclass(frozen=True)
class Piecewise(Curve, Kernel):
    """A differentiable JAX function that runs cheaply on SPU. `mpc_approx.fit` makes one.

    Piece i holds from `breaks[i]` up to `breaks[i + 1]`, and is squared `squarings` times. The lines `left` and
    `right` hold outside; None means that no input falls there. With a symmetry, the breaks apply to |x|, and the
    pieces give what is added to the line on x's side of 0 (even), or added on the right and taken on the left (odd).
    The `scheme` says how a piece is evaluated, and does not change its value.

    `max_error` holds on SPU in `format`. It is relative to max(|f(x)|, `floor`) if there is a floor, else absolute.
    It holds only within `domain`, if there is one.
    `gradient` approximates the true derivative; without one, the pieces are differentiated.
    """

    max_error: float = 0.0
    floor: float | None = None
    format: Format = dataclasses.field(default_factory=Format)
    gradient: Piecewise | None = None
    domain: tuple[float, float] | None = None

    mixed_axes = 0
    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012

    @property
    def name(self) -> str:
        return "fit"

    @functools.cached_property
    def cost(self) -> Cost:
        """Bytes per secret element and messages per call, under ABY3."""
        meter = Meter(self.format.ring_bits, np)
        with np.errstate(all="ignore"):
            meter.store(self.circuit(meter.load(np.zeros(1))), np.float32)
        return meter.cost

    def __call__(self, x: ArrayLike) -> Array:  # type: ignore[override]
        x = as_floating(x)
        if not isinstance(x, jax.core.Tracer):
            self._warn_outside_domain(np.asarray(x))
        return super().__call__(x)

    def _warn_outside_domain(self, x: np.ndarray) -> None:
        if self.domain is None:
            return
        low, high = np.asarray(self.domain).astype(x.dtype)
        outside = x[(x < low) | (x > high)]
        if outside.size:
            message = (
                f"This fit holds from {self.domain[0]:g} to {self.domain[1]:g}, but got {float(outside[0]):g}. "
                "Fit the function again on a wider domain."
            )
            warnings.warn(message, ApproximationWarning, stacklevel=3)

    def exact(self, x: Array) -> Array:  # type: ignore[override]
        reals = Reals(jnp.promote_types(x.dtype, np.float32))
        return reals.store(self.circuit(reals.load(x)), x.dtype)

    def in_doubles(self, x: np.ndarray) -> np.ndarray:
        """The fit's values in NumPy, without SPU's rounding."""
        reals = Reals(np.float64, np)
        with np.errstate(all="ignore"):
            return np.asarray(reals.store(self.circuit(reals.load(x)), np.float64))

    def circuit(self, x: Fixed) -> Fixed:  # type: ignore[override]
        return circuits.evaluate(self, circuits.Comparisons(x))

    def large_circuit(self, x: Fixed) -> Fixed:
        """The same, but if the fit is shaped like ReLU, its messages do not grow with the size of x."""
        return circuits.evaluate_large(self, x)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        (x,), (change,) = operands, tangents
        if self.gradient is not None:
            return self.gradient(x) * change
        return derivative.slope(dataclasses.replace(self, domain=None), lambda fit: fit(x)) * change

    def stretched(self, factor: float) -> Piecewise:
        """The approximation of x ↦ f(factor·x), for a positive factor."""
        domain = self.domain and (self.domain[0] / factor, self.domain[1] / factor)
        return dataclasses.replace(curve.stretched(self, factor), gradient=None, domain=domain)

    def with_unit_lead(self) -> Piecewise:
        """The same fit with its whole lead moved into its gain, so that the lead does not magnify SPU's rounding."""
        return curve.with_unit_lead(self)

    def to_json(self) -> str:
        return saving.to_json("mpc-approx fit", {"fit": self})

    def save(self, path: files.PathLike) -> None:
        """Writes the fit as versioned JSON."""
        files.write_text(path, self.to_json())

    @staticmethod
    def load(path: files.PathLike) -> Piecewise:
        """Reads a file that `save` wrote."""
        return saving.load_fit(Piecewise, path)

    def export(self, name: str = "approximation") -> str:
        """Python source for the same function that needs only JAX. On SPU it truncates more often, so costs more."""
        kind = "absolute" if self.floor is None else "relative"
        where = f", from {self.domain[0]:g} to {self.domain[1]:g}" if self.domain else ""
        return export.to_source(self, name, f"within {self.max_error:.2g} of its target ({kind}){where}")


def as_floating(x: ArrayLike) -> Array:
    """`x` as a JAX array of floats, as `jax.nn` would read it."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise UsageError(f"Kernels take real numbers, not {x.dtype}. Pass the real and imaginary parts separately.")
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(np.float32)
