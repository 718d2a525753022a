"""Generation as two pure JAX functions: one reads the prompt, and one makes each further token.

The key-value cache is kept right-aligned, and moves left at each step. The newest token then always has the last slot,
so one compiled step serves every position.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx.errors import UsageError
from mpc_approx.models.model import MAX_BATCH, Model

MAX_TOP_K = 256


@dataclass(frozen=True)
class Job:
    """All that the parties other than the client learn about a request."""

    batch: int
    length: int
    tokens: int
    # Whether a secret mask hides the prompts' true lengths.
    padded: bool = False
    sampled: bool = False
    top_k: int = 0
    # Whether the client gets each token at once, and whether it then says if all texts have ended.
    streamed: bool = False
    stop_early: bool = False

    def check(self, model: Model) -> None:
        if not model.generates:
            raise UsageError(
                f"{model.name} does not generate text. Choose a causal or an encoder-decoder language model."
            )
        if not 1 <= self.batch <= MAX_BATCH or self.length < 1:
            raise UsageError(f"Give from 1 to {MAX_BATCH} prompts at a time.")
        if self.tokens < 1:
            raise UsageError(f"The number of new tokens must be at least 1, not {self.tokens}.")
        if not 0 <= self.top_k <= min(MAX_TOP_K, model.config.vocab_size):
            raise UsageError(f"top_k must be from 1 to {min(MAX_TOP_K, model.config.vocab_size)}, or 0 for no limit.")
        needed = max(self.length, self.tokens) if model.config.is_encoder_decoder else self.length + self.tokens
        if needed > model.max_length:
            raise UsageError(
                f"The prompt is too long: {self.length} tokens and {self.tokens} new ones exceed the model's "
                f"{model.max_length} positions. Shorten the prompt, or ask for fewer tokens."
            )


def end_tokens(model: Model) -> list[int]:
    ids = model.config.eos_token_id
    return [] if ids is None else np.atleast_1d(ids).tolist()


class Decoder:
    def __init__(self, model: Model, job: Job) -> None:
        self.model, self.job, self._encodes = model, job, model.config.is_encoder_decoder
        # How many tokens the decoder has seen after the first call, and how many it sees at the last step.
        self._start = 1 if self._encodes else job.length
        self._slots = self._start + job.tokens - 1
        self.hides_places = job.padded and not self._encodes

    def first(self, weights: Any, ids: Any, mask: Any, noise: Any) -> dict[str, Any]:
        """Reads prompts that are padded on the left, or for an encoder on the right. `mask` is None if none is."""
        mask, context = np.ones(ids.shape, np.int32) if mask is None else mask, None
        if self._encodes:
            hidden = self.model(weights, ids, mask, method="encode", return_dict=True)[0]
            context = hidden, (mask if self.job.padded else None), dict[str, Any]()
            ids = np.full((self.job.batch, 1), self.model.config.decoder_start_token_id, np.int32)
            mask = np.ones_like(ids)
        # A cumulative sum, as a product: SPU has no cheap prefix sums.
        before = mask @ np.triu(np.ones((self._start, self._start), np.int32), 1)
        empty = self._cache(None, self._start) if self.job.tokens > 1 else None
        logits, cache = self._forward(weights, ids, mask, before, empty, context)
        state = self._pick(logits, noise, None)
        if self.job.tokens > 1:
            room = [(0, 0), (self._slots - 1 - self._start, 0)]
            state |= {"past": [jnp.pad(x, room + [(0, 0)] * (x.ndim - 2)) for x in cache], "context": context}
        return state

    def step(self, weights: Any, state: dict[str, Any], place: tuple[Any, Any], noise: Any) -> dict[str, Any]:
        cache = self._cache(state["past"], self._slots)
        logits, cache = self._forward(weights, state["token"][:, None], *place, cache, state["context"])
        return self._pick(logits, noise, state["ended"]) | {
            "past": [x[:, 1:] for x in cache],
            "context": state["context"],
        }

    def place(self, lengths: np.ndarray, made: int) -> tuple[np.ndarray, np.ndarray]:
        """Which slots hold tokens, and the newest token's position, once `made` tokens have been made."""
        seen = (np.ones_like(lengths) if self._encodes else lengths)[:, None] + made
        return (np.arange(self._slots) >= self._slots - seen).astype(np.int32), (seen - 1).astype(np.int32)

    def noise(self, temperature: float, random: np.random.Generator) -> np.ndarray | None:
        """The argmax of logits plus this is a sample (the Gumbel-max trick). The client draws it, and it is secret."""
        shape = self.job.batch, self.job.top_k or self.model.config.vocab_size
        return (temperature * random.gumbel(size=shape)).astype(np.float32) if self.job.sampled else None

    def _forward(
        self, weights: Any, ids: Any, mask: Any, positions: Any, cache: Any, context: Any
    ) -> tuple[Any, list[Any]]:
        options: dict[str, Any] = {"past_key_values": cache, "return_dict": True, "positions": self._slots}
        prefix = "decoder_" if self._encodes else ""
        if self.model.accepts(prefix + "position_ids"):
            options[prefix + "position_ids"] = positions
        options[prefix + "attention_mask"] = mask
        if self._encodes:
            options |= {"method": "decode", "encoder_outputs": context[:1], "encoder_attention_mask": context[1]}
        with nn.intercept_methods(functools.partial(self._project_once, context)):
            output = self.model(weights, ids, **options)
        return output.logits[:, -1].astype(np.float32), [
            x for x in jax.tree.leaves(cache and output.past_key_values) if x.ndim
        ]

    def _project_once(self, context: Any, call: Any, args: Any, kwargs: Any, site: Any) -> Any:
        """Keeps cross-attention's keys and values in the context. Flax models would compute them again at each step."""
        if not (context and isinstance(site.module, nn.Dense) and args and args[0] is context[0]):
            return call(*args, **kwargs)
        kept, path = context[2], "/".join(site.module.path)
        if path not in kept:
            kept[path] = call(*args, **kwargs)
        return kept[path].astype(self.model.dtype)

    def _cache(self, past: list[Any] | None, slots: int) -> Any:
        """The cache as transformers wants it: empty, or `past` and one free slot."""
        leaves, structure = jax.tree.flatten(_cache_layout(self.model))
        given = iter(past or ())

        def fill(like: Any) -> Any:
            if not like.ndim:
                return jnp.asarray(slots - 1 if past else 0, like.dtype)
            free = jnp.zeros((self.job.batch, 1 if past else slots, *like.shape[2:]), like.dtype)
            return jnp.concatenate([next(given).astype(like.dtype), free], 1) if past else free

        return structure.unflatten(map(fill, leaves))

    def _pick(self, logits: Any, noise: Any, ended: Any) -> dict[str, Any]:
        if noise is None:
            token = jnp.argmax(logits, -1)
        elif not self.job.top_k:
            token = jnp.argmax(logits + noise, -1)
        else:
            values, candidates = jax.lax.top_k(logits, self.job.top_k)
            token = jnp.take_along_axis(candidates, jnp.argmax(values + noise, -1)[:, None], -1)[:, 0]
        # After its end a text repeats the end token, so the work, and what is revealed, say nothing more.
        ends = end_tokens(self.model)
        token = token if ended is None or not ends else token + ended * (ends[0] - token)
        return {"token": token, "ended": (token[:, None] == np.array(ends or [-1], np.int32)).sum(-1, dtype=np.int32)}


@functools.lru_cache(maxsize=8)
def _cache_layout(model: Model) -> Any:
    hidden = [(np.zeros((1, 1, model.config.hidden_size), np.float32),)] if model.config.is_encoder_decoder else []
    return jax.eval_shape(lambda: model.flax.init_cache(1, 1, *hidden))
