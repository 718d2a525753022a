"""Values that stay shared on SPU, and programs that run on them."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx.circuit.cost import LOCAL, Cost, Network
from mpc_approx.circuit.format import Format
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.errors import RunError, UsageError, require_choice
from mpc_approx.runtime import encoding, memory, probe, scratch
from mpc_approx.runtime.cluster import ROLES, Cluster
from mpc_approx.runtime.compilation import SpuProgram
from mpc_approx.support.arrays import dtype_on_spu

# SPU allocates a new array at each step. Keeping freed memory, in huge pages, spares it most page faults.
ALLOCATOR = (
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"
)
_CLOSED = "This session is closed. Open a new one."
_DIGEST_DIGITS = 16


def tuned_environment(parties: int) -> dict[str, str]:
    """Settings for a process that runs this many parties. The user's own settings win."""
    # Each party runs two matrix products at once, on four threads each that spin while they wait. With too few cores
    # for them all, every product stalls for 0.2 s.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return {"GLIBC_TUNABLES": ALLOCATOR, "OMP_THREAD_LIMIT": str(max(cores // (2 * parties), 1)), **os.environ}


class Refusal(UsageError):
    """A step that one party of a cluster could not take, and that all have given up. The session goes on."""


@dataclass(frozen=True, eq=False)
class Shared:
    """An array that the parties of one session hold. It is freed when the last reference to it goes."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    public: bool = False
    session_key: object = field(default=None, repr=False)


class Session:
    """SPU's parties in a child process: all of them, or with `cluster` the one that has this `role`.

        with mpc_approx.Session() as session:
            y = session(function)(x)    # share, run, reveal

    Several threads may use a session, and take turns. In a cluster, all parties must make the same calls in the same
    order.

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
        if cluster:
            require_choice("role", role, ROLES)
            if self.settings.parties != len(ROLES):
                raise UsageError(f"A cluster has three parties, which {self.settings.protocol} cannot use. Use aby3.")
        self.roles = (role,) if cluster else ROLES
        self.cost, self.seconds = Cost(), 0.0
        self.is_in_cluster, self._cluster = cluster is not None, cluster
        self._key = object()  # Marks our handles, without their keeping the session alive.
        self._lock = threading.RLock()
        self._array_numbers, self._program_numbers = itertools.count(), itertools.count()
        self._installed: weakref.WeakKeyDictionary[SpuProgram, str] = weakref.WeakKeyDictionary()
        # The names of arrays and programs that nothing refers to any more.
        self._garbage: list[str] = []
        with scratch.explained_failures():
            folder = os.path.abspath(tempfile.mkdtemp(prefix="mpc-approx-"))
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = _start_worker(theirs.fileno(), folder, len(self.roles))
        self.abort = weakref.finalize(self, _end, self.process, folder)
        self._post("start", self.settings, cluster, role, key)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self.abort()
        else:
            self.close()

    def close(self) -> None:
        """Ends the parties here. In a cluster, it first waits for the others to close too."""
        with self._lock:
            if self.abort.alive and self.is_in_cluster:
                self._call("finish")
            self.abort()

    @property
    def is_alive(self) -> bool:
        """False once the session is closed, or has lost a party."""
        return self.abort.alive and self.process.poll() is None

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Makes a function that shares its arguments, runs on SPU and reveals the result."""

        def on_spu(*arguments: Any) -> Any:
            shared = self.share(arguments)
            return self.reveal(self.run(self.compile(function, *shared), *shared))

        return on_spu

    def share(self, tree: Any, source: str = "client", public: bool = False) -> Any:
        """Shares a tree of arrays. Parties other than `source` pass only shapes. Returns before the work is done."""
        leaves, structure = jax.tree.flatten(tree)
        return structure.unflatten(self.share_each(leaves, source, public) if leaves else [])

    def expect(self, elements: int) -> None:
        """Lets the child get memory ready for this many shared values, while we do other things."""
        self._post("reserve", elements * len(self.roles) * memory.bytes_per_element(self.settings))

    def share_each(self, arrays: Iterable[Any], source: str, public: bool = False) -> list[Shared]:
        """As `share`, for arrays that are made one at a time. If one is refused, no party shares any."""
        require_choice("source", source, ROLES)
        with self._lock:
            try:
                # Every party checks a public array itself, so it needs no word from the others.
                with contextlib.nullcontext() if public else self.all_or_none():
                    shapes, tags = self._stage(arrays, source, public)
            except BaseException:
                with contextlib.suppress(RunError):
                    self._post("unstage")
                raise
            handles = [self._handle(shape, public=public, tag=tag) for shape, tag in zip(shapes, tags, strict=True)]
            self._post("share", {each.name: shape for each, shape in zip(handles, shapes, strict=True)}, source, public)
        return handles

    def compile(self, function: Callable[..., Any], *arguments: Any, public: Collection[int] = ()) -> SpuProgram:
        """Starts compiling for trees of `Shared` or of shapes. Shapes are secret, but at the positions in `public`."""
        flags = [
            position in public or getattr(leaf, "public", False)
            for position, argument in enumerate(arguments)
            for leaf in jax.tree.leaves(argument)
        ]
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
        return SpuProgram(self.settings, function, shapes, flags)

    def run(self, program: SpuProgram, *arguments: Any) -> Any:
        """Runs a program on trees of `Shared`, and returns such a tree. A cluster first compares the two."""
        handles = jax.tree.leaves(arguments)
        inputs = self._names_of(handles)
        self._require_match(program, handles)
        digest = program.digest  # Waits for the compiler, while other threads may use the session.
        with self._lock:
            if program not in self._installed:
                name = f"program{next(self._program_numbers)}"
                self._post("install", name, program.text)
                self._installed[program] = name
                weakref.finalize(program, self._garbage.append, name)
            self.wait()
            self.agree(
                {
                    "the program": digest[:_DIGEST_DIGITS],
                    "which arrays it takes, or the values of public ones": _digest(" ".join(inputs).encode()),
                    "SPU's settings": repr(self.settings),
                }
            )
            results = jax.tree.map(self._handle, program.result)
            start = time.perf_counter()
            self.cost += self._call("run", self._installed[program], inputs, self._names_of(jax.tree.leaves(results)))
            self.seconds += time.perf_counter() - start
        return results

    def reveal(self, tree: Any, receiver: str = "client") -> Any:
        """The values, for `receiver` alone. Other parties get None."""
        require_choice("receiver", receiver, ROLES[: self.settings.parties])
        leaves, structure = jax.tree.flatten(tree)
        arrays = self._call("reveal", self._names_of(leaves), receiver)
        return None if arrays is None else structure.unflatten(arrays)

    def exchange(self, message: Any) -> dict[str, Any]:
        """What each party of a cluster says, by role. Messages travel as JSON."""
        if not self.is_in_cluster:
            return dict.fromkeys(ROLES, message)
        return dict(zip(ROLES, map(json.loads, self._call("exchange", json.dumps(message))), strict=True))

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Compares facts, each a description and a JSON value, between the parties. A difference ends the session."""
        if not self.is_in_cluster:
            return
        said = {role: each if isinstance(each, dict) else {} for role, each in self.exchange(dict(facts)).items()}
        differences = []
        for fact in dict.fromkeys(itertools.chain(*said.values())):
            values = {role: theirs.get(fact) for role, theirs in said.items()}
            if any(value != values["owner"] for value in values.values()):
                differences.append(f"{fact} ({', '.join(f'{role}: {value!r}' for role, value in values.items())})")
        if differences:
            with contextlib.suppress(RunError):
                self.close()  # In good order, so that every party gets to say why.
            raise RunError(f"The parties disagree on {'; and on '.join(differences)}. Make these the same everywhere.")

    def measure_network(self) -> Network:
        """The class of network between the parties. In a cluster all must ask, and all get the same answer."""
        if self._cluster is None:
            return LOCAL
        said = self.exchange(dataclasses.astuple(self._call("measure_link")))
        on_loopback = all(party.is_loopback for party in self._cluster.parties)
        own = probe.classify([Network(*link) for link in said.values()], on_loopback=on_loopback)
        return Network(*self.exchange(dataclasses.astuple(own))["owner"])  # Their files may name other addresses.

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """A block of each party's own work. If it fails at one party of a cluster, all raise `Refusal`.

        The others learn which party failed, but not why, as the reason may say something about its secrets.
        """
        if not self.is_in_cluster:
            yield
            return
        try:
            yield
        except RunError:
            raise
        except Exception as error:
            self.exchange(False)
            raise Refusal(
                str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            ) from error
        if failed := [role for role, succeeded in self.exchange(True).items() if succeeded is not True]:
            raise Refusal(f"The {' and the '.join(failed)} refused this step. The reason is shown on that host.")

    def wait(self) -> None:
        """Returns once the child has done all that it was asked, and has freed what nothing refers to."""
        with self._lock:
            count = len(self._garbage)  # The collector may add more meanwhile.
            self._call("drop", self._garbage[:count])
            del self._garbage[:count]

    def failure(self) -> Exception:
        """Why the child ended."""
        with self._lock, contextlib.suppress(EOFError, OSError):
            while True:
                if isinstance(reply := self._connection.recv(), Exception):
                    return reply
        status = self.process.wait()
        if not self.abort.alive:
            return RunError(_CLOSED)
        message = f"The process that runs SPU ended with status {status}."
        if status == -signal.SIGKILL:
            message += " The system may have run out of memory; `mpc-approx profile` estimates the need."
        return RunError(message)

    def _stage(self, arrays: Iterable[Any], source: str, public: bool) -> tuple[list[jax.ShapeDtypeStruct], list[str]]:
        """Hands the child the values that this party brings. Returns each array's shape, and a tag for its name."""
        shapes, tags = [], []
        for position, given in enumerate(arrays):
            array = given if isinstance(given, jax.ShapeDtypeStruct) else np.asarray(given)
            if public or source in self.roles:
                array = self._encodable(array)
                self._post("stage", position, array)
            shapes.append(jax.ShapeDtypeStruct(array.shape, dtype_on_spu(array.dtype)))
            # Each party brings its own copy of a public array. `run` compares names, and so these values too.
            tags.append(_digest(np.asarray(array).tobytes()) if public and self.is_in_cluster else "")
        return shapes, tags

    def _encodable(self, array: np.ndarray | jax.ShapeDtypeStruct) -> np.ndarray:
        if isinstance(array, jax.ShapeDtypeStruct):
            raise UsageError(
                "The source of a secret, and every party for a public array, must pass values, not shapes."
            )
        encoding.require_encodable(array, self.settings.format)
        with np.errstate(over="ignore"):  # A mask in float64 may become −inf.
            return np.array(array, dtype_on_spu(array.dtype), order="C", copy=False)

    def _handle(self, shape: jax.ShapeDtypeStruct, *, public: bool = False, tag: str = "") -> Shared:
        name = f"array{next(self._array_numbers)}-{tag}"
        handle = Shared(name, tuple(shape.shape), np.dtype(shape.dtype), public, self._key)
        weakref.finalize(handle, self._garbage.append, name)
        return handle

    def _names_of(self, handles: list[Any]) -> list[str]:
        for handle in handles:
            if not isinstance(handle, Shared):
                raise UsageError(f"Expected a shared array, but got {type(handle).__name__}. Call `share` on it first.")
            if handle.session_key is not self._key:
                raise UsageError("This shared array belongs to another Session. Use it there, or share it again here.")
        return [handle.name for handle in handles]

    def _require_match(self, program: SpuProgram, handles: list[Shared]) -> None:
        """SPU checks none of this, and the audit holds only for the settings and the secrecy that it saw."""
        remedy = "Compile it in this session, for these arguments."
        if program.settings != self.settings:
            raise UsageError(f"The program was compiled for other settings of SPU. {remedy}")
        if len(handles) != len(program.inputs):
            raise UsageError(f"The program takes {len(program.inputs)} arrays, but got {len(handles)}. {remedy}")
        for position, (handle, expected) in enumerate(zip(handles, program.inputs, strict=True)):
            if program.public[position] and not handle.public:
                raise UsageError(f"Array {position} is secret, but the program takes it to be public. {remedy}")
            is_float, takes_float = (jnp.issubdtype(each.dtype, jnp.floating) for each in (handle, expected))
            if handle.shape != expected.shape or is_float != takes_float:
                raise UsageError(
                    f"Array {position} is {handle.dtype}{list(handle.shape)}, "
                    f"but the program takes {expected.dtype}{list(expected.shape)}. {remedy}"
                )

    def _post(self, command: str, *arguments: Any) -> None:
        """Sends the child a command. If that fails there, the next `_call` says so."""
        with self._talking():
            self._connection.send((command, arguments, False))

    def _call(self, command: str, *arguments: Any) -> Any:
        with self._talking():
            self._connection.send((command, arguments, True))
            reply = self._connection.recv()
            if isinstance(reply, Exception):
                raise reply
        return reply

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """One thread's turn on the connection. After an interruption, replies would be out of step with commands."""
        with self._lock:
            if not self.abort.alive:
                raise RunError(_CLOSED)
            try:
                yield
            except BaseException as error:
                reason = self.failure() if isinstance(error, EOFError | OSError) else error
                self.abort()
                raise reason from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_DIGITS]


def _start_worker(descriptor: int, folder: str, parties: int) -> subprocess.Popen[bytes]:
    # The child finds the same packages as we do, and none in the working folder that we would not.
    script = (
        f"import runpy, sys; sys.path[:] = {list(map(os.path.abspath, sys.path))!r}; "
        "runpy.run_module('mpc_approx.runtime.worker', run_name='__main__')"
    )
    return subprocess.Popen(
        [sys.executable, "-c", script, str(descriptor), folder],
        env=tuned_environment(parties),
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C comes to us, and we end the child.
    )


def _end(process: subprocess.Popen[bytes], folder: str) -> None:
    process.kill()
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)
