"""A decoder's two functions as programs: for a shared model, or for an SPU device of the user's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mpc_approx.compiler.prepare import PreparedFunction, prepare
from mpc_approx.errors import UsageError
from mpc_approx.inference.constraints import require_supported
from mpc_approx.inference.decoding import Decoder, Past, Place, State, past_of, with_past
from mpc_approx.inference.request import Job
from mpc_approx.inference.shared import Announce, Executable, SharedModel
from mpc_approx.models import Model
from mpc_approx.models.backend import Weights
from mpc_approx.policy.rules import Policy
from mpc_approx.runtime.session import Session
from mpc_approx.support.arrays import shapes_of


def _first_inputs(decoder: Decoder) -> tuple[Any, ...]:
    ids = np.ones((decoder.job.batch, decoder.job.length), np.int32)
    return shapes_of((ids, decoder.first_mask(ids), decoder.noise(1, np.random.default_rng(0))))


def _step_inputs(decoder: Decoder, state: State, made: int) -> tuple[Any, ...]:
    """The shapes for the step after `made` tokens, from those of any state."""
    place = decoder.place(np.ones(decoder.job.batch, np.int32), made)
    past = jax.eval_shape(lambda past: past.resized(decoder.slots(made)), past_of(state))
    return with_past(state, past), *shapes_of((place, decoder.noise(1, np.random.default_rng(0))))


def _public_step_inputs(decoder: Decoder) -> list[int]:
    return [] if decoder.hides_places else [1]


def first_executable(shared: SharedModel, decoder: Decoder, past: Past | None, announce: Announce) -> Executable:
    """Starts to compile the program and to share its weights, unless `shared` still has them."""
    key = "first", program_key(decoder), decoder.slots_before_prompt, decoder.slots(1)
    return shared.executable(key, decoder.first, *_first_inputs(decoder), past, announce=announce)


def step_executable(shared: SharedModel, decoder: Decoder, state: State, made: int, announce: Announce) -> Executable:
    """The same for the step after `made` tokens. `state` has the shapes that the first program returns."""
    inputs, public = _step_inputs(decoder, state, made), _public_step_inputs(decoder)
    return shared.executable(("step", program_key(decoder)), decoder.step, *inputs, public=public, announce=announce)


def program_key(decoder: Decoder) -> Hashable:
    """What shapes a job's programs beside their inputs, so that jobs of other lengths can use the same ones."""
    tokens = decoder.job.tokens if decoder.constraints.forced_eos_token_id else 0
    job = dataclasses.replace(decoder.job, length=0, past=0, tokens=tokens, streamed=False, stop_early=False)
    return job, decoder.keeps_cache


def resize_shared(session: Session, past: Past, slots: int) -> Past:
    """Resizes a shared cache. This sends nothing, and keeps the model's programs down to one for each size."""
    if past.slots == slots:
        return past
    return session.run(session.compile(lambda past: past.resized(slots), past), past)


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
    # By the size of the cache.
    _steps: dict[int, _Call]

    def derive(self, weights: Weights) -> dict[str, np.ndarray]:
        """For the owner: the arrays to share, which serve both `first` and `step`."""
        shared: dict[str, np.ndarray] = {}
        for call in self._first, *self._steps.values():
            program = call.function.program(*call.input_shapes)
            shared.update(program.derive(weights, [name for name in program.shared if name not in shared]))
        return shared

    def first(self, shared: Mapping[str, jax.Array], ids: jax.Array) -> State:
        """Reads the prompts. The new tokens are the result's `["token"]`, and nothing else in it should be revealed."""
        return self._first.function(shared, ids, None, None)

    def step(self, shared: Mapping[str, jax.Array], state: State, place: Place) -> State:
        if not self._steps:
            raise UsageError("This generation was prepared for one token, so it has no step. Ask for more tokens.")
        slots = place.mask.shape[1]
        return self._steps[slots].function(shared, with_past(state, past_of(state).resized(slots)), place, None)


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
    steps, public = {}, _public_step_inputs(decoder)
    for slots, made in {decoder.slots(made): made for made in range(1, tokens)}.items():
        inputs = _step_inputs(decoder, first.result, made)
        steps[slots] = _Call(prepare(decoder.step, model.shapes, *inputs, policy=policy, public=public).run, inputs)
    places = [decoder.place(np.full(batch, length), made) for made in range(1, tokens)]
    return PreparedGeneration(places, _Call(first.run, _first_inputs(decoder)), steps)
