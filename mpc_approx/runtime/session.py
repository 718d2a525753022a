"""Values that stay shared on SPU, and programs that run on them."""

from __future__ import annotations

import contextlib
import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx.circuit.cost import Cost
from mpc_approx.circuit.format import Format
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.errors import RunError
from mpc_approx.runtime.cluster import ROLES, Cluster
from mpc_approx.runtime.compilation import SpuProgram

# SPU allocates a new array at each step. Keeping freed memory, in huge pages, spares it most page faults.
ALLOCATOR = (
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"
)


def tuned_environment(parties: int) -> dict[str, str]:
    """Settings for a process that runs this many parties. The user's own settings win."""
    # Each party runs two matrix products at once, on four threads each that spin while they wait. With too few cores
    # for them all, every product stalls for 0.2 s.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return {"GLIBC_TUNABLES": ALLOCATOR, "OMP_THREAD_LIMIT": str(max(cores // (2 * parties), 1)), **os.environ}


@dataclass(frozen=True, eq=False)
class Shared:
    """An array that the parties hold. It is freed when the last reference to it goes."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    public: bool = False


class Session:
    """SPU's parties in a child process: all of them, or with `cluster` the one that has this `role`.

        with mpc_approx.Session() as session:
            y = session(function)(x)    # share, run, reveal

    In a cluster, all parties must make the same calls in the same order.

    Attributes:
      cost: the bytes and messages of all runs so far. In a cluster, this party's own.
      seconds: the time of all runs so far.
    """

    def __init__(
        self,
        protocol: str = "aby3",
        ring_bits: int = 64,
        fraction_bits: int = 0,
        *,
        settings: SpuSettings | None = None,
        cluster: Cluster | None = None,
        role: str = "",
        key: str = "",
    ) -> None:
        self.settings = settings or SpuSettings(protocol, Format(ring_bits, fraction_bits))
        self.roles = (role,) if cluster else ROLES
        self.cost, self.seconds = Cost(), 0.0
        self._names, self._garbage = (f"v{i}" for i in itertools.count()), list[str]()
        self._installed: set[str] = set()
        self._connection, theirs = multiprocessing.Pipe()
        scratch = tempfile.mkdtemp(prefix="mpc-approx-")
        # The child finds the same packages as we do, and none in the working folder that we would not.
        start = (
            f"import runpy, sys; sys.path[:] = {sys.path!r}; "
            "runpy.run_module('mpc_approx.runtime.worker', run_name='__main__')"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", start, str(theirs.fileno()), scratch],
            env=tuned_environment(len(self.roles)),
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C comes to us, and we end the child.
        )
        theirs.close()
        self.abort = weakref.finalize(self, _end, self.process, scratch)
        self._post("start", self.settings, cluster, role, key)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.abort() if error else self.close()

    def close(self) -> None:
        try:
            if self.abort.alive and self.roles != ROLES:
                self._call("finish")
                with contextlib.suppress(RunError):  # Every party is done, so losing one now harms nothing.
                    self._call("hang_up")
        finally:
            self.abort()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Makes a function that shares its arguments, runs on SPU and reveals the result."""
        return lambda *arguments: self.reveal(
            self.run(self.compile(function, *(shared := self.share(arguments))), *shared)
        )

    def share(self, tree: Any, source: str = "client", public: bool = False) -> Any:
        """Shares a tree of arrays. Parties other than `source` pass only shapes. Returns before the work is done."""
        leaves, structure = jax.tree.flatten(tree)
        return structure.unflatten(self.share_each(leaves, source, public))

    def expect(self, elements: int) -> None:
        """Lets the child get memory ready for this many shared values, while we do other things."""
        self._post("reserve", elements * len(self.roles) * self.settings.format.ring_bits / 4)

    def share_each(self, arrays: Iterable[Any], source: str, public: bool = False) -> list[Shared]:
        """As `share`, for arrays that are made one at a time."""
        handles = []
        for array in arrays:
            array = array if isinstance(array, jax.ShapeDtypeStruct) else np.asarray(array)
            is_half = array.dtype in (np.dtype(np.float16), np.dtype(jnp.bfloat16))
            dtype = np.dtype(np.float32) if is_half else jax.dtypes.canonicalize_dtype(array.dtype)
            handles.append(self._handle(array.shape, dtype, public))
            if public or source in self.roles:
                self._post("stage", handles[-1].name, np.array(array, dtype, order="C", copy=False))
        self._post("share", {handle.name: (handle.shape, handle.dtype) for handle in handles}, source, public)
        return handles

    def compile(self, function: Callable[..., Any], *arguments: Any) -> SpuProgram:
        """Starts compiling for arguments like these, which are trees of `Shared` or, for secrets, of shapes."""
        public = [getattr(leaf, "public", False) for leaf in jax.tree.leaves(arguments)]
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
        return SpuProgram(self.settings, function, shapes, public)

    def run(self, program: SpuProgram, *arguments: Any) -> Any:
        if program.digest not in self._installed:
            self._post("install", program.digest, program.text)
            self._installed.add(program.digest)
        self.wait()
        results = jax.tree.map(lambda shape: self._handle(shape.shape, shape.dtype), program.result)
        start = time.perf_counter()
        traffic = self._call(
            "run", program.digest, *([leaf.name for leaf in jax.tree.leaves(tree)] for tree in (arguments, results))
        )
        self.seconds += time.perf_counter() - start
        self.cost += Cost(sum(sent for sent, _ in traffic), max(messages for _, messages in traffic))
        return results

    def reveal(self, tree: Any, receiver: str = "client") -> Any:
        """The values, for `receiver` alone. Other parties get None."""
        leaves, structure = jax.tree.flatten(tree)
        arrays = self._call("reveal", [leaf.name for leaf in leaves], receiver)
        return None if arrays is None else structure.unflatten(arrays)

    def exchange(self, message: Any) -> dict[str, Any]:
        """What each party of a cluster says, by role. Messages travel as JSON."""
        if self.roles == ROLES:
            return dict.fromkeys(ROLES, message)
        return dict(zip(ROLES, map(json.loads, self._call("exchange", json.dumps(message))), strict=True))

    def wait(self) -> None:
        """Returns once the child has done all that it was asked, and has freed what nothing refers to."""
        count = len(self._garbage)
        self._call("drop", self._garbage[:count])
        del self._garbage[:count]

    def failure(self) -> Exception:
        """Why the child ended."""
        try:
            while not isinstance(reply := self._connection.recv(), Exception):
                pass
            return reply
        except (EOFError, OSError):
            code = self.process.wait()
            hint = (
                " The system may have run out of memory; `mpc-approx profile` estimates the need." if code == -9 else ""
            )
            return RunError(f"The process that runs SPU ended with status {code}.{hint}")

    def _handle(self, shape: tuple[int, ...], dtype: Any, public: bool = False) -> Shared:
        handle = Shared(next(self._names), tuple(shape), np.dtype(dtype), public)
        weakref.finalize(handle, self._garbage.append, handle.name)
        return handle

    def _post(self, command: str, *arguments: Any, wants_reply: bool = False) -> None:
        if not self.abort.alive:
            raise RunError("This session is closed. Open a new one.")
        try:
            self._connection.send((command, arguments, wants_reply))
        except OSError:
            raise self.failure() from None

    def _call(self, command: str, *arguments: Any) -> Any:
        self._post(command, *arguments, wants_reply=True)
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            reply = self.failure()
        except KeyboardInterrupt:  # The reply would be taken for that of the next command.
            self.abort()
            raise
        if isinstance(reply, Exception):
            self.abort()
            raise reply
        return reply


def _end(process: subprocess.Popen[bytes], scratch: str) -> None:
    process.kill()
    process.wait()
    shutil.rmtree(scratch, ignore_errors=True)
