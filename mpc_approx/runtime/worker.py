"""The child process that holds SPU's runtimes: all parties, or one party of a cluster. `Session` drives it.

A process of its own can be given allocator settings, can keep SPU's log to itself, and can be killed in mid-step.
"""

from __future__ import annotations

import concurrent.futures
import functools
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import spu
from spu import libspu

from mpc_approx.circuit.cost import Cost, Network
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.errors import RunError, UsageError, spu_reason
from mpc_approx.runtime import links, scratch
from mpc_approx.runtime.cluster import ROLES, Cluster
from mpc_approx.runtime.compilation import SpuProgram
from mpc_approx.runtime.shorten import shortened
from mpc_approx.runtime.traffic import TrafficLog

T = TypeVar("T")

# Sharing holds about ten copies of an array for a moment, so large ones go in parts of this many elements.
_PART = 2**22
_RESERVED_BLOCK_BYTES = 2**26


class Worker:
    """Each public method is a command from `Session`. Arrays and programs are known by the names that it gives them."""

    def __init__(self, folder: Path, fail: Callable[[str], None]) -> None:
        self._folder, self._fail = folder, fail
        self._staged: dict[int, np.ndarray] = {}
        self._programs: dict[str, bytes] = {}
        self._pool = concurrent.futures.ThreadPoolExecutor(len(ROLES))
        self._sharing, self._reserving = threading.Event(), self._pool.submit(lambda: None)

    def start(self, settings: SpuSettings, cluster: Cluster | None, role: str, key: str) -> None:
        self._traffic = TrafficLog(self._folder / "spu.log")
        self._settings, self._io = settings, spu.Io(settings.parties, settings.runtime_config())
        config = settings.runtime_config()
        if not settings.baseline:
            # Cheetah's default is a quicksort, whose opened comparisons show ties. The others default to this one.
            config.sort_method = libspu.RuntimeConfig.SortMethod.SORT_RADIX
        if cluster:
            self._link = links.ClusterLink(cluster, role, key, self._folder, self._fail)
            self._runtimes = {ROLES.index(role): spu.Runtime(self._link.context, config)}
            return
        # Parties that share a machine keep its cores busy anyway. One thread each also keeps stock operations
        # clear of the race that `circuit.format.MAX_BITS_AT_ONCE` describes.
        config.max_concurrency = 1
        ranks = range(settings.parties)
        runtimes = self._in_parallel(lambda rank: spu.Runtime(links.in_memory(rank, settings.parties), config), ranks)
        self._runtimes = dict(enumerate(runtimes))

    def _in_parallel(self, function: Callable[[T], Any], items: Iterable[T]) -> list[Any]:
        futures = [self._pool.submit(function, item) for item in items]
        for future in concurrent.futures.as_completed(futures):
            future.result()  # If one party fails the others wait for ever, so report the first failure.
        return [future.result() for future in futures]

    def reserve(self, size: float) -> None:
        """Touches this much memory in the background until sharing starts, which is mostly page faults otherwise."""

        def touch() -> None:
            blocks: list[np.ndarray] = []  # The allocator keeps them when this returns.
            while not self._sharing.is_set() and len(blocks) * _RESERVED_BLOCK_BYTES < size:
                blocks.append(np.ones(_RESERVED_BLOCK_BYTES, np.uint8))

        self._reserving = self._pool.submit(touch)

    def stage(self, position: int, array: np.ndarray) -> None:
        """Holds the array that has this position in the next `share`."""
        self._staged[position] = array

    def unstage(self) -> None:
        self._staged.clear()

    def share(self, shapes: dict[str, jax.ShapeDtypeStruct], source: str, public: bool) -> None:
        """Shares the staged arrays under these names. Only `source` has staged them, unless they are public."""
        self._sharing.set()
        self._reserving.result()
        positions = {name: position for position, name in enumerate(shapes)}
        for name in sorted(shapes, key=lambda name: -shapes[name].size):  # The largest, while memory is still free.
            array = self._staged.pop(positions[name], None)
            if shapes[name].size <= _PART or public:
                self._share_whole(name, array, source, public)
            else:
                self._share_in_parts(name, shapes[name], array, source)

    def _share_whole(self, name: str, array: np.ndarray | None, source: str, public: bool) -> None:
        if array is None:
            (runtime,) = self._runtimes.values()
            runtime.set_var(name, self._link.receive_share(ROLES.index(source)))
            return
        visibility = libspu.Visibility.VIS_PUBLIC if public else libspu.Visibility.VIS_SECRET
        for rank, share in enumerate(self._io.make_shares(array, visibility)):
            if rank in self._runtimes:
                self._runtimes[rank].set_var(name, share)
            elif not public:
                self._link.send_share(rank, share)

    def _share_in_parts(self, name: str, shape: jax.ShapeDtypeStruct, array: np.ndarray | None, source: str) -> None:
        parts = {}
        for start in range(0, shape.size, _PART):
            part, stop = f"{name}.{start}", min(start + _PART, shape.size)
            self._share_whole(part, None if array is None else array.reshape(-1)[start:stop], source, public=False)
            parts[part] = jax.ShapeDtypeStruct((stop - start,), shape.dtype)
        join = functools.partial(_joined, shape.shape)
        program = SpuProgram(self._settings, join, list(parts.values()), [False] * len(parts))
        self._execute(program.text.encode(), list(parts), [name])
        self.drop(list(parts))

    def install(self, name: str, text: str) -> None:
        self._programs[name] = shortened(text).encode()

    def run(self, program: str, inputs: list[str], outputs: list[str]) -> Cost:
        """Returns what the parties here sent: all their bytes, and the messages of the busiest."""
        return self._execute(self._programs[program], inputs, outputs)

    def _execute(self, code: bytes, inputs: list[str], outputs: list[str]) -> Cost:
        executable = libspu.Executable("program", inputs, outputs, code)
        self._in_parallel(lambda runtime: runtime.run(executable), self._runtimes.values())
        return self._traffic.of_last_run(len(self._runtimes))

    def reveal(self, names: list[str], receiver: str) -> list[np.ndarray] | None:
        target = ROLES.index(receiver)
        if target in self._runtimes:
            return [self._reconstruct(name) for name in names]
        (runtime,) = self._runtimes.values()
        for name in names:
            self._link.send_share(target, runtime.get_var(name))
        return None

    def _reconstruct(self, name: str) -> np.ndarray:
        shares = [
            self._runtimes[rank].get_var(name) if rank in self._runtimes else self._link.receive_share(rank)
            for rank in range(self._settings.parties)
        ]
        return self._io.reconstruct(shares)

    def drop(self, names: list[str]) -> None:
        """Frees these arrays and programs."""
        for name in names:
            if self._programs.pop(name, None) is None:
                for runtime in self._runtimes.values():
                    runtime.del_var(name)

    def exchange(self, text: str) -> list[str]:
        return self._link.exchange(text)

    def measure_link(self) -> Network:
        return self._link.measure()

    def finish(self) -> None:
        self._link.finish()


def _joined(shape: tuple[int, ...], *parts: Any) -> Any:
    return jax.lax.concatenate(parts, 0).reshape(shape)


def serve(connection: Connection, folder: Path) -> None:
    """Carries out commands until the parent goes. A failure is sent as an exception, and ends the process."""
    parent, sending = os.getppid(), threading.Lock()

    def leave(error: Exception | None = None) -> None:
        try:
            with sending:
                connection.send(error)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(1)

    def watch_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        leave()

    threading.Thread(target=watch_parent, daemon=True).start()
    worker = Worker(folder, lambda message: leave(RunError(message)))
    try:
        while True:
            command, arguments, wants_reply = connection.recv()
            result = getattr(worker, command)(*arguments)
            del arguments
            if wants_reply:
                with sending:
                    connection.send(result)
    except (UsageError, RunError, EOFError) as error:
        leave(error)
    except Exception as error:
        leave(scratch.full_disk(folder) or RunError(f"SPU failed: {spu_reason(str(error)) or type(error).__name__}"))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), Path(sys.argv[2]))
