"""Writes a fit as Python source that needs only JAX."""

from __future__ import annotations

import keyword

from mpc_approx.errors import UsageError
from mpc_approx.fits.piecewise import Line, Piecewise

_TEMPLATE = '''import jax.numpy as jnp


def {name}(x):
    """A piecewise polynomial from mpc-approx, within {error:.2g} of its target ({kind})."""
    x = jnp.asarray(x)
    dtype = jnp.result_type(x, float)
    x = x.astype(jnp.promote_types(dtype, jnp.float32))
    position = {position}
    y = jnp.zeros_like(x)
    for start, stop, centre, gain, coefficients in [
{pieces}
    ]:
        inside = (position >= start) & (position < stop)
        t = jnp.where(inside, position - centre, 0) * gain
        piece = jnp.zeros_like(x) + coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            piece = piece * t + coefficient
        y = jnp.where(inside, piece{power}, y)
    return ({result}).astype(dtype)
'''


def to_source(fit: Piecewise, name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name) or name == "jnp":
        raise UsageError(f"{name!r} cannot be the name of a Python function. Use letters, digits and underscores.")
    left, right = _line(fit.left), _line(fit.right)
    result = {
        "none": f"jnp.where(x < {fit.breaks[0]!r}, {left}, jnp.where(x < {fit.breaks[-1]!r}, y, {right}))",
        "even": f"y + jnp.where(x < 0, {left}, {right})",
        "odd": f"jnp.where(x < 0, {left} - y, {right} + y)",
    }[fit.symmetry]
    rows = zip(fit.breaks, fit.breaks[1:], fit.pieces, strict=False)
    return _TEMPLATE.format(
        name=name,
        error=fit.max_error,
        kind="absolute" if fit.floor is None else "relative",
        position="x" if fit.symmetry == "none" else "jnp.where(x < 0, -x, x)",
        pieces="\n".join(f"        {(a, b, piece.centre, piece.gain, piece.coefficients)!r}," for a, b, piece in rows),
        power=f" ** {2**fit.squarings}" if fit.squarings else "",
        result=result,
    )


def _line(line: Line | None) -> str:
    line = line or Line(0.0)
    # SPU would truncate even a product with 1.0, and so limit x to 2^26.
    term = {0: "", 1: " + x", -1: " - x"}.get(line.slope, f" + {line.slope!r} * x")  # type: ignore[call-overload]
    return f"{line.intercept!r}{term}"
