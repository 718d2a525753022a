"""Redirects the functions of `jax.nn` and Flax's normalisation layers to our kernels, and undoes that.

A redirected call becomes a *pending* kernel. Under `replacing`, a ledger decides it at once. Under `marking` it stays
pending, for the compiler to decide when it sees the whole program.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mpc_approx import _compat
from mpc_approx.circuit.primitive import Kernel, kernel_p
from mpc_approx.compiler.tracing import flax_layers, handlers
from mpc_approx.compiler.tracing.handlers import Mode
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.elementwise import Cast
from mpc_approx.kernels.log_softmax import LogSoftmax
from mpc_approx.kernels.rows import Axes
from mpc_approx.kernels.softmax import Softmax
from mpc_approx.kernels.softmax_axes import apply_softmax
from mpc_approx.policy.ledger import Ledger
from mpc_approx.support.interception import Around, SharedPatches, swapped_attribute, swapped_code

Stock = Callable[..., Array]


@contextlib.contextmanager
def replacing(ledger: Ledger) -> Iterator[None]:
    """Replaces functions on every thread, because SecretFlow traces on a thread of its own."""
    with _patches, handlers.everywhere(ledger):
        yield


@contextlib.contextmanager
def replacing_here(ledger: Ledger) -> Iterator[None]:
    with _patches, handlers.on_this_thread(ledger, reuse_traces=False):
        yield


@contextlib.contextmanager
def marking(*, reuse_traces: bool = True) -> Iterator[None]:
    """Leaves redirected calls pending on this thread. Without `reuse_traces`, JAX's caches start empty."""
    with _patches, handlers.on_this_thread(Mode.MARKING, reuse_traces=reuse_traces):
        yield


def inert() -> contextlib.AbstractContextManager[None]:
    """Leaves all functions stock on this thread, inside blocks and wrappers of `approximate()` too."""
    return handlers.on_this_thread(Mode.INERT, reuse_traces=True)


def is_decided(kernel: Kernel) -> bool:
    """Whether this is a fit or a kernel that does its own work, and does not wait for a policy."""
    return not getattr(kernel, "pending", False) and not isinstance(kernel, Cast)


def _gelu(original: Stock, x: Array, approximate: bool = True) -> Array:
    if not handlers.redirects(x):
        return original(x, approximate)
    return handlers.decided(Activation("gelu" if approximate else "gelu_erf"))(jnp.asarray(x))


def _softmax(original: Stock, x: Array, axis: Axes = -1, where: Array | None = None, *rest: Any, **named: Any) -> Array:
    if not handlers.redirects(x):
        return original(x, axis, where, *rest, **named)
    return apply_softmax(lambda spans: handlers.decided(Softmax(spans=spans)), x, axis, where)


# The next two run inside a `jit`, whose trace is reused. They stay pending until `_call_jitted` sees each call.
def _jitted_activation(name: str, original: Stock, x: Array) -> Array:
    return Activation(name)(x) if handlers.redirects(x) else original(x)


def _log_softmax(
    original: Stock, x: Array, axis: Axes = -1, where: Array | None = None, *rest: Any, **named: Any
) -> Array:
    if not handlers.redirects(x):
        return original(x, axis, where, *rest, **named)
    return apply_softmax(lambda _: LogSoftmax(), x, axis, where)


def _call_jitted(original: Callable[..., list[Array]], *operands: Array, **params: Any) -> list[Array]:
    """Runs the trace of a jitted stock function step by step, so that each call is counted and meets its own rule."""
    closed = params["jaxpr"]
    if not isinstance(handlers.current(), Ledger) or not any(map(_is_pending, closed.eqns)):
        return original(*operands, **params)
    values = dict(zip((*closed.jaxpr.constvars, *closed.jaxpr.invars), (*closed.consts, *operands), strict=True))

    def read(var: Any) -> Array:
        return var.val if isinstance(var, jax.core.Literal) else values[var]

    for equation in closed.eqns:
        arguments = [jnp.asarray(read(var)) for var in equation.invars]
        if _is_pending(equation):
            results = jax.tree.leaves(handlers.decided(equation.params["kernel"])(*arguments))
        else:
            results = _compat.bind_equation(equation, arguments)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in closed.jaxpr.outvars]


def _is_pending(equation: jax.core.JaxprEqn) -> bool:
    return equation.primitive is kernel_p and getattr(equation.params["kernel"], "pending", False)


def _call_kernel(original: Callable[..., list[Array]], *operands: Array, kernel: Kernel) -> list[Array]:
    """Tells a block's ledger that the block was not idle."""
    if isinstance(handler := handlers.current(), Ledger) and is_decided(kernel):
        handler.saw_kernels = True
    return original(*operands, kernel=kernel)


def _all_patches() -> Iterator[contextlib.AbstractContextManager[None]]:
    special: dict[str, Around] = {"gelu": _gelu, "softmax": _softmax, "log_softmax": _log_softmax}
    for name, function in _compat.STOCK_FUNCTIONS.items():
        yield swapped_code(inspect.unwrap(function), special.get(name) or functools.partial(_jitted_activation, name))
    yield swapped_attribute(*_compat.JIT_CALL, _call_jitted)
    yield swapped_attribute(kernel_p, "bind", _call_kernel)
    yield from flax_layers.patches()


_patches = SharedPatches(_all_patches)
