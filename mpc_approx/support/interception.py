"""Reversible, process-wide patches that reach every alias of a function."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

Around = Callable[..., Any]  # Called with the original function, then with the caller's arguments.


def _trampoline(*args: Any, **kwargs: Any) -> Any:
    target: Any = "replaced by the function to call"
    return target(*args, **kwargs)


@contextlib.contextmanager
def swapped_code(function: Any, around: Around) -> Iterator[None]:
    """Redirects a Python function by changing its code, so names bound earlier are redirected too (as in qwix)."""
    code = function.__code__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__

    def target(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    constants = tuple(target if isinstance(each, str) else each for each in _trampoline.__code__.co_consts)
    function.__code__ = _trampoline.__code__.replace(co_consts=constants, co_freevars=code.co_freevars)
    try:
        yield
    finally:
        function.__code__ = code


@contextlib.contextmanager
def swapped_attribute(owner: Any, name: str, around: Around) -> Iterator[None]:
    """Redirects a function that its callers look up on `owner` each time."""
    original, inherited = getattr(owner, name), name not in vars(owner)
    setattr(owner, name, lambda *args, **kwargs: around(original, *args, **kwargs))
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


class SharedPatches:
    """Keeps a set of patches in place while any thread holds them."""

    def __init__(self, patches: Callable[[], Iterator[contextlib.AbstractContextManager[Any]]]) -> None:
        self._patches, self._holders, self._lock, self._undo = patches, 0, threading.Lock(), contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                with contextlib.ExitStack() as stack:
                    for patch in self._patches():
                        stack.enter_context(patch)
                    self._undo = stack.pop_all()
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()
