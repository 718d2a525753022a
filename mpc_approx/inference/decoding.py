"""Generation as two pure JAX functions: one reads the prompt, and one makes each further token.

The key-value cache is kept right-aligned, and moves left at each step. The newest token then always has the last slot,
so one compiled step serves every position until the cache is full, and to the model the empty slots look like padding
on the left. A full cache grows by some slots, and gets another step.
"""

from __future__ import annotations

from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.inference import sampling
from mpc_approx.inference.constraints import Constraints, Text
from mpc_approx.inference.request import Job
from mpc_approx.inference.sampling import Noise
from mpc_approx.models import Model
from mpc_approx.models.backend import Cache, Weights
from mpc_approx.support.arrays import AnyArray

# Each size of cache takes a program, and each empty slot takes attention. With this many slots at a time, 500 new
# tokens take 11 sizes, and 9% of the slots that they attend to are empty.
_GROWTH = 48
_SMALLEST_DOUBLED = 64


def doubled_slots(model: Model, used: int) -> int:
    """The size of a cache that fills too fast to compile a program for every few slots."""
    power_of_two = 1 << (used - 1).bit_length()
    return min(max(power_of_two, _SMALLEST_DOUBLED), model.max_length)


class Past(NamedTuple):
    """What is kept of the tokens so far. Each array has the shape (batch, slots, ...)."""

    keys_and_values: list[Array]
    # None unless the constraints read the text.
    ids: AnyArray | None

    @property
    def slots(self) -> int:
        return self.keys_and_values[0].shape[1]

    def resized(self, slots: int) -> Past:
        """With empty slots dropped or added on the left."""

        def resize(x: Array) -> Array:
            surplus = x.shape[1] - slots
            if surplus >= 0:
                return x[:, surplus:]
            return jnp.pad(x, [(0, 0), (-surplus, 0)] + [(0, 0)] * (x.ndim - 2))

        return jax.tree.map(resize, self)


class State(TypedDict):
    """What one call leaves for the next. It stays shared, and only `token` is ever revealed."""

    token: Array
    # 1 for a text that has ended.
    ended: Array
    # Empty if no step follows.
    cache: Cache
    # The tokens in the cache's slots, if the constraints read them.
    ids: AnyArray | None


def past_of(state: State) -> Past:
    return Past(state["cache"].past, state["ids"])


