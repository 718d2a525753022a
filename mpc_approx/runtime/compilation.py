"""Compiling for SPU, in a process of its own.

SPU's compiler holds Python's interpreter for many seconds. In our process it would delay Ctrl-C and the news of a lost
party, and two programs could not compile at once.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.errors import RunError, spu_reason
from mpc_approx.runtime import spu_compiler


class Compilation:
    """Traces a function now, and compiles it in the background. `public` has an entry for each leaf of `arguments`.

    Attributes:
      result: the shapes of the function's results.
    """

    def __init__(
        self, settings: SpuSettings, function: Callable[..., Any], arguments: Sequence[Any], public: Sequence[bool]
    ) -> None:
        from spu import libspu

        hlo, self.result = _trace(function, arguments)
        flags = "".join("p" if flag else "s" for flag in public), str(settings.invert_before_broadcast)
        stack = contextlib.ExitStack()
        self._end = weakref.finalize(self, stack.close)
        # Files, unlike pipes, never make either side wait.
        source, self._output, self._errors = map(stack.enter_context, (tempfile.TemporaryFile() for _ in range(3)))  # noqa: SIM115
        source.write(hlo)
        source.seek(0)
        command = [sys.executable, "-S", spu_compiler.__file__, libspu.__file__, *flags]
        self._process = stack.enter_context(
            subprocess.Popen(command, stdin=source, stdout=self._output, stderr=self._errors, start_new_session=True)
        )
        stack.callback(self._process.kill)

    @functools.cached_property
    def text(self) -> str:
        """SPU's program, once it is ready."""
        status = self._process.wait()
        stream = self._errors if status else self._output
        stream.seek(0)
        text = stream.read().decode(errors="replace")
        if status:
            if lacking := re.search(r"failed to legalize operation '\w+\.(\w+)'", text):
                raise RunError(f"SPU does not have the operation {lacking[1]}. Write the function without it.")
            raise RunError(f"SPU's compiler failed: {spu_reason(text) or f'status {status}'}")
        self._end()
        return text

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


def _trace(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[bytes, Any]:
    """The steps of SPU's front end that come before its compiler."""
    from spu.utils import frontend

    def program(*given: Any) -> Any:  # A new function each time, so that JAX's cache cannot hide a changed policy.
        return function(*given)

    with frontend._jax_lock:
        patches = frontend._patch_jax()
        try:
            return frontend._jax_compilation(program, (), None, arguments, {})
        finally:
            frontend._restore_jax_patch(patches)
