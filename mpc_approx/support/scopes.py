"""Where in a model an operation is, read from JAX's stack of named scopes."""

from __future__ import annotations

import re
from collections.abc import Iterable

Scopes = tuple[str, ...]
# A Linen module's whole path, which stays right where `jit`, `scan` or `remat` start a new stack.
MODULE = "module:"
# The policy that governs everything inside. It also tells our programs from others.
POLICY = "mpc_approx.policy:"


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
