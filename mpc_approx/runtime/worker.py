"""The child process that holds SPU's runtimes: all parties, or one party of a cluster. `Session` drives it.

A process of its own can be given allocator settings, can keep SPU's log to itself, and can be killed in mid-step.
"""

from __future__ import annotations

import concurrent.futures
import functools
import math
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax
import numpy as np
import spu
from spu import libspu

from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.errors import RunError, UsageError, spu_reason
from mpc_approx.runtime import links
from mpc_approx.runtime.cluster import ROLES, Cluster
from mpc_approx.runtime.compilation import SpuProgram
from mpc_approx.runtime.shorten import shortened

# Sharing holds about ten copies of an array for a moment, so large ones go in parts.
_PART = 2**22
_BLOCK = 2**26
_TRAFFIC = re.compile(r"Link details: total send bytes (\d+), recv bytes \d+, send actions (\d+)")


class Worker:
    def __init__(self, scratch: Path, fail: Callable[[str], None]) -> None:
        self._scratch, self._fail = scratch, fail
        self._staged: dict[str, np.ndarray] = {}
        self._programs: dict[str, bytes] = {}
        self._pool = concurrent.futures.ThreadPoolExecutor(3)
        self._sharing, self._reserving = threading.Event(), self._pool.submit(lambda: None)

    def start(self, settings: SpuSettings, cluster: Cluster | None, role: str, key: str) -> None:
        options = libspu.logging.LogOptions()
        options.enable_console_logger, options.system_log_path = False, str(self._scratch / "spu.log")
        libspu.logging.setup_logging(options)
        self._log = open(options.system_log_path, errors="replace")  # noqa: SIM115
        self._settings, self._io = settings, spu.Io(settings.parties, settings.runtime_config())
        self._link: Any = cluster and links.between_hosts(cluster, role, key, self._scratch, self._fail)
        if cluster:
            self._silence_seconds = cluster.silence_seconds
            self._heartbeat = links.Heartbeat(self._link, self._silence_seconds, self._fail)
        ranks = [self._link.rank] if self._link else range(settings.parties)

        config = settings.runtime_config()
        if not settings.baseline:
            # Cheetah's default is a quicksort, whose opened comparisons show ties. The others default to this one.
            config.sort_method = libspu.RuntimeConfig.SortMethod.SORT_RADIX
        if not cluster:
            # Parties that share a machine keep its cores busy anyway. One thread each also keeps stock operations
            # clear of the race that `circuit.format.MAX_BITS_AT_ONCE` describes.
            config.max_concurrency = 1

        def runtime(rank: int) -> Any:
            return spu.Runtime(self._link or links.in_memory(rank, settings.parties), config)

        self._runtimes = dict(zip(ranks, self._in_parallel(runtime, ranks), strict=True))

    def _in_parallel(self, function: Callable[[Any], Any], items: Any) -> list[Any]:
        futures = [self._pool.submit(function, item) for item in items]
        for future in concurrent.futures.as_completed(futures):
            future.result()  # If one party fails the others wait for ever, so report the first failure.
        return [future.result() for future in futures]

    def reserve(self, size: float) -> None:
        """Touches this much memory in the background until sharing starts, which is mostly page faults otherwise."""

        def touch() -> None:
            blocks: list[np.ndarray] = []  # The allocator keeps them when this returns.
            while not self._sharing.is_set() and len(blocks) * _BLOCK < size:
                blocks.append(np.ones(_BLOCK, np.uint8))

        self._reserving = self._pool.submit(touch)

    def stage(self, name: str, array: np.ndarray) -> None:
        self._staged[name] = array

    def share(self, layouts: dict[str, tuple[tuple[int, ...], Any]], source: str, public: bool) -> None:
        """Shares the staged arrays. Only `source` has staged them, unless they are public."""
        self._sharing.set()
        self._reserving.result()
        for name, (shape, dtype) in sorted(layouts.items(), key=lambda item: -math.prod(item[1][0])):
            array, size = self._staged.pop(name, None), math.prod(shape)
            if size <= _PART or public:
                self._share(name, array, source, public)
                continue
            parts = {f"{name}.{start}": slice(start, min(start + _PART, size)) for start in range(0, size, _PART)}
            for part, span in parts.items():
                self._share(part, None if array is None else array.reshape(-1)[span], source, public)
            shapes = [jax.ShapeDtypeStruct((span.stop - span.start,), dtype) for span in parts.values()]
            join = SpuProgram(self._settings, functools.partial(_joined, shape), shapes, [False] * len(parts))
            self._execute(join.text.encode(), list(parts), [name])
            self.drop(list(parts))

    def _share(self, name: str, array: np.ndarray | None, source: str, public: bool) -> None:
        visibility = libspu.Visibility.VIS_PUBLIC if public else libspu.Visibility.VIS_SECRET
        shares = self._io.make_shares(array, visibility) if array is not None else None
        for rank, runtime in self._runtimes.items():
            runtime.set_var(name, shares[rank] if shares else self._receive(ROLES.index(source)))
        if shares and not public:
            for rank in set(range(len(shares))) - set(self._runtimes):
                self._send(rank, shares[rank])

    def _send(self, rank: int, share: Any) -> None:
        chunks = share.share_chunks
        for message in (str(len(chunks)), share.meta, *chunks):
            self._link.send(rank, message)

    def _receive(self, rank: int) -> Any:
        count, share = int(self._link.recv(rank)), libspu.Share()
        share.meta = self._link.recv(rank)
        share.share_chunks = [self._link.recv(rank) for _ in range(count)]
        return share

    def install(self, digest: str, text: str) -> None:
        self._programs[digest] = shortened(text).encode()

    def run(self, digest: str, inputs: list[str], outputs: list[str]) -> list[tuple[int, int]]:
        """Returns the bytes and messages that each party here sent."""
        return self._execute(self._programs[digest], inputs, outputs)

    def _execute(self, code: bytes, inputs: list[str], outputs: list[str]) -> list[tuple[int, int]]:
        executable = libspu.Executable("program", inputs, outputs, code)
        self._in_parallel(lambda runtime: runtime.run(executable), self._runtimes.values())
        return [(int(sent), int(messages)) for sent, messages in _TRAFFIC.findall(self._log.read())]

    def reveal(self, names: list[str], receiver: str) -> list[np.ndarray] | None:
        target, arrays = ROLES.index(receiver), []
        for name in names:
            shares = {rank: runtime.get_var(name) for rank, runtime in self._runtimes.items()}
            if target in shares:
                arrays.append(
                    self._io.reconstruct(
                        [shares.get(rank) or self._receive(rank) for rank in range(self._settings.parties)]
                    )
                )
            else:
                self._send(target, *shares.values())
        return arrays if target in self._runtimes else None

    def drop(self, names: list[str]) -> None:
        for runtime in self._runtimes.values():
            for name in names:
                runtime.del_var(name)

    def exchange(self, text: str) -> list[str]:
        return self._link.all_gather(text)

    def finish(self) -> None:
        """Returns once every party has done all its work."""
        self._heartbeat.stop()

    def hang_up(self) -> None:
        links.hang_up(self._link, self._silence_seconds)


def _joined(shape: tuple[int, ...], *parts: Any) -> Any:
    return jax.lax.concatenate(parts, 0).reshape(shape)


def serve(connection: Connection, scratch: Path) -> None:
    """Carries out commands until the parent goes. A failure is sent as an exception, and ends the process."""
    parent, sending = os.getppid(), threading.Lock()

    def leave(error: Exception | None = None) -> None:
        try:
            with sending:
                connection.send(error)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(1)

    def watch_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        leave()

    threading.Thread(target=watch_parent, daemon=True).start()
    worker = Worker(scratch, lambda message: leave(RunError(message)))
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
        leave(RunError(f"SPU failed: {spu_reason(str(error)) or type(error).__name__}"))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), Path(sys.argv[2]))
