"""Writes a fit as Python source that needs only JAX."""

from __future__ import annotations

import keyword

from mpc_approx.errors import UsageError
from mpc_approx.fits.curve import Curve, Line

_TEMPLATE = '''import jax.numpy as jnp


def {name}(x):
    """A piecewise polynomial from mpc-approx, {promise}."""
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
        y = jnp.where(inside, {piece}, y)
    return ({result}).astype(dtype)
'''


def to_source(fit: Curve, name: str, promise: str) -> str:
    """The function `name`, whose docstring ends with the `promise` about its error."""
    if not name.isidentifier() or keyword.iskeyword(name) or name == "jnp":
        raise UsageError(f"{name!r} cannot be the name of a Python function. Use letters, digits and underscores.")
    left, right = _line(fit.left), _line(fit.right)
    result = {
        "none": f"jnp.where(x < {fit.breaks[0]!r}, {left}, jnp.where(x < {fit.breaks[-1]!r}, y, {right}))",
        "even": f"y + jnp.where(x < 0, {left}, {right})",
        "odd": f"jnp.where(x < 0, {left} - y, {right} + y)",
    }[fit.symmetry]
    pieces, piece = fit.pieces, f"piece ** {2**fit.squarings}" if fit.squarings else "piece"
    if fit.scheme == "factored":
        at_zero, quotient = pieces[0].factored()
        pieces, piece = (quotient,), f"({at_zero!r} + position * piece) ** {2**fit.squarings}".removesuffix(" ** 1")
    rows = zip(fit.breaks, fit.breaks[1:], pieces, strict=False)
    return _TEMPLATE.format(
        name=name,
        promise=promise,
        position="x" if fit.symmetry == "none" else "jnp.where(x < 0, -x, x)",
        pieces="\n".join(f"        {(a, b, each.centre, each.gain, each.coefficients)!r}," for a, b, each in rows),
        piece=piece,
        result=result,
    )


def _line(line: Line | None) -> str:
    line = line or Line(0.0)
    # SPU would truncate even a product with 1.0, and so limit x to 2^26.
    term = {0.0: "", 1.0: " + x", -1.0: " - x"}.get(line.slope, f" + {line.slope!r} * x")
    return f"{line.intercept!r}{term}"
