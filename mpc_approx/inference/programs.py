"""Turns a decoder's two functions into programs for SPU, and shares the weights that they take."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import psutil

from mpc_approx.compiler.graph import Graph
from mpc_approx.compiler.prepare import Prepared, PreparedFunction, prepare
from mpc_approx.errors import UsageError
from mpc_approx.inference.constraints import require_supported
from mpc_approx.inference.decoding import Decoder, Place, State
from mpc_approx.inference.request import Job
from mpc_approx.models import Model
from mpc_approx.models.backend import Weights
from mpc_approx.policy.rules import Policy, as_policy
from mpc_approx.runtime import memory
from mpc_approx.runtime.compilation import SpuProgram
from mpc_approx.runtime.session import Session, Shared
from mpc_approx.support.arrays import shapes_of

# Each shape of job holds a few MiB of programs. One that was dropped is traced again, and found in the cache on disk.
_SHAPES_KEPT = 32


def _first_inputs(decoder: Decoder) -> tuple[Any, ...]:
    job = decoder.job
    ids = jax.ShapeDtypeStruct((job.batch, job.length), np.int32)
    return ids, ids if job.padded else None, shapes_of(decoder.noise(1, np.random.default_rng(0)))


def _step_inputs(decoder: Decoder, first: Prepared) -> tuple[Any, ...]:
    place = decoder.place(np.ones(decoder.job.batch, np.int32), 1)
    return first.result, *shapes_of((place, decoder.noise(1, np.random.default_rng(0))))


def _prepare_first(decoder: Decoder, policy: Policy) -> Prepared:
    return prepare(decoder.first, decoder.model.shapes, *_first_inputs(decoder), policy=policy)


def _prepare_step(decoder: Decoder, policy: Policy, first: Prepared) -> Prepared:
    public = [] if decoder.hides_places else [1]
    return prepare(decoder.step, decoder.model.shapes, *_step_inputs(decoder, first), policy=policy, public=public)


@dataclass(frozen=True)
class Executable:
    """A compiled program, with the shared weights that it takes first."""

    program: SpuProgram
    weights: dict[str, Shared]


@dataclass(frozen=True)
class Executables:
    first: Executable
    # None for a job of one token.
    step: Executable | None


class SharedModel:
    """A model in a session. Each of its weights is shared once, and the latest shapes of job stay compiled."""

    def __init__(self, model: Model, policy: Policy, session: Session) -> None:
        self._model, self._policy, self._session = model, policy, session
        self._weights: dict[str, Shared] = {}
        self._executables: dict[Job, Executables] = {}

    def executables(self, decoder: Decoder, announce: Callable[[str], None]) -> Executables:
        shape = dataclasses.replace(decoder.job, streamed=False, stop_early=False)
        # Inserting it anew keeps the dictionary in order of last use.
        self._executables[shape] = self._executables.pop(shape, None) or self._set_up(decoder, announce)
        if len(self._executables) > _SHAPES_KEPT:
            del self._executables[next(iter(self._executables))]
        return self._executables[shape]

    def _set_up(self, decoder: Decoder, announce: Callable[[str], None]) -> Executables:
        """Compiling and sharing both return before they are done, so they overlap with each other and with tracing."""
        session = self._session
        announce("Tracing the model")
        self._require_memory(None)
        session.expect(self._model.parameters)
        prepared = _prepare_first(decoder, self._policy)
        self._require_memory(prepared.program.graph)
        program = session.compile(prepared.run, prepared.program.shared, *_first_inputs(decoder))
        announce("Sharing the weights")
        first, step = Executable(program, self._share(prepared)), None

        if decoder.job.tokens > 1:
            state, place, noise = _step_inputs(decoder, prepared)
            prepared = _prepare_step(decoder, self._policy, prepared)
            place = jax.tree.map(lambda x: Shared("", x.shape, x.dtype, not decoder.hides_places), place)
            program = session.compile(prepared.run, prepared.program.shared, state, place, noise)
            step = Executable(program, self._share(prepared))
        announce("Compiling")
        for executable in filter(None, (first, step)):
            _ = executable.program.text  # Waits for the compiler.
        announce("Sharing the weights")
        session.wait()
        return Executables(first, step)

    def _share(self, prepared: Prepared) -> dict[str, Shared]:
        needed = prepared.program.shared
        new = {name: node for name, node in needed.items() if name not in self._weights}
        arrays: Iterable[np.ndarray | jax.ShapeDtypeStruct]
        if "owner" in self._session.roles and new:
            arrays = (array for _, array in prepared.program.derive(self._model.weights, new))
        else:
            arrays = (jax.ShapeDtypeStruct(node.shape, node.dtype) for node in new.values())
        self._weights.update(zip(new, self._session.share_each(arrays, "owner"), strict=True))
        return {name: self._weights[name] for name in needed}

    def _require_memory(self, graph: Graph | None) -> None:
        session = self._session
        held = psutil.Process(session.process.pid).memory_info().rss
        memory.require(memory.needed(self._model.parameters, graph, session.settings, len(session.roles)), held)


@dataclass(frozen=True)
class _Call:
    function: PreparedFunction
    input_shapes: tuple[Any, ...]


@dataclass(frozen=True)
class PreparedGeneration:
    """Greedy generation as JAX functions for any SPU device. It holds no weight, and can be pickled.

    Attributes:
      places: the public input of each step after the first token.
    """

    places: list[Place]
    _first: _Call
    _step: _Call | None

    def derive(self, weights: Weights) -> dict[str, np.ndarray]:
        """For the owner: the arrays to share, which serve both `first` and `step`."""
        shared: dict[str, np.ndarray] = {}
        for call in filter(None, (self._first, self._step)):
            program = call.function.program(*call.input_shapes)
            shared.update(program.derive(weights, [name for name in program.shared if name not in shared]))
        return shared

    def first(self, shared: Mapping[str, jax.Array], ids: jax.Array) -> State:
        """Reads the prompts. The new tokens are the result's `["token"]`, and nothing else in it should be revealed."""
        return self._first.function(shared, ids, None, None)

    def step(self, shared: Mapping[str, jax.Array], state: State, place: Place) -> State:
        if self._step is None:
            raise UsageError("This generation was prepared for one token, so it has no step. Ask for more tokens.")
        return self._step.function(shared, state, place, None)


def prepare_generation(
    model: Model,
    length: int,
    tokens: int,
    *,
    batch: int = 1,
    policy: Policy | str | None = None,
    ignore: Collection[str] = (),
) -> PreparedGeneration:
    """Prepares greedy generation for an SPU device of your own, such as SecretFlow's. It reads no weights.

    Args:
      model: what `load` returned.
      length, batch: the shape of the prompts' token ids, which are not padded.
      tokens: how many tokens to make.
      policy, ignore: as for `generate`.
    """
    job = Job(batch, length, tokens)
    job.check(model)
    require_supported(model, sampled=False, ignore=ignore)
    decoder = Decoder(model, job)
    first = _prepare_first(decoder, as_policy(policy))
    step = None
    if tokens > 1:
        step = _Call(_prepare_step(decoder, as_policy(policy), first).run, _step_inputs(decoder, first))
    places = [decoder.place(np.full(batch, length), made) for made in range(1, tokens)]
    return PreparedGeneration(places, _Call(first.run, _first_inputs(decoder)), step)
