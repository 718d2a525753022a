"""All that differs between an encoder, a decoder and an encoder-decoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax import Array

from mpc_approx.models.backend import Backend, Cache, Encoded, Weights

# A model's arguments, by transformers' names for them.
Inputs = dict[str, np.ndarray]


class Padded(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray


class Opening(NamedTuple):
    """What the decoder is given before it makes its first token."""

    ids: Array | np.ndarray
    mask: Array | np.ndarray
    cache: Cache


def pad(rows: Sequence[np.ndarray], length: int, *, left: bool = False) -> Padded:
    ids, mask = np.zeros((2, len(rows), length), np.int32)
    for i, row in enumerate(rows):
        place = slice(length - len(row), length) if left else slice(len(row))
        ids[i, place], mask[i, place] = row, 1
    return Padded(ids, mask)


class Encoder:
    """Reads its input in one pass, and writes no text."""

    written = "input_ids"

    def scoring_inputs(self, rows: Padded) -> Inputs:
        return {"input_ids": rows.ids, "attention_mask": rows.mask}

    def first_decoder_inputs(self, batch: int) -> Inputs:
        """What it takes beside its main input to give its first logits."""
        return {}


class Decoder(Encoder):
    """Writes on where the prompt ends."""

    # Whether the decoder's text starts with the prompt, so that its positions tell the prompt's length.
    continues_prompt = True

    def scoring_inputs(self, rows: Padded) -> Inputs:
        return {"input_ids": rows.ids}  # Padding on the right never reaches the tokens before it.

    def continuation_inputs(self, prompts: Sequence[np.ndarray], tokens: int) -> Inputs:
        return self.scoring_inputs(pad(prompts, max(map(len, prompts)) + tokens))

    def opening_length(self, prompt_length: int) -> int:
        """How many tokens the decoder's text has before the first new one."""
        return prompt_length

    def positions_needed(self, prompt_length: int, tokens: int) -> int:
        return prompt_length + tokens

    def pad_prompts(self, prompts: Sequence[np.ndarray], length: int) -> Padded:
        return pad(prompts, length, left=True)

    def open(self, backend: Backend, weights: Weights, ids: Array, mask: Array | None) -> Opening:
        """Starts generation from padded prompts. `mask` is None if none of them is padded."""
        return Opening(ids, np.ones(ids.shape, np.int32) if mask is None else mask, Cache([], None))


@dataclass(frozen=True)
class EncoderDecoder(Decoder):
    """Reads the prompt with one stack, and writes a text of its own with another."""

    start_token: int
    written = "decoder_input_ids"
    continues_prompt = False

    def scoring_inputs(self, rows: Padded) -> Inputs:
        shifted = np.pad(rows.ids[:, :-1], ((0, 0), (1, 0)), constant_values=self.start_token)
        return {"input_ids": rows.ids, "attention_mask": rows.mask, self.written: shifted}

    def first_decoder_inputs(self, batch: int) -> Inputs:
        return {self.written: np.full((batch, 1), self.start_token, np.int32)}

    def continuation_inputs(self, prompts: Sequence[np.ndarray], tokens: int) -> Inputs:
        start = self.first_decoder_inputs(len(prompts))[self.written]
        inputs = self.scoring_inputs(pad(prompts, max(map(len, prompts))))
        return inputs | {self.written: np.pad(start, ((0, 0), (0, tokens)))}

    def opening_length(self, prompt_length: int) -> int:
        return 1

    def positions_needed(self, prompt_length: int, tokens: int) -> int:
        return max(prompt_length, 1 + tokens)

    def pad_prompts(self, prompts: Sequence[np.ndarray], length: int) -> Padded:
        return pad(prompts, length)

    def open(self, backend: Backend, weights: Weights, ids: Array, mask: Array | None) -> Opening:
        hidden = backend.encode(weights, ids, np.ones(ids.shape, np.int32) if mask is None else mask)
        start = self.first_decoder_inputs(ids.shape[0])[self.written]
        return Opening(start, np.ones_like(start), Cache([], Encoded(hidden, mask, {})))
