"""What the client asks for, checked, and the part of it that the other parties learn."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from mpc_approx.errors import UsageError
from mpc_approx.inference import constraints, prefixes
from mpc_approx.models import MAX_BATCH, Model, Prompt
from mpc_approx.models.text import is_conversation

MAX_TOP_K = 256
MAX_TEMPERATURE = 100
# transformers' names for how many slots back a layer attends.
_WINDOW_SETTINGS = ("sliding_window", "sliding_window_size", "window_size", "attention_chunk_size", "keep_window_size")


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
    # Whether `top_p` is in use. Its value is secret.
    nucleus: bool = False
    # Whether the client gets each token at once, and whether it then says if all texts have ended.
    streamed: bool = False
    stop_early: bool = False
    # The slots that come before the prompts: those of a prefix, or of a chat's earlier turns.
    past: int = 0

    def check(self, model: Model) -> None:
        needed = model.writer.positions_needed(self.past + self.length, self.tokens)
        if not 1 <= self.batch <= MAX_BATCH or self.length < 1 or self.past < 0:
            raise UsageError(f"Give from 1 to {MAX_BATCH} prompts at a time.")
        if self.tokens < 1:
            raise UsageError(f"The number of new tokens must be at least 1, not {self.tokens}.")
        if not 0 <= self.top_k <= min(MAX_TOP_K, model.vocab_size):
            raise UsageError(f"top_k must be from 1 to {min(MAX_TOP_K, model.vocab_size)}, or 0 for no limit.")
        if needed > model.max_length:
            raise UsageError(
                f"The prompt is too long: {self.past + self.length} tokens and {self.tokens} new ones exceed the "
                f"model's {model.max_length} positions. Shorten the prompt, or ask for fewer tokens."
            )
        if self.past:
            require_decoder(model)
        if self.past and self.padded and needed > max_slots_with_gaps(model):
            raise UsageError(
                f"With padding after a prefix, {model.name} takes {max_slots_with_gaps(model)} tokens, not {needed}. "
                "Shorten the texts, or give one prompt at a time without pad_to."
            )


def require_decoder(model: Model) -> None:
    if not model.writer.continues_prompt:
        raise UsageError(
            f"{model.name} reads each prompt whole with an encoder, so it can keep nothing of a prefix or of earlier "
            "turns. Give `generate` the whole text as its prompt, or choose a causal language model."
        )


def max_slots_with_gaps(model: Model) -> int:
    """How long a text may get if it has padding in its midst. What counts slots, and not tokens, would go wrong."""
    remedy = "Give `generate` the whole text as its prompt."
    if constraints.Constraints.of(model).no_repeat_ngram_size:
        raise UsageError(f"{model.name} asks for no_repeat_ngram_size, which cannot skip padding in a text. {remedy}")
    config = model.config.get_text_config()
    if config.model_type == "mpt":
        raise UsageError(f"The attention of {model.name} cannot skip padding in a text. {remedy}")
    windows = (getattr(config, name, None) for name in _WINDOW_SETTINGS)
    return min([model.max_length, *(window for window in windows if isinstance(window, int) and window > 0)])


@dataclass(frozen=True)
class Request:
    """A checked request. All but `job` is the client's secret."""

    job: Job
    ids: np.ndarray
    mask: np.ndarray
    prompts: Sequence[Prompt] = ()
    # Whether the caller gave a list of prompts, and so expects lists back.
    is_batch: bool = False
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    # The tokens that the owner may know. There are `job.past` of them.
    prefix: np.ndarray | None = None
    # Which of the `job.past` slots hold tokens, if not all.
    past_mask: np.ndarray | None = None

    @classmethod
    def blank(cls, job: Job) -> Request:
        """Stands in for the client's request at the other parties, which use only its shapes."""
        ones = np.ones((job.batch, job.length), np.int32)
        return cls(job, ones, ones)


