"""Where SPU's and SecretFlow's own entry points meet `approximate()`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx import _compat
from mpc_approx.support.interception import SharedPatches, swapped_attribute

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def spu_is_tracing() -> bool:
    """Whether SPU's front end is up the stack. JAX learns the platform only after tracing."""
    return _compat.spu_tracing_frame() is not None


def entry_points(wrap: Wrap, wrap_for_later: Wrap) -> SharedPatches:
    """Patches that pass every function through `wrap` on its way to SPU's compiler.

    SecretFlow compiles later, on another thread or in a Ray worker, so there `wrap_for_later` is applied at the call.
    """

    def share(original: Any, io: Any, x: Any, *args: Any, **kwargs: Any) -> Any:  # SPU cannot encode bfloat16.
        return original(io, x.astype(np.float32) if getattr(x, "dtype", None) == jnp.bfloat16 else x, *args, **kwargs)

    def compile_(
        original: Any, function: Any, static_argnums: Any, static_argnames: Any, args: Any, kwargs: Any
    ) -> Any:
        def widen(x: Any) -> Any:
            return jax.ShapeDtypeStruct(x.shape, np.float32) if getattr(x, "dtype", None) == jnp.bfloat16 else x

        return original(wrap(function), static_argnums, static_argnames, *jax.tree.map(widen, (args, kwargs)))

    def call(original: Any, device: Any, func: Any, **options: Any) -> Any:
        return original(device, wrap_for_later(func), **options)

    def patches() -> Iterator[contextlib.AbstractContextManager[None]]:
        import spu

        yield swapped_attribute(*_compat.spu_tracer(), compile_)
        yield swapped_attribute(spu.Io, "make_shares", share)
        if "secretflow" in sys.modules:
            yield swapped_attribute(sys.modules["secretflow"].SPU, "__call__", call)

    return SharedPatches(patches)


def before_next_lowering(transform: Callable[[Any], Any]) -> None:
    """Passes the program that SPU is tracing now through `transform`, as a closed jaxpr, once it is complete."""
    patch = contextlib.ExitStack()

    def lower(original: Any, name: str, jaxpr: Any, **options: Any) -> Any:
        if _compat.SPU_PLATFORM in options["platforms"]:
            patch.close()
            jaxpr = transform(jaxpr)
        return original(name, jaxpr, **options)

    _pending.close()  # Left by a trace that failed.
    patch.enter_context(swapped_attribute(*_compat.LOWER_JAXPR, lower))
    _pending.enter_context(patch)


_pending = contextlib.ExitStack()
