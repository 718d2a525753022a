"""Compiling for SPU, in a process of its own.

SPU's compiler holds Python's interpreter for many seconds. In our process it would delay Ctrl-C and the news of a lost
party, and two programs could not compile at once.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mpc_approx import _compat
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.errors import RunError, spu_reason
from mpc_approx.runtime import cache, scratch, spu_compiler
from mpc_approx.support import spu_audit

# Clearing makes the user's own jitted functions compile again, so it is rare.
_PROGRAMS_BETWEEN_CLEARINGS = 128
_traced = itertools.count(1)


class SpuProgram:
    """A function in SPU's own language. It is traced at once, and compiled in the background unless it is in the cache.

    Args:
      settings: those of the parties that will run it.
      function: what to compile.
      arguments: trees of shapes.
      public: for each leaf of `arguments`, whether all parties may read it.

    Attributes:
      inputs: the shape of each leaf of the arguments.
      result: the shapes of the function's results, as a tree.
    """

    def __init__(
        self, settings: SpuSettings, function: Callable[..., Any], arguments: Sequence[Any], public: Sequence[bool]
    ) -> None:
        self.settings, self.inputs, self.public = settings, jax.tree.leaves(arguments), tuple(public)
        _bound_jaxs_caches()
        hlo, self.result = _compat.lower_for_spu(function, arguments)
        options = ["".join("p" if flag else "s" for flag in public), *_switches(settings)]
        self._entry = cache.Entry(_identity(hlo, options))
        self._text = self._entry.read()
        self._compiler = _Compiler(hlo, options) if self._text is None else None
        self._waiting = threading.Lock()

    @property
    def is_compiled(self) -> bool:
        return self._compiler is None

    @functools.cached_property
    def text(self) -> str:
        """The program, once it is compiled and has passed the audit."""
        with self._waiting:
            if self._compiler is not None:
                self._text, self._compiler = self._compiler.output(), None
                self._entry.write(self._text)
        assert self._text is not None
        if not self.settings.baseline:
            spu_audit.require_safe(self._text)
        return self._text

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


def _bound_jaxs_caches() -> None:
    """JAX keeps a megabyte or two of traces for each new shape, for ever. A service would grow without end."""
    if next(_traced) % _PROGRAMS_BETWEEN_CLEARINGS == 0:
        jax.clear_caches()


def _switches(settings: SpuSettings) -> list[str]:
    switches = {
        "enable_optimize_denominator_with_broadcast": settings.invert_before_broadcast,
        # That pass turns a slice of a sort, such as a median, into SPU's top-k, which the audit refuses.
        "disable_partial_sort_optimization": not settings.baseline,
    }
    return [name for name, is_on in switches.items() if is_on]


def _identity(hlo: bytes, options: list[str]) -> bytes:
    """All that shapes the compiled program. HLO's text, unlike its binary form, leaves out file names and lines."""
    import spu

    compiler = f"{spu.__version__} {os.path.getsize(spu.libspu.__file__)} {options}"
    return f"{compiler}\n{_compat.hlo_text(hlo)}".encode()


class _Compiler:
    """SPU's compiler at work on one program. It is ended when nothing refers to it."""

    def __init__(self, hlo: bytes, options: list[str]) -> None:
        from spu import libspu

        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        with scratch.explained_failures():
            # Files, unlike pipes, never make either side wait.
            source, self._output = (stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(2))  # noqa: SIM115
            self._errors = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with open(source.fileno(), "wb", closefd=False) as writer:
                writer.write(hlo)
            source.seek(0)
        command = [sys.executable, "-S", spu_compiler.__file__, libspu.__file__, *options]
        self._process = stack.enter_context(
            subprocess.Popen(command, stdin=source, stdout=self._output, stderr=self._errors, start_new_session=True)
        )
        stack.callback(self._process.kill)

    def output(self) -> str:
        status = self._process.wait()
        stream = self._errors if status else self._output
        stream.seek(0)
        text = stream.read().decode(errors="replace")
        if not status:
            return text
        if full := scratch.full_disk(tempfile.gettempdir()):
            raise full
        if lacking := re.search(r"failed to legalize operation '\w+\.(\w+)'", text):
            raise RunError(f"SPU does not have the operation {lacking[1]}. Write the function without it.")
        raise RunError(f"SPU's compiler failed: {spu_reason(text) or f'status {status}'}")