def make_request(
    model: Model,
    prompt: Prompt | Sequence[Prompt],
    tokens: int = 10,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    pad_to: int = 0,
    prefix: str | None = None,
    streamed: bool = False,
    stop_early: bool = False,
    ignore: Collection[str] = (),
) -> Request:
    """Checks and tokenizes. The options are those of `Generator.generate`."""
    options = check_options(
        model,
        tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        pad_to=pad_to,
        stop_early=stop_early,
        ignore=ignore,
    )
    is_batch, prompts = _as_list(prompt)
    Job(len(prompts), 1, 1).check(model)
    known = np.zeros(0, np.int32)
    if prefix is None:
        rows = [model.encode(each) for each in prompts]
    else:
        require_decoder(model)
        known, prompts, rows = prefixes.split(model, prefix, prompts)
    length = options.padded_length(max(map(len, rows)))
    padded = bool(pad_to) or len(rows) > 1  # Equal lengths in a batch would be news too.
    job = options.job(len(rows), length, past=len(known), padded=padded, streamed=streamed)
    job.check(model)
    ids, mask = model.writer.pad_prompts(rows, job.length)
    return Request(job, ids, mask, prompts, is_batch, temperature, options.top_p, seed, prefix=known)


@dataclass(frozen=True)
class Options:
    """Those of `Generator.generate`, checked, and with the checkpoint's defaults."""

    tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    pad_to: int
    stop_early: bool

    def changed(self, *, tokens: int | None, pad_to: int | None) -> Options:
        """With those of the two that are given."""
        tokens, pad_to = self.tokens if tokens is None else tokens, self.pad_to if pad_to is None else pad_to
        _require_whole_numbers({"tokens": tokens, "pad_to": pad_to})
        return replace(self, tokens=int(tokens), pad_to=int(pad_to))

    def padded_length(self, length: int) -> int:
        if self.pad_to and self.pad_to < length:
            raise UsageError(
                f"The prompt has {length} tokens, more than pad_to={self.pad_to}. Raise that, or shorten the prompt."
            )
        return self.pad_to or length

    def job(self, batch: int, length: int, *, past: int, padded: bool, streamed: bool) -> Job:
        return Job(
            batch=batch,
            length=length,
            tokens=self.tokens,
            padded=padded,
            sampled=bool(self.temperature > 0),
            top_k=self.top_k,
            nucleus=bool(self.top_p < 1),
            streamed=bool(streamed or self.stop_early),
            stop_early=self.stop_early,
            past=past,
        )


def check_options(
    model: Model,
    tokens: int,
    *,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    pad_to: int,
    stop_early: bool,
    ignore: Collection[str],
) -> Options:
    _require_whole_numbers({"tokens": tokens, "top_k": top_k or 0, "seed": seed or 0, "pad_to": pad_to or 0})
    top_k, top_p = _sampling_limits(model, temperature, top_k, top_p)
    constraints.require_supported(model, sampled=temperature > 0, ignore=ignore)
    return Options(int(tokens), temperature, int(top_k), top_p, seed, int(pad_to or 0), bool(stop_early))


def _require_whole_numbers(options: dict[str, object]) -> None:
    for name, value in options.items():
        if not isinstance(value, numbers.Integral) or (int(value) < 0 and name != "tokens"):
            raise UsageError(f"{name} must be a whole number that is not negative, not {value!r}.")


def _as_list(prompt: Prompt | Sequence[Prompt]) -> tuple[bool, list[Prompt]]:
    """Whether this is several prompts, and the prompts. What is no prompt at all is refused when it is tokenized."""
    if isinstance(prompt, str | bytes | dict) or is_conversation(prompt) or not np.iterable(prompt):
        return False, [cast(Prompt, prompt)]
    return True, list(cast(Sequence[Prompt], prompt))


def _sampling_limits(model: Model, temperature: float, top_k: int | None, top_p: float | None) -> tuple[int, float]:
    """`top_k` and `top_p`. Sampling takes those that the caller leaves out from generation_config.json."""
    if not (isinstance(temperature, numbers.Real) and 0 <= temperature <= MAX_TEMPERATURE):
        raise UsageError(f"temperature must be from 0, which is greedy, to {MAX_TEMPERATURE}, not {temperature!r}.")
    if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < top_p <= 1):
        raise UsageError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
    if not temperature:
        if top_k or top_p not in (None, 1):
            option = "top_k" if top_k else "top_p"
            raise UsageError(f"{option} has no effect on greedy decoding. Give a temperature too, such as 1.")
        return 0, 1.0
    if top_k is None:
        top_k = min(model.generation_config.get("top_k") or 0, model.vocab_size)
    return top_k, top_p or model.generation_config.get("top_p") or 1.0
