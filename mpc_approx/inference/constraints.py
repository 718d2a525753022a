"""What generation_config.json demands of a text, applied to secret logits as transformers applies it in the clear."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.errors import UsageError, require_choice
from mpc_approx.models import Model
from mpc_approx.support import files
from mpc_approx.support.arrays import AnyArray

# Taken off a token's logit to rule it out. It outweighs any logit, and the noise of the highest temperature.
BAN = 2**14

# The settings for methods that we lack, each with the value that turns it off.
_UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(("dola_layers", "constraints", "force_words_ids", "sequence_bias", "stop_strings"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "bad_words_ids"), None),
}
_UNSUPPORTED_IN_SAMPLING = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def require_supported(model: Model, *, sampled: bool, ignore: Collection[str]) -> None:
    """Refuses to decode otherwise than the checkpoint asks, unless the caller names the setting to ignore."""
    ignore = [ignore] if isinstance(ignore, str) else ignore
    for name in ignore:
        require_choice("setting to ignore", name, _UNSUPPORTED | _UNSUPPORTED_IN_SAMPLING)
    settings = dict(model.generation_config)
    settings["bad_words_ids"] = [word for word in settings.get("bad_words_ids") or () if len(word) > 1]
    unsupported = _UNSUPPORTED | _UNSUPPORTED_IN_SAMPLING if sampled else _UNSUPPORTED
    asked = [name for name, off in unsupported.items() if settings.get(name) not in (None, [], off)]
    if names := [name for name in asked if name not in ignore]:
        raise UsageError(
            f"{model.name} asks for {', '.join(f'{name}={settings[name]!r:.40}' for name in names)}, which mpc-approx "
            f"does not have. To generate without, pass ignore={names}, or {' '.join(f'--ignore {n}' for n in names)}."
        )


class Text(NamedTuple):
    """The decoder's texts so far. Each is aligned to the right, with its newest token last."""

    # Only the newest tokens, unless the constraints read the text.
    ids: AnyArray
    mask: AnyArray
    # Each of the shape (batch, 1): a text's tokens, not counting padding, and how many of them are new.
    length: AnyArray
    made: AnyArray


@dataclass(frozen=True)
class Constraints:
    """The settings of generation_config.json that we honour, by transformers' names. Lengths count tokens."""

    eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0

    @classmethod
    def of(cls, model: Model) -> Constraints:
        given = {name: model.generation_config.get(name) for name in cls.__dataclass_fields__}
        given["eos_token_id"] = model.special_token("eos_token_id")
        for name in "eos_token_id", "forced_eos_token_id":
            if isinstance(given[name], int):
                given[name] = [given[name]]
        stated = {name: value for name, value in given.items() if value is not None}
        constraints = files.validate(cls, stated, f"The generation_config.json of {model.name}")
        if not constraints.repetition_penalty > 0:
            raise UsageError(f"The repetition_penalty of {model.name} must be above 0. Mend generation_config.json.")
        return constraints

    @property
    def reads_text(self) -> bool:
        return self.repetition_penalty != 1 or self.no_repeat_ngram_size > 0

    def adjust(self, logits: Array, text: Text) -> Array:
        """The logits for the next token, of the shape (batch, vocabulary), with the penalties and the bans."""
        vocabulary = logits.shape[-1]

        def banning(tokens: Collection[int]) -> np.ndarray:
            return BAN * np.isin(np.arange(vocabulary), list(tokens)).astype(np.int32)

        if self.repetition_penalty != 1:
            penalised = jnp.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
            logits = jnp.where(_counts(text.ids, text.mask, vocabulary) > 0, penalised, logits)
        if 0 < self.no_repeat_ngram_size <= text.mask.shape[1]:
            logits = logits - BAN * _repeating_tokens(text, self.no_repeat_ngram_size, vocabulary)
        if self.min_new_tokens:  # It overrides `min_length`.
            logits = logits - (text.made < self.min_new_tokens) * banning(self.eos_token_id)
        elif self.min_length:
            logits = logits - (text.length < self.min_length) * banning(self.eos_token_id)
        if self.begin_suppress_tokens:
            # A forced first token puts the beginning one step later.
            follows_forced = (text.length == 2) & (text.made == 1) if self.forced_bos_token_id is not None else False
            logits = logits - ((text.made == 0) | follows_forced) * banning(self.begin_suppress_tokens)
        bad_words = {word[0] for word in self.bad_words_ids if len(word) == 1} - set(self.eos_token_id)
        if suppressed := {*self.suppress_tokens, *bad_words}:
            logits = logits - banning(suppressed)
        return logits

    def force(self, token: Array, text: Text, tokens: int) -> Array:
        """The next token, unless another is forced at this place of a text that is to have `tokens` new ones."""
        if self.forced_bos_token_id is not None:
            token = jnp.where(text.length[:, 0] == 1, self.forced_bos_token_id, token)
        if self.forced_eos_token_id:
            token = jnp.where(text.made[:, 0] == tokens - 1, min(self.forced_eos_token_id), token)
        return token


def _repeating_tokens(text: Text, size: int, vocabulary: int) -> Array:
    """For each token, how many earlier runs of `size` tokens it would repeat if it came next."""
    runs = text.mask.shape[1] - size + 1
    matches = text.mask[:, :runs]  # A run that starts after the padding holds none.
    for offset in range(size - 1):
        matches = matches * (text.ids[:, offset : offset + runs] == text.ids[:, runs + offset, None])
    return _counts(text.ids[:, size - 1 :], matches, vocabulary)


def _counts(ids: AnyArray, counted: AnyArray, vocabulary: int) -> Array:
    """How often each token of the vocabulary is among those of `ids` that are counted.

    An id is split into two digits, so that it takes about 2√vocabulary comparisons and not one for each token.
    """
    base = math.isqrt(vocabulary - 1) + 1
    below = (ids[..., None] < base * np.arange(base + 1, dtype=np.int32)).astype(np.int32)
    high = below[..., 1:] - below[..., :-1]
    remainder = ids - (high * (base * np.arange(base, dtype=np.int32))).sum(-1)
    low = (remainder[..., None] == np.arange(base, dtype=np.int32)).astype(np.int32)
    return jnp.einsum("bth,btl->bhl", high * counted[..., None], low).reshape(len(ids), -1)[:, :vocabulary]
