"""Softmax with the arguments of `jax.nn`: any axes, and `where`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mpc_approx.errors import UsageError
from mpc_approx.fits.piecewise import as_floating
from mpc_approx.kernels.rows import Axes, along_rows, compact
from mpc_approx.kernels.softmax import MAX_ROW
from mpc_approx.kernels.spans import visible_spans


def apply_softmax(
    make: Callable[[tuple], Callable[..., Array]], x: ArrayLike, axis: Axes, where: ArrayLike | None
) -> Array:
    """Runs `make(spans)` on rows along `axis`."""
    x = as_floating(x)
    operands: Sequence[Array] = [x]
    if where is not None:
        library = jnp if isinstance(where, jax.core.Tracer) else np
        shape = np.broadcast_shapes(x.shape, np.shape(where))
        operands = [jnp.broadcast_to(x, shape), library.broadcast_to(library.asarray(where, bool), shape)]

    def on_rows(scores: Array, *shown: Array) -> Array:
        if scores.shape[-1] > MAX_ROW:
            raise UsageError(f"Softmax takes up to {MAX_ROW} entries in a row, not {scores.shape[-1]}. Check the axis.")
        if not scores.size:
            return scores
        if not shown or not isinstance(shown[0], np.ndarray):
            return make(())(scores, *shown)
        spans = visible_spans(shown[0]) if scores.ndim > 1 else ()
        return make(spans)(scores, jnp.broadcast_to(compact(shown[0]), scores.shape))

    return along_rows(on_rows, operands, axis)
