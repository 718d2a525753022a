"""The options of a call, which stay with the client, and the job, which is all that the other parties learn."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from mpc_approx.errors import UsageError, require_choice

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len", "weightedmean", "lasttoken")
AGGREGATIONS = ("none", "simple", "first")
# What `top_k=None` asks for.
ALL = sys.maxsize


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each task takes some of these. Where transformers has the name too, it means the same.

    Attributes:
      pad_to: the public length in tokens, or several, of which each input takes the shortest that holds it.
      truncation: cut an input that is too long, and do not refuse it.
      batch_size: the most rows in one run on SPU.
      pad_batch: round a batch's rows and default length up to powers of two, so that any calls need few programs.
      top_k: reveal this many of the best results, in order.
      scores: reveal their scores too.
      aggregation_strategy: how tokens are joined into entities.
      max_answer_len: the most tokens in an answer.
      handle_impossible_answer: allow the empty answer.
      pooling, normalize: override those of a sentence encoder's checkpoint.
    """

    pad_to: tuple[int, ...] = ()
    truncation: bool = False
    batch_size: int | None = None
    pad_batch: bool = False
    top_k: int | None = None
    scores: bool = False
    aggregation_strategy: str = "none"
    max_answer_len: int = 15
    handle_impossible_answer: bool = False
    pooling: str | None = None
    normalize: bool | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], task: str, allowed: Collection[str]) -> Options:
        fields = dict(given)
        for name, value in given.items():
            if name not in allowed:
                raise UsageError(f"The task {task} has no option {name!r}. It has: {', '.join(allowed)}.")
            if name == "top_k" and value is None:
                fields[name] = ALL
            elif value is None or (name == "pad_to" and value == 0):
                del fields[name]
            elif name == "pad_to":
                lengths = value if isinstance(value, list | tuple) else [value]
                fields[name] = tuple(sorted(_count(name, length) for length in lengths))
            elif name in ("batch_size", "top_k", "max_answer_len"):
                _count(name, value)
            elif name == "aggregation_strategy":
                require_choice(name, value, AGGREGATIONS)
            elif name == "pooling":
                require_choice(name, value, POOLINGS)
            elif not isinstance(value, bool):
                raise UsageError(f"{name} must be True or False, not {value!r}.")
        return cls(**fields)


def _count(name: str, value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise UsageError(f"{name} must be a whole number from 1 up, not {value!r}.")
    return value


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that shapes the program of a batch.

    Attributes:
      length: tokens in each row, with the padding; 0 for images.
      has_segments: whether token types are given, as they are for pairs of texts.
      top_k, scores, max_answer_len, handle_impossible_answer, pooling, normalize: as in `Options`.
    """

    task: str
    batch: int = 1
    length: int = 0
    has_segments: bool = False
    top_k: int = 1
    scores: bool = False
    max_answer_len: int = 1
    handle_impossible_answer: bool = False
    pooling: tuple[str, ...] = ()
    normalize: bool = False

    def changed(self, **fields: Any) -> Job:
        return dataclasses.replace(self, **fields)