def with_past(state: State, past: Past) -> State:
    return {**state, "cache": state["cache"]._replace(past=past.keys_and_values), "ids": past.ids}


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
        self.keeps_cache = job.tokens > 1

    def slots(self, made: int) -> int:
        """The size of the cache at the step that follows `made` new tokens."""
        rounded_up = -(-self.slots_used(made) // _GROWTH) * _GROWTH
        return min(rounded_up, self.slots_used(self.job.tokens - 1))

    def slots_used(self, made: int) -> int:
        """How many of those hold a token or a prompt's padding."""
        return self.job.past + self.model.writer.opening_length(self.job.length) + made

    @property
    def slots_before_prompt(self) -> int:
        return self.job.past

    def first(
        self, weights: Weights, ids: Array, mask: Array | None, noise: Noise | None, past: Past | None = None
    ) -> State:
        """Reads prompts that the model's layout has padded.

        Args:
          mask: what `first_mask` gives.
          past: what comes before each of the prompts, as a batch of one.
        """
        batch, backend = self.job.batch, self.model.backend
        seen_ids, seen, cache = self.model.writer.open(backend, weights, ids, mask)
        new_ids = seen_ids
        if past is not None:
            before = past.resized(self.slots_before_prompt)
            before = jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *x.shape[1:])), before)
            cache = Cache(before.keys_and_values, None)
            if mask is None:
                seen = np.ones((batch, before.slots + self.job.length), np.int32)
            if before.ids is not None:
                seen_ids = jnp.concatenate([before.ids, new_ids], 1)
        # A cumulative sum, as a product: SPU has no cheap prefix sums.
        slots, width = seen.shape[1], new_ids.shape[1]
        positions = seen @ np.triu(np.ones((slots, width), np.int32), 1 - (slots - width))
        logits, cache = backend.decode(weights, new_ids, seen, positions, cache)
        text = Text(seen_ids, seen, positions[:, -1:] + 1, np.zeros((batch, 1), np.int32))
        state = self._advance(logits, cache, text, noise, ended=None)
        return with_past(state, past_of(state).resized(self.slots(1)))

    def step(self, weights: Weights, state: State, place: Place, noise: Noise | None) -> State:
        newest, past = state["token"][:, None], past_of(state).resized(place.mask.shape[1] - 1)
        cache = state["cache"]._replace(past=past.keys_and_values)
        logits, cache = self.model.backend.decode(weights, newest, place.mask, place.position, cache)
        ids = newest if past.ids is None else jnp.concatenate([past.ids, newest], 1)
        return self._advance(
            logits, cache, Text(ids, place.mask, place.position + 1, place.made), noise, state["ended"]
        )

    def first_mask(self, prompt_mask: np.ndarray, past_mask: np.ndarray | None = None) -> np.ndarray | None:
        """Which slots hold tokens once the prompts are read, or None if the job is not padded."""
        if not self.job.padded:
            return None
        return self._after_past(prompt_mask, past_mask, self.slots_before_prompt + self.job.length)

    def place(self, prompt_lengths: np.ndarray, made: int, past_mask: np.ndarray | None = None) -> Place:
        """The place of the step that follows `made` new tokens. `past_mask` is as in a `Request`."""
        opening_length = self.model.writer.opening_length
        width = opening_length(self.job.length)
        padding = np.array([[width - opening_length(length)] for length in prompt_lengths])
        mask = self._after_past(np.arange(width + made) >= padding, past_mask, self.slots(made))
        lengths = mask.sum(1, keepdims=True, dtype=np.int32)
        return Place(mask, lengths - 1, np.full_like(lengths, made))

    def _after_past(self, mask: np.ndarray, past_mask: np.ndarray | None, slots: int) -> np.ndarray:
        """A mask of `slots` slots: the empty ones, those of the past, and then `mask`."""
        whole = np.zeros((len(mask), slots), np.int32)
        start = slots - mask.shape[1]
        whole[:, start - self.job.past : start] = 1 if past_mask is None else past_mask
        whole[:, start:] = mask
        return whole

    def noise(self, temperature: float, random: np.random.Generator, top_p: float = 1.0) -> Noise | None:
        return sampling.draw(self.job, self.model.vocab_size, temperature, top_p, random)

    def choose(self, logits: Array, text: Text, noise: Noise | None) -> Array:
        """The next token of each text, from logits of the shape (texts, vocabulary)."""
        scores = self.constraints.adjust(logits.astype(np.float32), text)
        return self.constraints.force(sampling.choose(scores, self.job.top_k, noise), text, self.job.tokens)

    def is_end(self, token: Array) -> Array:
        """1 for each of these tokens that ends a text."""
        ends = list(dict.fromkeys(self.constraints.eos_token_id))
        return (token[:, None] == np.array(ends or [-1], np.int32)).sum(-1, dtype=np.int32)

    def _advance(self, logits: Array, cache: Cache, text: Text, noise: Noise | None, ended: Array | None) -> State:
        token = self.choose(logits[:, -1], text, noise)
        # After its end a text repeats the end token, so the work, and what is revealed, say nothing more.
        if ended is not None and self.constraints.eos_token_id:
            token = token + ended * (self.constraints.eos_token_id[0] - token)
        ended = self.is_end(token)
        if not self.keeps_cache:
            return State(token=token, ended=ended, cache=Cache([], None), ids=None)
        return State(token=token, ended=ended, cache=cache, ids=text.ids if self.constraints.reads_text else None)
