"""Redirects the functions of `jax.nn` and Flax's normalisation layers to our kernels, and undoes that.

A redirected call becomes a *pending* kernel. Under `replacing`, a ledger decides it at once. Under `marking` it stays
pending, for the compiler to decide when it sees the whole program.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mpc_approx import _compat
from mpc_approx.circuit.primitive import Kernel, Replacement, kernel_p
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.elementwise import Cast
from mpc_approx.kernels.log_softmax import LogSoftmax
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.kernels.rows import along_rows
from mpc_approx.kernels.softmax import Softmax
from mpc_approx.kernels.softmax_axes import apply_softmax
from mpc_approx.policy.ledger import Ledger
from mpc_approx.support import scopes
from mpc_approx.support.interception import Around, SharedPatches, swapped_attribute, swapped_code

STOCK = _compat.STOCK_FUNCTIONS
_MARKING, _INERT = object(), object()

_everywhere: list[tuple[Ledger, int]] = []
_lock = threading.RLock()
_thread = threading.local()

# JAX's caches ignore patches, so a trace from outside would be reused inside, and the reverse. Each handler therefore
# has a cache key of its own.
_cache_keys = itertools.count(1 << 20)
_MARKING_KEY, _INERT_KEY = next(_cache_keys), next(_cache_keys)
_key_outside = 0


def active_everywhere() -> Ledger | None:
    return next((ledger for ledger, _ in _everywhere[::-1]), None)


def is_marking() -> bool:
    return _handler() is _MARKING


def is_inert() -> bool:
    return getattr(_thread, "handler", None) is _INERT


def _handler() -> Any:
    return None if is_inert() else getattr(_thread, "handler", None) or active_everywhere()


@contextlib.contextmanager
def replacing(ledger: Ledger) -> Iterator[None]:
    """Replaces functions on every thread, because SecretFlow traces on a thread of its own."""
    global _key_outside
    entry = ledger, next(_cache_keys)
    with _patches:
        with _lock:
            _key_outside = _key_outside if _everywhere else _compat.cache_key()
            _everywhere.append(entry)
            _compat.set_cache_key(entry[1])
        try:
            yield
        finally:
            with _lock:
                _everywhere.remove(entry)
                _compat.set_cache_key(_everywhere[-1][1] if _everywhere else _key_outside)


@contextlib.contextmanager
def _on_this_thread(handler: Any, cache_key: int) -> Iterator[None]:
    outer = getattr(_thread, "handler", None)
    with _patches, _compat.cache_key_on_this_thread(cache_key):
        _thread.handler = handler
        try:
            yield
        finally:
            _thread.handler = outer


def replacing_here(ledger: Ledger) -> contextlib.AbstractContextManager[None]:
    return _on_this_thread(ledger, next(_cache_keys))


def marking(*, reuse_traces: bool = True) -> contextlib.AbstractContextManager[None]:
    """Leaves redirected calls pending on this thread. Without `reuse_traces`, JAX's caches start empty."""
    return _on_this_thread(_MARKING, _MARKING_KEY if reuse_traces else next(_cache_keys))


def inert() -> contextlib.AbstractContextManager[None]:
    """Leaves all functions stock on this thread, inside blocks and wrappers of `approximate()` too."""
    return _on_this_thread(_INERT, _INERT_KEY)


def _decided(kernel: Replacement) -> Callable[..., Any]:
    handler = _handler()
    return handler.choose(kernel, scopes.module_path(_compat.scope_names())) if isinstance(handler, Ledger) else kernel


def _applies(x: Any) -> bool:
    is_real = isinstance(x, float) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating))
    return is_real and _handler() is not None


def _gelu(original: Any, x: Array, approximate: bool = True) -> Array:
    if not _applies(x):
        return original(x, approximate)
    return _decided(Activation("gelu" if approximate else "gelu_erf"))(jnp.asarray(x))


def _softmax(original: Any, x: Array, axis: Any = -1, where: Array | None = None, *initial: Any, **named: Any) -> Array:
    if not _applies(x):
        return original(x, axis, where, *initial, **named)
    return apply_softmax(lambda spans: _decided(Softmax(spans=spans)), x, axis, where)


