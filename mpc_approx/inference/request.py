"""What the client asks for, checked, and the part of it that the other parties learn."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from mpc_approx.errors import UsageError
from mpc_approx.inference import constraints
from mpc_approx.models import MAX_BATCH, Model, Prompt
from mpc_approx.models.text import is_conversation

MAX_TOP_K = 256
MAX_TEMPERATURE = 100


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

    def check(self, model: Model) -> None:
        needed = model.writer.positions_needed(self.length, self.tokens)
        if not 1 <= self.batch <= MAX_BATCH or self.length < 1:
            raise UsageError(f"Give from 1 to {MAX_BATCH} prompts at a time.")
        if self.tokens < 1:
            raise UsageError(f"The number of new tokens must be at least 1, not {self.tokens}.")
        if not 0 <= self.top_k <= min(MAX_TOP_K, model.vocab_size):
            raise UsageError(f"top_k must be from 1 to {min(MAX_TOP_K, model.vocab_size)}, or 0 for no limit.")
        if needed > model.max_length:
            raise UsageError(
                f"The prompt is too long: {self.length} tokens and {self.tokens} new ones exceed the model's "
                f"{model.max_length} positions. Shorten the prompt, or ask for fewer tokens."
            )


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
    streamed: bool = False,
    stop_early: bool = False,
    ignore: Collection[str] = (),
) -> Request:
    """Checks and tokenizes. The options are those of `Generator.generate`."""
    for name, value in {"tokens": tokens, "top_k": top_k or 0, "seed": seed or 0, "pad_to": pad_to or 0}.items():
        if not isinstance(value, numbers.Integral) or (value < 0 and name != "tokens"):
            raise UsageError(f"{name} must be a whole number that is not negative, not {value!r}.")
    top_k, top_p = _sampling_limits(model, temperature, top_k, top_p)
    is_batch, prompts = _as_list(prompt)
    Job(len(prompts), 1, 1).check(model)
    constraints.require_supported(model, sampled=temperature > 0, ignore=ignore)

    rows = [model.encode(each) for each in prompts]
    longest = max(map(len, rows))
    if pad_to and pad_to < longest:
        raise UsageError(
            f"The prompt has {longest} tokens, more than pad_to={pad_to}. Raise that, or shorten the prompt."
        )
    job = Job(
        batch=len(rows),
        length=int(pad_to or longest),
        tokens=int(tokens),
        padded=bool(pad_to) or len(rows) > 1,  # Equal lengths in a batch would be news too.
        sampled=bool(temperature > 0),
        top_k=int(top_k),
        nucleus=bool(top_p < 1),
        streamed=bool(streamed or stop_early),
        stop_early=bool(stop_early),
    )
    job.check(model)
    ids, mask = model.writer.pad_prompts(rows, job.length)
    return Request(job, ids, mask, prompts, is_batch, temperature, top_p, seed)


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
