"""The span of a context that answers a question. Where the question ends stays secret."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.errors import UsageError
from mpc_approx.inference.tasks.options import Job, Options
from mpc_approx.inference.tasks.task import Arrays, Revealed, Row, TextTask, best, probability, with_score
from mpc_approx.models.backend import Weights

# The logit of a token that cannot be in the answer, as in transformers.
_EXCLUDED = -1e4
_CONTEXT = 1


class QuestionAnswering(TextTask):
    """Candidate `first * max_answer_len + extra` runs from token `first` to `first + extra`. The empty one is -1."""

    name = "question-answering"
    head = "ForQuestionAnswering"
    fields = ("question", "context")
    options = (*TextTask.options, "top_k", "scores", "max_answer_len", "handle_impossible_answer")
    cuts = "only_second"
    needs_offsets = True

    def examples(self) -> list[Any]:
        return [("Where was Ada born?", "Ada Lovelace was born in London in 1815.")]

    def rows(self, given: object, options: Options) -> list[Row]:
        (row,) = super().rows(given, options)
        in_context = np.array([sequence == _CONTEXT for sequence in row.encoding.sequence_ids()])
        if not in_context.any():
            raise UsageError("The context has no tokens. Give some text.")
        # The probability that the model gives its first token stands for "no answer".
        scored = in_context | (row.per_token["input_ids"] == self.model.tokenizer.cls_token_id)
        row.per_token.update(in_context=in_context, scored=scored)
        return [row]

    def marks(self, job: Job) -> dict[str, type]:
        return {"in_context": np.bool_, "scored": np.bool_}

    def job(self, options: Options) -> Job:
        job = super().job(options)
        return job.changed(
            max_answer_len=self._width(options), handle_impossible_answer=options.handle_impossible_answer
        )

    def _width(self, options: Options) -> int:
        return min(options.max_answer_len, self.model.max_length)

    def check(self, job: Job) -> None:
        super().check(job)
        self.model.require_length(job.max_answer_len)

    def evaluate(self, job: Job, weights: Weights, arrays: Arrays) -> Array:
        """The logits of starts and of ends, in the shape (batch, 2, tokens)."""
        output = self.model(weights, **self.model_inputs(arrays))
        logits = jnp.stack([output["start_logits"], output["end_logits"]], 1)
        return jnp.where(arrays["scored"][:, None], logits, _EXCLUDED)

    def reference(self, job: Job, arrays: Arrays) -> None:
        """The PyTorch model's main output holds only the starts."""

    def select(self, job: Job, values: Array, arrays: Arrays) -> dict[str, Array]:
        in_context = jnp.where(arrays["in_context"][:, None], values, _EXCLUDED)
        starts = in_context[:, 0]
        ends = jnp.pad(in_context[:, 1], ((0, 0), (0, job.max_answer_len - 1)), constant_values=_EXCLUDED)
        spans = [starts + ends[:, extra : extra + job.length] for extra in range(job.max_answer_len)]
        candidates = jnp.stack(spans, -1).reshape(job.batch, -1)
        if job.handle_impossible_answer:
            candidates = jnp.concatenate([values[:, 0, :1] + values[:, 1, :1], candidates], -1)
        chosen = best(candidates, job, softmax=False)
        if job.scores:
            chosen["scores"] -= jax.nn.logsumexp(values, -1).sum(-1, keepdims=True)
        if job.handle_impossible_answer:
            chosen["indices"] -= 1
        return chosen

    def columns(self, options: Options) -> list[str]:
        return with_score(["answer", "start", "end"], self.job(options))

    def result(self, rows: Sequence[Row], revealed: Sequence[Revealed], options: Options) -> Any:
        (row,), (chosen,) = rows, revealed
        answers: dict[tuple[int, int], dict[str, Any]] = {}
        for rank, candidate in enumerate(chosen["indices"].tolist()):
            span = _characters(row, candidate, self._width(options))
            if span is None or span in answers:
                continue
            start, end = span
            answers[span] = {"answer": row.source[_CONTEXT][start:end], "start": start, "end": end}
            if "scores" in chosen:
                answers[span]["score"] = probability(chosen["scores"][rank])
        found = list(answers.values())
        return found if (options.top_k or 1) > 1 else found[0]


def _characters(row: Row, candidate: int, width: int) -> tuple[int, int] | None:
    """A candidate's place in the context, widened to whole words. A short context may leave some of the top k void."""
    if candidate < 0:
        return 0, 0
    first, extra = divmod(candidate, width)
    in_context, encoding = row.per_token["in_context"], row.encoding
    if first + extra >= row.length or not (in_context[first] and in_context[first + extra]):
        return None
    words = [encoding.token_to_word(token) for token in (first, first + extra)]
    opening, closing = (encoding.word_to_chars(word, sequence_index=_CONTEXT) for word in words)
    return opening.start, closing.end
