"""Weights that are shared once, the programs that run on them, and the loop in which the other parties serve a client.

All parties make the same calls in the same order. The client opens each request by announcing its *job*, which is all
that the others learn of it. They check the job, and then take part with shapes in the place of the client's values.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import jax
import numpy as np
import psutil

from mpc_approx.circuit.cost import Cost
from mpc_approx.compiler.graph import Graph, in_order
from mpc_approx.compiler.prepare import prepare
from mpc_approx.compiler.program import OptimizedProgram
from mpc_approx.errors import RangeError, UsageError, require_choice
from mpc_approx.models import Model
from mpc_approx.policy.rules import Policy, as_policy
from mpc_approx.runtime import memory
from mpc_approx.runtime.compilation import SpuProgram
from mpc_approx.runtime.session import Refusal, Session, Shared
from mpc_approx.support import files, versions
from mpc_approx.support.arrays import arrays_of, dtype_on_spu, numbers_as_arrays, shapes_of

# Each holds a few MiB. One that was dropped is traced again, and found in the cache on disk.
_PROGRAMS_KEPT = 64

# Called with the name of each stage of a set-up.
Announce = Callable[[str], None]
Self = TypeVar("Self", bound="SharedWeights")
TakePart = TypeVar("TakePart", bound=Callable[[Any, Any], object])


class Job(Protocol):
    """A dataclass of JSON values."""

    def check(self, subject: Any, /) -> None:
        """Raises `UsageError` unless the job suits the model, and is of a size that a party should attempt."""


@dataclass(frozen=True)
class Kind:
    """A kind of request, and how the owner and the helper take part in it: `take_part(shared, job)`."""

    job_type: type[Job]
    take_part: Callable[[Any, Any], object]


@dataclass(frozen=True)
class Executable:
    """A function of the shared weights, for inputs of one shape. It takes and returns trees of `Shared`."""

    session: Session
    program: SpuProgram
    weights: dict[str, Shared]

    def __call__(self, *inputs: Any) -> Any:
        return self.session.run(self.program, self.weights, *inputs)

    @property
    def result(self) -> Any:
        """The shapes that it returns."""
        return self.program.result


class SharedWeights:
    """Weights in a session. Each is shared when a program first needs it, and the latest programs stay compiled.

    Args:
      shapes: those of the weights.
      read_weights: returns the weights. Only the owner calls it.
      policy: a `Policy` or a preset's name.
      session: where to run, if not on three parties on this machine. The caller closes it.

    Attributes:
      may_widen: whether to go on with wide circuits if the weights need them, which tells every party that they do.
      announce: hears each stage of a set-up, unless its caller names another listener.
      on_refusal: hears of each request that `serve` gives up.
      kept: whatever a kind of request keeps from one request to the next, under its own name.
    """

    def __init__(
        self,
        shapes: Any,
        read_weights: Callable[[], Any],
        *,
        policy: Policy | str | None = None,
        session: Session | None = None,
    ) -> None:
        self.policy, self._shapes, self._read_weights = as_policy(policy), shapes_of(shapes), read_weights
        self.session, self._owns_session = session or Session(), session is None
        self.may_widen = not self.session.is_in_cluster
        self.announce: Announce = lambda _: None
        self.on_refusal: Callable[[Refusal], None] = lambda _: None
        self.kept: dict[str, Any] = {}
        self._parameters = sum(leaf.size for leaf in arrays_of(self._shapes))
        self._executables: dict[Hashable, Executable] = {}
        self._arrays: dict[str, Shared] = {}
        self._turn = threading.RLock()
        self._has_left = False

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if not error:
            self.close()
        elif self._owns_session:
            self.session.abort()

    def close(self) -> None:
        with self._turn:
            if self._owns_session:
                self.session.close()
            elif self.session.roles == ("client",) and not self._has_left:
                self._has_left = True
                self.session.exchange(None)  # Tells the others that no more requests come.

    # Programs.

    def run(self, key: Hashable, function: Callable[..., Any], *inputs: Any, announce: Announce | None = None) -> Any:
        """Reveals `function(weights, *inputs)` to the client. The others pass only shapes, and get None."""
        inputs = numbers_as_arrays(inputs)
        executable = self.executable(key, function, *inputs, announce=announce)
        return self.session.reveal(executable(*self.session.share(inputs)))

    def executable(
        self,
        key: Hashable,
        function: Callable[..., Any],
        *inputs: Any,
        public: Collection[int] = (),
        announce: Announce | None = None,
    ) -> Executable:
        """Sets up `function(weights, *inputs)`, unless it is kept. It returns while compiling and sharing go on.

        Args:
          key: stands for the function, and for all that shapes it but the inputs. It is the same at every party.
          function: a JAX function whose first argument is the weights.
          *inputs: trees of arrays, of shapes or of `Shared`. Only their shapes are read.
          public: the positions among `inputs` of those that all parties may know.
          announce: hears each stage, if there is anything to set up.
        """
        shapes = jax.tree.map(_shape_on_spu, numbers_as_arrays(inputs))
        leaves, structure = jax.tree.flatten(shapes)
        announce = announce or self.announce
        identity = key, structure, tuple(leaves), tuple(public)
        with self._turn:
            # Inserting it anew keeps the dictionary in order of last use.
            executable = self._executables.pop(identity, None) or self._set_up(function, shapes, public, announce)
            self._executables[identity] = executable
            if len(self._executables) > _PROGRAMS_KEPT:
                self._drop_oldest()
        return executable

    def wait(self, *executables: Executable, announce: Announce | None = None) -> None:
        """Returns once these are compiled and their weights shared. Only a caller that times its runs needs this."""
        if waiting := [each.program for each in executables if not each.program.is_compiled]:
            (announce or self.announce)("Compiling")
            for program in waiting:
                _ = program.text
        self.session.wait()

    def cost_since(self, before: Cost) -> Cost:
        """The bytes of all parties and the messages of the busiest, since `session.cost` was `before`. All must ask."""
        cost = Cost(self.session.cost.bytes - before.bytes, self.session.cost.messages - before.messages)
        if not self.session.is_in_cluster:
            return cost
        costs = [Cost(*each) for each in self.session.exchange(dataclasses.astuple(cost)).values()]
        return Cost(sum(each.bytes for each in costs), max(each.messages for each in costs))

    def _set_up(
        self, function: Callable[..., Any], shapes: tuple[Any, ...], public: Collection[int], announce: Announce
    ) -> Executable:
        try:
            return self._compile_and_share(function, shapes, public, announce)
        except UsageError as error:
            needs_wide = isinstance(error, RangeError) or isinstance(error.__cause__, RangeError)
            if not (self.may_widen and self.session.exchange(needs_wide)["owner"]):
                raise
        self.policy = self.policy.widened()
        return self._compile_and_share(function, shapes, public, announce)

    def _compile_and_share(
        self, function: Callable[..., Any], shapes: tuple[Any, ...], public: Collection[int], announce: Announce
    ) -> Executable:
        session = self.session
        announce("Tracing the model")
        with session.all_or_none():
            self._require_memory(None)
            if not self._arrays:
                session.expect(self._parameters)
            prepared = prepare(function, self._shapes, *shapes, policy=self.policy, public=public)
            self._require_memory(prepared.program.graph)
            public_arguments = [1 + position for position in public]
            program = session.compile(prepared.run, prepared.program.shared, *shapes, public=public_arguments)
        announce("Sharing the weights")
        return Executable(session, program, self._share(prepared.program))

    def _share(self, program: OptimizedProgram) -> dict[str, Shared]:
        new = [name for name in program.shared if name not in self._arrays or _is_closed_over(program, name)]
        handles = dict(zip(new, self.session.share_each(self._derive(program, new), "owner"), strict=True))
        self._arrays |= {name: handle for name, handle in handles.items() if not _is_closed_over(program, name)}
        return {name: handles.get(name) or self._arrays[name] for name in program.shared}

    def _derive(self, program: OptimizedProgram, names: list[str]) -> Iterator[np.ndarray | jax.ShapeDtypeStruct]:
        if "owner" in self.session.roles:
            # Even with no name to derive, this proves that the weights suit the program.
            yield from (array for _, array in program.derive(self._read_weights(), names))
        else:
            yield from (_shape_on_spu(program.shared[name]) for name in names)

    def _drop_oldest(self) -> None:
        del self._executables[next(iter(self._executables))]
        in_use = {name for executable in self._executables.values() for name in executable.weights}
        self._arrays = {name: array for name, array in self._arrays.items() if name in in_use}

    def _require_memory(self, graph: Graph | None) -> None:
        session = self.session
        try:
            held = psutil.Process(session.process.pid).memory_info().rss
        except psutil.NoSuchProcess:
            raise session.failure() from None
        memory.require(memory.needed(self._parameters, graph, session.settings, len(session.roles)), held)

    # Requests.

    @property
    def kinds(self) -> Mapping[str, Kind]:
        """The requests that `serve` takes part in."""
        return {}

    @property
    def subject(self) -> Any:
        """What jobs are checked against."""
        return self

    @property
    def description(self) -> dict[str, Any]:
        """What the parties must agree on, beside versions and the policy."""
        shapes = jax.tree_util.tree_leaves_with_path(jax.tree.map(_shape_on_spu, self._shapes))
        return {"the shapes of the weights": _digest(repr(shapes))}

    def agree_on_setup(self) -> None:
        """Makes sure that all parties have the same versions, policy and shapes of weights."""
        from mpc_approx import __version__

        facts = {f"the version of {name}": versions.installed(name) for name in ("spu", "jax")}
        facts |= {"the version of mpc-approx": __version__, "the policy": _digest(self.policy.to_json())}
        facts |= {"the network": repr(self.policy.network), "whether circuits may widen": repr(self.may_widen)}
        self.session.agree(facts | self.description)

    @contextlib.contextmanager
    def request(self, kind: str, job: Any) -> Iterator[None]:
        """For the client: announces a job, in whose block it makes the calls that the kind's `take_part` makes.

        Threads take turns. A `Refusal` harms nothing. Any other error in the block leaves a cluster's parties out of
        step, and so ends the session: check the request before.
        """
        if "client" not in self.session.roles:
            raise UsageError(f"Only the client makes requests. The {self.session.roles[0]} calls `serve`.")
        with self._turn:
            message = {"kind": kind, "job": dataclasses.asdict(job)}
            with self._ending_if_out_of_step():
                self._accept(self.session.exchange(message)["client"])
                yield

    def serve(self) -> int:
        """For the owner and the helper: takes part in each request until the client leaves. Returns how many."""
        if "client" in self.session.roles:
            raise UsageError("Only a cluster's owner and helper serve. The client makes requests.")
        served = 0
        while (message := self.session.exchange(None)["client"]) is not None:
            try:
                with self._ending_if_out_of_step():
                    kind, job = self._accept(message)
                    kind.take_part(self, job)
                served += 1
            except Refusal as refusal:
                self.on_refusal(refusal)
        return served

    def _accept(self, message: Any) -> tuple[Kind, Job]:
        with self.session.all_or_none():
            request = files.validate(_Request, json.dumps(message), "The client's request")
            require_choice("kind of request", request.kind, self.kinds)
            kind = self.kinds[request.kind]
            job = files.validate(kind.job_type, json.dumps(request.job), "The client's request")
            job.check(self.subject)
        return kind, job

    @contextlib.contextmanager
    def _ending_if_out_of_step(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.session.is_in_cluster and not isinstance(error, Refusal):
                self.session.abort()
            raise


@dataclass(frozen=True)
class _Request:
    kind: str
    job: dict[str, Any]


_MODEL_KINDS: dict[str, Kind] = {}


def request_kind(name: str, job_type: type[Job]) -> Callable[[TakePart], TakePart]:
    """Marks `take_part(shared_model, job)` as what the owner and the helper of any model do for such a request."""

    def register(take_part: TakePart) -> TakePart:
        _MODEL_KINDS[name] = Kind(job_type, take_part)
        return take_part

    return register


class SharedModel(SharedWeights):
    """What `load` returned, in a session. One of these serves generation, chat and every task."""

    def __init__(self, model: Model, *, policy: Policy | str | None = None, session: Session | None = None) -> None:
        self.model = model
        super().__init__(model.shapes, lambda: model.weights, policy=policy, session=session)

    @property
    def kinds(self) -> Mapping[str, Kind]:
        return _MODEL_KINDS

    @property
    def subject(self) -> Model:
        return self.model

    @property
    def description(self) -> dict[str, Any]:
        facts = {f"the version of {name}": versions.installed(name) for name in ("flax", "transformers")}
        return facts | {f"the model's {key}": value for key, value in self.model.description.items()}


def _shape_on_spu(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(array.shape), dtype_on_spu(array.dtype))


def _is_closed_over(program: OptimizedProgram, name: str) -> bool:
    """Whether the array comes from one that the function closes over. In another program, its name may mean another."""
    model = program.model
    if not model.closed_over:
        return False
    closed_over = {node.params["name"] for node in model.weight_nodes[-len(model.closed_over) :]}
    return any(node.op == "input" and node.params["name"] in closed_over for node in in_order([program.shared[name]]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
