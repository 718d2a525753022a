"""What every task provides, and what those on text have in common."""

from __future__ import annotations

import abc
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.errors import UsageError
from mpc_approx.inference.tasks.options import Job, Options
from mpc_approx.models import Model
from mpc_approx.models.backend import Weights
from mpc_approx.models.text import MAX_CHARACTERS_PER_TOKEN

if TYPE_CHECKING:
    from transformers import BatchEncoding

MAX_TOP_K = 100
_tokenizing = threading.Lock()
# The client's secret arrays for one batch, or their shapes.
Arrays = Mapping[str, Any]
# What was revealed of one row.
Revealed = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Row:
    """What one input puts in a batch.

    Attributes:
      source: the input's texts, or its image.
      per_token: the arrays to share, before padding.
      encoding: the tokenizer's output, for a task that maps tokens back to the text, and else None.
    """

    source: Any
    per_token: dict[str, np.ndarray] = field(default_factory=dict)
    encoding: BatchEncoding = None

    @property
    def length(self) -> int:
        return len(self.per_token.get("input_ids", ()))


class Task(abc.ABC):
    """One task on one model. The owner and the helper use only `check`, `shapes` and `run`, and no tokenizer."""

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    # How the name of a suitable model's class ends.
    head: ClassVar[str]
    # The parts of an input. Of these, `optional_fields` may be left out.
    fields: ClassVar[tuple[str, ...]]
    optional_fields: ClassVar[tuple[str, ...]] = ()
    options: ClassVar[tuple[str, ...]]
    # Whether `evaluate` gives logits, and not embeddings.
    gives_logits: ClassVar[bool] = True

    def __init__(self, model: Model) -> None:
        self.model, self.files = model, model.files

    @classmethod
    def suits(cls, model: Model) -> bool:
        return model.config.architectures[0].endswith(cls.head)

    def read_options(self, given: Mapping[str, Any]) -> Options:
        return Options.of(given, self.name, self.options)

    def parts(self, given: object) -> tuple[Any, ...]:
        """The fields of an input that is a mapping, a sequence or a single value."""
        names = self.fields + self.optional_fields
        if isinstance(given, Mapping):
            parts = tuple(given[name] for name in names if given.get(name) is not None)
            is_whole = all(given.get(name) is not None for name in self.fields)
        else:
            parts = tuple(given) if isinstance(given, list | tuple) else (given,)
            is_whole = len(self.fields) <= len(parts) <= len(names)
        if not is_whole:
            raise UsageError(f"The task {self.name} needs each input's {' and '.join(self.fields)}.")
        return parts

    # The client's part.

    @abc.abstractmethod
    def examples(self) -> list[Any]:
        """Made-up inputs, for a check."""

    @abc.abstractmethod
    def rows(self, given: object, options: Options) -> list[Row]:
        """Checks one input. Most inputs take one row."""

    @abc.abstractmethod
    def arrays(self, job: Job, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        """The arrays of `shapes`."""

    @abc.abstractmethod
    def result(self, rows: Sequence[Row], revealed: Sequence[Revealed], options: Options) -> Any:
        """One input's result, of JSON values."""

    @abc.abstractmethod
    def columns(self, options: Options) -> list[str]:
        """The keys of a result's entries, or the one name for a result that is a bare value."""

    def job(self, options: Options) -> Job:
        """The job, but for its sizes."""
        return Job(task=self.name, top_k=options.top_k or 1, scores=options.scores)

    def shaped(self, results: list[Any], options: Options, *, is_single: bool) -> Any:
        """What a call returns."""
        return results[0] if is_single else results

    # Every party's part.

    def check(self, job: Job) -> None:
        if not 1 <= job.top_k <= MAX_TOP_K:
            raise UsageError(f"top_k can be at most {MAX_TOP_K} here. Ask for fewer.")
        self.model.require_length(job.length if self.model.reads_text else 1, job.batch)

    @abc.abstractmethod
    def shapes(self, job: Job) -> dict[str, jax.ShapeDtypeStruct]: ...

    @abc.abstractmethod
    def model_inputs(self, arrays: Arrays) -> dict[str, Any]: ...

    def run(self, job: Job, weights: Weights, arrays: Arrays) -> dict[str, Array]:
        """What SPU computes. The client learns all of it, and nothing else."""
        return self.select(job, self.evaluate(job, weights, arrays), arrays)

    def evaluate(self, job: Job, weights: Weights, arrays: Arrays) -> Array:
        """The logits or embeddings that the result is chosen from. A check measures these."""
        return self.reduce(job, self.model.forward(weights, self.model_inputs(arrays)), arrays)

    def reduce(self, job: Job, output: Array, arrays: Arrays) -> Array:
        """From the model's main output to what `evaluate` gives."""
        return output

    @abc.abstractmethod
    def select(self, job: Job, values: Array, arrays: Arrays) -> dict[str, Array]:
        """The part of `evaluate`'s values that was asked for."""

    # For a check.

    def reference(self, job: Job, arrays: Arrays) -> np.ndarray | None:
        """What `evaluate` should give, from the PyTorch model, if that can be had."""
        output = self.model.reference(self.model_inputs(arrays))
        return None if output is None else np.asarray(self.reduce(job, jnp.asarray(output), arrays))

    def counted(self, arrays: Arrays) -> np.ndarray | None:
        """Which rows of `evaluate`'s values matter, if not all."""
        return None


class TextTask(Task):
    """Rows are padded on the right, and the mask that marks the padding is secret."""

    fields: ClassVar[tuple[str, ...]] = ("text",)
    options: ClassVar[tuple[str, ...]] = ("pad_to", "truncation", "batch_size", "pad_batch")
    # Which of two texts is cut, in the tokenizer's words.
    cuts: ClassVar[str] = "longest_first"
    needs_offsets: ClassVar[bool] = False

    @classmethod
    def suits(cls, model: Model) -> bool:
        return model.reads_text and super().suits(model)

    @property
    def max_length(self) -> int:
        return min(self.model.max_length, self.model.tokenizer.model_max_length)

    def examples(self) -> list[Any]:
        return ["A warm, funny and quietly moving film.", "Ada Lovelace was born in London."]

    def rows(self, given: object, options: Options) -> list[Row]:
        return [self.tokenize(self.texts(given), options)]

    def texts(self, given: object) -> tuple[str, ...]:
        parts = self.parts(given)
        for name, text in zip(self.fields + self.optional_fields, parts, strict=False):
            if not isinstance(text, str):
                raise UsageError(f"The {name} must be a string, not {type(text).__name__}.")
            if not text.strip():
                raise UsageError(f"The {name} is empty. Give some text.")
            try:
                text.encode()
            except UnicodeEncodeError:
                raise UsageError(f"The {name} is not valid UTF-8. Check its encoding.") from None
        return parts

    def tokenize(self, texts: tuple[str, ...], options: Options) -> Row:
        tokenizer, limit = self.model.tokenizer, min([self.max_length, *options.pad_to[-1:]])
        remedy = "Shorten it, or let it be cut with truncation=True (--truncate)."
        if limit < self.max_length:
            remedy = "Pad to more, or let it be cut with truncation=True (--truncate)."
        most_characters = MAX_CHARACTERS_PER_TOKEN * limit
        if not options.truncation and max(map(len, texts)) > most_characters:
            raise UsageError(f"It has {sum(map(len, texts)):,} characters, and the limit is {limit} tokens. {remedy}")

        # The tokenizer's own truncation is a setting that it keeps, so one thread's would cut another's text.
        with _tokenizing:
            keeps_start = tokenizer.truncation_side == "right"
            kept = [text[:most_characters] if keeps_start else text for text in texts]
            encoding = tokenizer(*kept, truncation=False, padding=False, verbose=False)
            if options.truncation and len(encoding["input_ids"]) > limit:
                encoding = self._truncated(kept, limit)
        ids = np.array(encoding["input_ids"], np.int32)
        if len(ids) > limit:
            raise UsageError(f"It has {len(ids):,} tokens, and the limit is {limit}. {remedy}")
        if not ids.size or ids.max() >= self.model.config.get_text_config().vocab_size:
            raise UsageError("The tokenizer gives no ids, or ids beyond the model's vocabulary. Use the model's own.")
        if self.needs_offsets and not encoding.is_fast:
            raise UsageError(f"The task {self.name} needs a fast tokenizer. Save the model with a tokenizer.json.")

        per_token = {"input_ids": ids, "attention_mask": np.ones(len(ids), bool)}
        if any(encoding.get("token_type_ids", ())) and self.model.accepts("token_type_ids"):
            per_token["token_type_ids"] = np.array(encoding["token_type_ids"], np.int32)
        return Row(texts, per_token, encoding if self.needs_offsets else None)

    def _truncated(self, texts: Sequence[str], limit: int) -> BatchEncoding:
        tokenizer = self.model.tokenizer
        fixed = tokenizer.num_special_tokens_to_add(pair=len(texts) == 2)
        if self.cuts == "only_second":
            fixed += len(tokenizer(texts[0], add_special_tokens=False, verbose=False)["input_ids"])
        if fixed >= limit:
            raise UsageError(f"{fixed} of its tokens cannot be cut, and the limit is {limit}. Pad to more.")
        return tokenizer(*texts, truncation=self.cuts, max_length=limit, padding=False)

    def marks(self, job: Job) -> dict[str, type]:
        """The dtypes of the arrays that the task adds to a row's `per_token`."""
        return {}

    def shapes(self, job: Job) -> dict[str, jax.ShapeDtypeStruct]:
        dtypes = {"input_ids": np.int32, "attention_mask": np.bool_} | self.marks(job)
        if job.has_segments:
            dtypes["token_type_ids"] = np.int32
        return {name: jax.ShapeDtypeStruct((job.batch, job.length), dtype) for name, dtype in dtypes.items()}

    def arrays(self, job: Job, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        arrays = {name: np.zeros(like.shape, like.dtype) for name, like in self.shapes(job).items()}
        # RoBERTa counts positions by this id, and a decoder that classifies finds its last token by it.
        padding = self.model.config.pad_token_id
        if padding is not None and padding >= 0:
            arrays["input_ids"][:] = padding
        for place, row in enumerate(rows):
            for name, values in row.per_token.items():
                arrays[name][place, : row.length] = values
        return arrays

    def check(self, job: Job) -> None:
        super().check(job)
        if not self.model.accepts("attention_mask"):
            raise UsageError(f"{self.model.name} takes no mask, so padding would change its results. Choose another.")
        if job.has_segments and not self.model.accepts("token_type_ids"):
            raise UsageError(f"{self.model.name} takes no token types. Use the model's own tokenizer.")

    def model_inputs(self, arrays: Arrays) -> dict[str, Any]:
        names = "input_ids", "attention_mask", "token_type_ids"
        return {name: arrays[name].astype(np.int32) for name in names if name in arrays}


def best(logits: Array, job: Job, *, softmax: bool = True) -> dict[str, Array]:
    """The `indices` of the job's top k along the last axis, and their `scores` if it asks for them.

    Scores leave SPU as logarithms, or without `softmax` as logits. That tells the client what the probabilities would,
    and keeps the digits of small ones.
    """
    if job.top_k == 1 and not job.scores:
        return {"indices": jnp.argmax(logits, -1)[..., None]}
    values, indices = lax.top_k(logits, min(job.top_k, logits.shape[-1]))
    if not job.scores:
        return {"indices": indices}
    if softmax:
        values = values - jax.nn.logsumexp(logits, -1, keepdims=True)
    return {"indices": indices, "scores": values}


def with_score(columns: list[str], job: Job) -> list[str]:
    return [*columns, "score"] if job.scores else columns


def probability(logarithm: float | np.ndarray) -> float:
    """SPU's rounding may leave the logarithm of a certainty just above 0."""
    return float(np.exp(np.minimum(logarithm, 0)))
