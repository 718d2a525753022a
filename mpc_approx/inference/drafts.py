"""The client's guesses at the next tokens, made in the clear. Their quality decides the speed, and never the text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from mpc_approx.errors import UsageError
from mpc_approx.inference.decoding import Decoder
from mpc_approx.inference.request import Job, require_decoder
from mpc_approx.inference.sampling import Noise
from mpc_approx.models import Model, load

# Takes the text so far, and the noise with which each of the next tokens will be sampled. Guesses at most as many.
Guess = Callable[[list[int], Sequence[Noise | None]], list[int]]

FROM_PROMPT = "prompt"
_LONGEST_MATCH = 3


def open_draft(draft: str | Path | Model, model: Model, job: Job, guesses: int) -> Guess:
    if draft == FROM_PROMPT:
        return from_prompt
    return _FromModel(draft if isinstance(draft, Model) else load(draft), model, job, guesses)


def no_guesses(_text: list[int], _noises: Sequence[Noise | None]) -> list[int]:
    """Stands in for the client's draft at the other parties."""
    return []


def from_prompt(text: list[int], noises: Sequence[Noise | None]) -> list[int]:
    """What followed the text's last few tokens when they last occurred."""
    for size in range(_LONGEST_MATCH, 0, -1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return np.resize(text[end:], len(noises)).tolist()
    return []


class _FromModel:
    """Generates with a public model. It samples with the same noise, so that it tends to draw the same tokens.

    The text is padded to one length, so that the time that this takes does not tell how many guesses have held.
    """

    def __init__(self, draft: Model, model: Model, job: Job, guesses: int) -> None:
        require_decoder(draft)
        if draft.vocab_size != model.vocab_size or draft.tokenizer.get_vocab() != model.tokenizer.get_vocab():
            raise UsageError(
                f"The draft {draft.name} has other tokens than {model.name}. Choose one with the same tokenizer."
            )
        length = min(job.past + job.length + job.tokens, draft.max_length - guesses)
        self._decoder = Decoder(draft, replace(job, length=length, tokens=guesses, past=0, padded=True))
        # Its last guess is not the text's last token.
        self._decoder.constraints = replace(self._decoder.constraints, forced_eos_token_id=())
        self._weights = jax.device_put(draft.weights)
        self._first, self._step = jax.jit(self._decoder.first), jax.jit(self._decoder.step)
        # A draft that cannot run should fail now, while no other party waits.
        self([0], [self._decoder.noise(1, np.random.default_rng(0))] * guesses)

    def __call__(self, text: list[int], noises: Sequence[Noise | None]) -> list[int]:
        decoder, length = self._decoder, self._decoder.job.length
        ids, mask = decoder.model.writer.pad_prompts([np.array(text[-length:])], length)
        state = self._first(self._weights, ids, mask, noises[0])
        guesses = [int(state["token"][0])]
        for noise in noises[1:]:
            state = self._step(self._weights, state, decoder.place(mask.sum(1), len(guesses)), noise)
            guesses.append(int(state["token"][0]))
        return guesses