# The next three run inside a `jit`, whose trace is reused. They stay pending until `_call_jitted` sees each call.
def _jitted_activation(name: str, original: Any, x: Array) -> Array:
    return Activation(name)(x) if _applies(x) else original(x)


def _log_softmax(
    original: Any, x: Array, axis: Any = -1, where: Array | None = None, *initial: Any, **named: Any
) -> Array:
    if not _applies(x):
        return original(x, axis, where, *initial, **named)
    return apply_softmax(lambda _: LogSoftmax(), x, axis, where)


def _call_jitted(original: Any, *operands: Array, **params: Any) -> Any:
    """Runs the trace of a jitted stock function step by step, so that each call is counted and meets its own rule."""
    closed = params["jaxpr"]
    if not isinstance(_handler(), Ledger) or not any(_is_pending(eqn) for eqn in closed.eqns):
        return original(*operands, **params)
    values = dict(zip((*closed.jaxpr.constvars, *closed.jaxpr.invars), (*closed.consts, *operands), strict=True))

    def read(var: Any) -> Array:
        return var.val if isinstance(var, jax.core.Literal) else values[var]

    for eqn in closed.eqns:
        arguments = [jnp.asarray(read(var)) for var in eqn.invars]
        if _is_pending(eqn):
            results = _decided(eqn.params["kernel"])(*arguments)
        else:
            results = _compat.bind_equation(eqn, arguments)
        values.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))
    return [read(var) for var in closed.jaxpr.outvars]


def _call_kernel(original: Any, *operands: Array, kernel: Kernel) -> Any:
    if isinstance(handler := _handler(), Ledger) and is_decided(kernel):
        handler.saw_kernels = True
    return original(*operands, kernel=kernel)


def is_decided(kernel: Kernel) -> bool:
    """Whether this is a fit or a kernel that does its own work, and does not wait for a policy."""
    return not getattr(kernel, "pending", False) and not isinstance(kernel, Cast)


def _is_pending(eqn: Any) -> bool:
    return eqn.primitive is kernel_p and getattr(eqn.params["kernel"], "pending", False)


def _compute_stats(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Flax computes a layer's statistics and then normalises. Notes what the first step was asked."""
    mean, variance = original(*args, **kwargs)
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    _thread.statistics = (variance, call.arguments) if _handler() else None
    return mean, variance


def _normalize(original: Any, *args: Any, **kwargs: Any) -> Array:
    """Normalises with our kernel, and leaves only the scale and the bias to Flax."""
    call = inspect.signature(original).bind(*args, **kwargs)
    variance, asked = getattr(_thread, "statistics", None) or (None, dict[str, Any]())
    _thread.statistics = None
    given = call.arguments
    ordinary = variance is given["var"] and asked["x"] is given["x"] and _applies(given["x"])
    if (
        ordinary
        and asked.get("mask") is None
        and asked["axis_name"] is None
        and not isinstance(given["epsilon"], jax.Array)
    ):
        x = jnp.asarray(given["x"])
        kernel = _decided(Normalize(bool(asked["use_mean"]), float(given["epsilon"])))
        y = along_rows(kernel, [x.astype(jnp.promote_types(x.dtype, jnp.float32))], asked["axes"])
        ones = jnp.ones_like(variance)
        given.update(x=y.astype(x.dtype), mean=jnp.zeros_like(ones), var=ones, epsilon=0.0)
    return original(*call.args, **call.kwargs)


def _scope_name(original: Any, module: Any, method: Any) -> str:
    return scopes.MODULE + "/".join(module.path) if _handler() and module.scope else original(module, method)


def _all_patches() -> Iterator[contextlib.AbstractContextManager[None]]:
    special: dict[str, Around] = {"gelu": _gelu, "softmax": _softmax, "log_softmax": _log_softmax}
    for name, function in STOCK.items():
        yield swapped_code(inspect.unwrap(function), special.get(name) or functools.partial(_jitted_activation, name))
    yield swapped_attribute(*_compat.JIT_CALL, _call_jitted)
    yield swapped_attribute(kernel_p, "bind", _call_kernel)
    yield swapped_attribute(*_compat.flax_scope_namer(), _scope_name)
    for steps in _compat.flax_normalization_steps():
        yield swapped_attribute(*steps.compute_stats, _compute_stats)
        yield swapped_attribute(*steps.normalize, _normalize)


_patches = SharedPatches(_all_patches)
