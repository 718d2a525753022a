"""Generation as two pure JAX functions: one reads the prompt, and one makes each further token.

The key-value cache is kept right-aligned, and moves left at each step. The newest token then always has the last slot,
so one compiled step serves every position, and to the model the empty slots look like padding on the left.
"""

from __future__ import annotations

from typing import NamedTuple, TypedDict

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.inference import sampling
from mpc_approx.inference.constraints import Constraints, Text
from mpc_approx.inference.request import Job
from mpc_approx.inference.sampling import Noise
from mpc_approx.models import Model
from mpc_approx.models.backend import Cache, Weights


class State(TypedDict):
    """What one call leaves for the next. It stays shared, and only `token` is ever revealed."""

    token: Array
    # 1 for a text that has ended.
    ended: Array
    # Empty if no step follows.
    cache: Cache
    # The tokens in the cache's slots, if the constraints read them.
    ids: Array | None


class Place(NamedTuple):
    """Where a step stands. It is secret if it would tell a prompt's length."""

    # Which slots hold tokens.
    mask: np.ndarray
    # Each of the shape (batch, 1): the newest token's position, and how many tokens have been made.
    position: np.ndarray
    made: np.ndarray


class Decoder:
    """The functions for one job on one model, of either layout and from either framework."""

    def __init__(self, model: Model, job: Job) -> None:
        self.model, self.job, self.constraints = model, job, Constraints.of(model)
        self.hides_places = job.padded and model.writer.continues_prompt
        # How many tokens the decoder sees at the last step.
        self._slots = model.writer.opening_length(job.length) + job.tokens - 1

    def first(self, weights: Weights, ids: Array, mask: Array | None, noise: Noise | None) -> State:
        """Reads prompts that the model's layout has padded. `mask` is None if the job is not padded."""
        opening = self.model.writer.open(self.model.backend, weights, ids, mask)
        width = opening.ids.shape[1]
        # A cumulative sum, as a product: SPU has no cheap prefix sums.
        positions = opening.mask @ np.triu(np.ones((width, width), np.int32), 1)
        logits, cache = self.model.backend.decode(weights, opening.ids, opening.mask, positions, opening.cache)
        text = Text(opening.ids, opening.mask, positions[:, -1:] + 1, np.zeros((self.job.batch, 1), np.int32))
        return self._advance(logits, cache, text, noise, ended=None)

    def step(self, weights: Weights, state: State, place: Place, noise: Noise | None) -> State:
        newest = state["token"][:, None]
        logits, cache = self.model.backend.decode(weights, newest, place.mask, place.position, state["cache"])
        ids = newest if state["ids"] is None else jnp.concatenate([state["ids"], newest], 1)
        return self._advance(
            logits, cache, Text(ids, place.mask, place.position + 1, place.made), noise, state["ended"]
        )

    def place(self, prompt_lengths: np.ndarray, made: int) -> Place:
        """The place of the step that follows `made` new tokens."""
        lengths = np.array([[self.model.writer.opening_length(length) + made] for length in prompt_lengths], np.int32)
        mask = np.arange(self._slots) >= self._slots - lengths
        return Place(mask.astype(np.int32), lengths - 1, np.full_like(lengths, made))

    def noise(self, temperature: float, random: np.random.Generator, top_p: float = 1.0) -> Noise | None:
        return sampling.draw(self.job, self.model.vocab_size, temperature, top_p, random)

    def _advance(self, logits: Array, cache: Cache, text: Text, noise: Noise | None, ended: Array | None) -> State:
        scores = self.constraints.adjust(logits[:, -1].astype(np.float32), text)
        token = self.constraints.force(sampling.choose(scores, self.job.top_k, noise), text, self.job.tokens)
        # After its end a text repeats the end token, so the work, and what is revealed, say nothing more.
        ends = list(dict.fromkeys(self.constraints.eos_token_id))
        if ended is not None and ends:
            token = token + ended * (ends[0] - token)
        ended = (token[:, None] == np.array(ends or [-1], np.int32)).sum(-1, dtype=np.int32)
        if self.job.tokens == 1:
            return State(token=token, ended=ended, cache=Cache([], None), ids=None)
        cache = cache._replace(past=[self._leaving_last_slot(x) for x in cache.past])
        ids = self._leaving_last_slot(text.ids) if self.constraints.reads_text else None
        return State(token=token, ended=ended, cache=cache, ids=ids)

    def _leaving_last_slot(self, x: Array) -> Array:
        """Drops or adds empty slots on the left, so that the next token will fill the last one."""
        surplus = x.shape[1] - (self._slots - 1)
        if surplus > 0:
            return x[:, surplus:]
        return jnp.pad(x, [(0, 0), (-surplus, 0)] + [(0, 0)] * (x.ndim - 2))
