"""Where in a model an operation is, read from JAX's stack of named scopes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from jax._src import source_info_util

Scopes = tuple[str, ...]
# A Linen module's whole path, which stays right where `jit`, `scan` or `remat` start a new stack.
MODULE = "module:"
# The policy that governs everything inside.
POLICY = "policy:"


def names(stack: Any = None) -> Scopes:
    stack = source_info_util.current_name_stack() if stack is None else stack
    return tuple(entry.name for entry in stack.stack if isinstance(entry, source_info_util.Scope))


def module_path(scopes: Iterable[str]) -> str:
    path: list[str] = []
    for name in scopes:
        if name.startswith(MODULE):
            path = [name.removeprefix(MODULE)]
        elif not name.startswith(POLICY):
            path.append(name)
    return "/".join(filter(None, path))


def layer_of(path: str) -> str:
    """The numbered block that holds a module, such as "transformer/h/3", or else the module itself."""
    block = re.match(r"(.*?/)?([A-Za-z]\w*_)?\d+(?=/|$)", path)
    return block.group() if block else path or "(top level)"
