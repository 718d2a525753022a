"""What may be shared. SPU would silently turn NaN into 0, and saturate or wrap what is too large."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mpc_approx.circuit.format import Format
from mpc_approx.errors import UsageError
from mpc_approx.support.arrays import dtype_on_spu

# Values from here down, such as −1e30, `finfo.min` and −inf, can only be masks. They may saturate.
_MILDEST_MASK = -1e18


def require_encodable(values: ArrayLike, format: Format) -> None:
    """Refuses an array that would change if it were shared. The message holds none of its values."""
    array = np.asarray(values)
    if problem := _problem(array, format):
        raise UsageError(f"Cannot share an array of shape {array.shape} and dtype {array.dtype}: it holds {problem}.")


def _problem(array: np.ndarray, format: Format) -> str | None:
    if array.size == 0 or array.dtype == bool:
        return None
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return _float_problem(array.real, format) or _float_problem(array.imag, format)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return _float_problem(array if array.itemsize >= 4 else array.astype(np.float32), format)
    if np.issubdtype(array.dtype, np.integer):
        return _integer_problem(array, format)
    return "something other than numbers of at most 64 bits. Pass arrays of floats, integers or Booleans"


def _float_problem(array: np.ndarray, format: Format) -> str | None:
    lowest, highest, limit = float(array.min()), float(array.max()), format.limit(1)
    if np.isnan(lowest):
        return "NaN, which fixed point cannot represent. Replace it first, as with `np.nan_to_num`"
    mildest_mask = array.dtype.type(_MILDEST_MASK)
    if highest >= limit or (lowest < -limit and np.any((array < -limit) & (array > mildest_mask))):
        return (
            f"a value beyond ±{limit:.3g}, the most that a {format.ring_bits}-bit ring holds with "
            f"{format.fraction_bits} fraction bits. Scale the values down, or write a mask as -inf"
        )
    return None


def _integer_problem(array: np.ndarray, format: Format) -> str | None:
    lowest, highest, limit = int(array.min()), int(array.max()), int(format.limit(0))
    narrowed = np.iinfo(dtype_on_spu(array.dtype))
    if lowest < narrowed.min or highest > narrowed.max:
        return (
            f"a value that does not fit {narrowed.dtype}, in which JAX would compute. "
            "Use smaller values, or turn on JAX's 64-bit mode (`jax_enable_x64`)"
        )
    if lowest < -limit or highest >= limit:
        return f"a value beyond ±{limit:.3g}, the most that a {format.ring_bits}-bit ring holds. Use smaller values"
    return None
