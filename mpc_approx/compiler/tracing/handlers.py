"""Who decides what becomes of a redirected call, on this thread and on all.

JAX's caches ignore patches, so a trace made under one handler would be reused under another. Each handler therefore
comes with a cache key.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from mpc_approx import _compat
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.policy.ledger import Ledger
from mpc_approx.support import scopes


class Mode(enum.Enum):
    """The handlers that are not ledgers. The value of each is its usual cache key."""

    MARKING = 1 << 20  # Calls stay pending.
    INERT = MARKING + 1  # Calls stay stock.


class _Block(NamedTuple):
    ledger: Ledger
    cache_key: int


_cache_keys = itertools.count(Mode.INERT.value + 1)
_thread = threading.local()
_lock = threading.RLock()
_blocks: list[_Block] = []  # Those that hold on all threads, innermost last.
_key_outside_blocks = 0


def current() -> Ledger | Mode | None:
    return getattr(_thread, "handler", None) or active_everywhere()


def active_everywhere() -> Ledger | None:
    with _lock:
        return _blocks[-1].ledger if _blocks else None


def is_marking() -> bool:
    return current() is Mode.MARKING


def is_inert() -> bool:
    return current() is Mode.INERT


def is_redirecting() -> bool:
    return current() not in (None, Mode.INERT)


def redirects(x: object) -> bool:
    """Whether a call on this operand goes to a kernel. Kernels take real floats alone."""
    is_real = isinstance(x, float) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating))
    return is_real and is_redirecting()


def decided(kernel: Replacement) -> Callable[..., Any]:
    """What to call for a pending kernel: a ledger's choice, or the kernel itself if the choice is made later."""
    handler = current()
    if isinstance(handler, Ledger):
        return handler.choose(kernel, scopes.module_path(_compat.scope_names()))
    return kernel


@contextlib.contextmanager
def everywhere(ledger: Ledger) -> Iterator[None]:
    """Blocks on different threads may end in any order."""
    global _key_outside_blocks
    block = _Block(ledger, next(_cache_keys))
    with _lock:
        if not _blocks:
            _key_outside_blocks = _compat.cache_key()
        _blocks.append(block)
        _compat.set_cache_key(block.cache_key)
    try:
        yield
    finally:
        with _lock:
            _blocks.remove(block)
            _compat.set_cache_key(_blocks[-1].cache_key if _blocks else _key_outside_blocks)


@contextlib.contextmanager
def on_this_thread(handler: Ledger | Mode, *, reuse_traces: bool) -> Iterator[None]:
    """Only a `Mode` can reuse traces, because a ledger must see each call to count it."""
    outer = getattr(_thread, "handler", None)
    key = handler.value if reuse_traces and isinstance(handler, Mode) else next(_cache_keys)
    with _compat.cache_key_on_this_thread(key):
        _thread.handler = handler
        try:
            yield
        finally:
            _thread.handler = outer
