"""A decoder's two functions as programs: for a shared model, or for an SPU device of the user's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from mpc_approx.compiler.prepare import PreparedFunction, prepare
from mpc_approx.errors import UsageError
from mpc_approx.inference.constraints import require_supported
from mpc_approx.inference.decoding import Decoder, Place, State
from mpc_approx.inference.request import Job
from mpc_approx.inference.shared import Announce, Executable, SharedModel
from mpc_approx.models import Model
from mpc_approx.models.backend import Weights
from mpc_approx.policy.rules import Policy
from mpc_approx.support.arrays import shapes_of


def _first_inputs(decoder: Decoder) -> tuple[Any, ...]:
    job = decoder.job
    ids = jax.ShapeDtypeStruct((job.batch, job.length), np.int32)
    return ids, ids if job.padded else None, shapes_of(decoder.noise(1, np.random.default_rng(0)))


def _step_inputs(decoder: Decoder, state: State) -> tuple[Any, ...]:
    place = decoder.place(np.ones(decoder.job.batch, np.int32), 1)
    return state, *shapes_of((place, decoder.noise(1, np.random.default_rng(0))))


def _public_step_inputs(decoder: Decoder) -> list[int]:
    return [] if decoder.hides_places else [1]


class Executables(NamedTuple):
    first: Executable
    # None for a job of one token.
    step: Executable | None


def set_up(shared: SharedModel, decoder: Decoder, announce: Announce) -> Executables:
    """Compiles the job's programs and shares their weights, unless `shared` still has them."""
    shape = dataclasses.replace(decoder.job, streamed=False, stop_early=False)
    first = shared.executable((shape, "first"), decoder.first, *_first_inputs(decoder), announce=announce)
    step = None
    if decoder.job.tokens > 1:
        inputs, public = _step_inputs(decoder, first.result), _public_step_inputs(decoder)
        step = shared.executable((shape, "step"), decoder.step, *inputs, public=public, announce=announce)
    shared.wait(*filter(None, (first, step)), announce=announce)
    return Executables(first, step)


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
    first = prepare(decoder.first, model.shapes, *_first_inputs(decoder), policy=policy)
    step = None
    if tokens > 1:
        inputs, public = _step_inputs(decoder, first.result), _public_step_inputs(decoder)
        step = _Call(prepare(decoder.step, model.shapes, *inputs, policy=policy, public=public).run, inputs)
    places = [decoder.place(np.full(batch, length), made) for made in range(1, tokens)]
    return PreparedGeneration(places, _Call(first.run, _first_inputs(decoder)), step)
