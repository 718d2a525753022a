"""Where SPU's and SecretFlow's own entry points meet `approximate()`."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from mpc_approx import _compat
from mpc_approx.circuit.format import Format
from mpc_approx.runtime.encoding import require_encodable
from mpc_approx.support.arrays import widened
from mpc_approx.support.interception import SharedPatches, swapped_attribute

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_BFLOAT16 = np.dtype(jax.numpy.bfloat16)  # SPU can encode float16, but not this.


def entry_points(wrap: Wrap, wrap_for_later: Wrap) -> SharedPatches:
    """Patches that check each array on its way to be shared, and pass each function through `wrap` on its way to SPU.

    SecretFlow compiles later, on another thread or in a Ray worker, so there `wrap_for_later` is applied at the call.
    """

    def trace(original: Any, function: Any, static_argnums: Any, static_argnames: Any, args: Any, kwargs: Any) -> Any:
        return original(wrap(function), static_argnums, static_argnames, *jax.tree.map(_shape_on_spu, (args, kwargs)))

    def call_secretflow(original: Any, device: Any, func: Any, **options: Any) -> Any:
        return original(device, wrap_for_later(func), **options)

    def patches() -> Iterator[contextlib.AbstractContextManager[None]]:
        import spu

        yield swapped_attribute(*_compat.spu_tracer(), trace)
        yield swapped_attribute(spu.Io, "make_shares", _make_shares)
        if "secretflow" in sys.modules:
            yield swapped_attribute(sys.modules["secretflow"].SPU, "__call__", call_secretflow)

    return SharedPatches(patches)


def _shape_on_spu(x: Any) -> Any:
    return jax.ShapeDtypeStruct(x.shape, widened(x.dtype)) if getattr(x, "dtype", None) == _BFLOAT16 else x


def _make_shares(original: Callable[..., Any], io: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    require_encodable(x, _format_of(io, original))
    return original(io, x.astype(np.float32) if getattr(x, "dtype", None) == _BFLOAT16 else x, *args, **kwargs)


def _format_of(io: Any, make_shares: Callable[..., Any]) -> Format:
    """An `Io` does not tell its configuration. It shows in what becomes of tiny and huge public numbers."""
    from spu import libspu

    fractions, huge = 2.0 ** -np.arange(1, 64), 2.0**127
    probe = np.array([*fractions, huge], np.float32)
    *decoded_fractions, saturated = io.reconstruct(make_shares(io, probe, libspu.Visibility.VIS_PUBLIC))
    fraction_bits = int(np.count_nonzero(decoded_fractions))
    whole_bits = round(math.log2(saturated))
    return Format(whole_bits + fraction_bits + 2, fraction_bits)  # SPU keeps two bits free, for sign and truncation.
