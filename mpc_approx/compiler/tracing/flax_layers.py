"""Redirects Flax's normalisation layers to our kernel, and makes its modules name their scopes by their whole path."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from mpc_approx import _compat
from mpc_approx.compiler.tracing import handlers
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.kernels.rows import along_rows
from mpc_approx.support import scopes
from mpc_approx.support.interception import swapped_attribute

_thread = threading.local()


class _Statistics(NamedTuple):
    """The latest variance that Flax computed, and the arguments that it computed it from."""

    variance: Array
    arguments: dict[str, Any]


def patches() -> Iterator[contextlib.AbstractContextManager[None]]:
    yield swapped_attribute(*_compat.flax_scope_namer(), _scope_name)
    for steps in _compat.flax_normalization_steps():
        yield swapped_attribute(*steps.compute_stats, _compute_stats)
        yield swapped_attribute(*steps.normalize, _normalize)


def _scope_name(original: Callable[..., str], module: Any, method: Any) -> str:
    if handlers.is_redirecting() and module.scope:
        return scopes.MODULE + "/".join(module.path)
    return original(module, method)


def _compute_stats(original: Callable[..., tuple[Array, Array]], *args: Any, **kwargs: Any) -> tuple[Array, Array]:
    """Flax computes a layer's statistics and then normalises. Notes what the first step was asked."""
    mean, variance = original(*args, **kwargs)
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    _thread.statistics = _Statistics(variance, call.arguments) if handlers.is_redirecting() else None
    return mean, variance


def _normalize(original: Callable[..., Array], *args: Any, **kwargs: Any) -> Array:
    """Normalises with our kernel, and leaves only the scale and the bias to Flax."""
    call = inspect.signature(original).bind(*args, **kwargs)
    statistics, _thread.statistics = getattr(_thread, "statistics", None), None
    if statistics is not None and _suits_the_kernel(statistics, call.arguments):
        x, asked = jnp.asarray(call.arguments["x"]), statistics.arguments
        kernel = handlers.decided(Normalize(bool(asked["use_mean"]), float(call.arguments["epsilon"])))
        y = along_rows(kernel, [x.astype(jnp.promote_types(x.dtype, jnp.float32))], asked["axes"])
        ones = jnp.ones_like(statistics.variance)
        call.arguments.update(x=y.astype(x.dtype), mean=jnp.zeros_like(ones), var=ones, epsilon=0.0)
    return original(*call.args, **call.kwargs)


def _suits_the_kernel(statistics: _Statistics, given: dict[str, Any]) -> bool:
    """Whether the input is normalised by its own statistics over whole rows, with an epsilon that is a number."""
    asked = statistics.arguments
    is_own = statistics.variance is given["var"] and asked["x"] is given["x"]
    over_whole_rows = asked.get("mask") is None and asked["axis_name"] is None
    return is_own and over_whole_rows and handlers.redirects(given["x"]) and not isinstance(given["epsilon"], Array)
