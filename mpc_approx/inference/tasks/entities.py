"""A label for each token, and the entities that runs of them make."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.inference.tasks.options import Job, Options
from mpc_approx.inference.tasks.task import Arrays, Revealed, Row, TextTask, best, probability, with_score

_OUTSIDE = "O"


@dataclass
class _Span:
    """Tokens under one label, with the score of each decision that was made on them."""

    label: str
    tokens: list[int]
    scores: list[float] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.label[2:] if self.label.startswith(("B-", "I-")) else self.label


class TokenClassification(TextTask):
    name = "token-classification"
    aliases = ("ner",)
    head = "ForTokenClassification"
    options = (*TextTask.options, "scores", "aggregation_strategy")
    needs_offsets = True

    def rows(self, given: object, options: Options) -> list[Row]:
        (row,) = super().rows(given, options)
        words = row.encoding.word_ids()
        labelled = np.array([word is not None for word in words])
        if options.aggregation_strategy == "first":
            labelled[1:] &= np.array([word != before for before, word in itertools.pairwise(words)], bool)
        row.per_token["labelled"] = labelled
        return [row]

    def marks(self, job: Job) -> dict[str, type]:
        return {"labelled": np.bool_}

    def select(self, job: Job, values: Array, arrays: Arrays) -> dict[str, Array]:
        """What the model makes of padding and of other tokens that get no label is blanked."""
        return {name: jnp.where(arrays["labelled"], x[..., 0], 0) for name, x in best(values, job).items()}

    def counted(self, arrays: Arrays) -> np.ndarray:
        return arrays["labelled"]

    def columns(self, options: Options) -> list[str]:
        opening = ["entity", "index"] if options.aggregation_strategy == "none" else ["entity_group"]
        return with_score([*opening, "word", "start", "end"], self.job(options))

    def result(self, rows: Sequence[Row], revealed: Sequence[Revealed], options: Options) -> Any:
        row, spans = rows[0], self._spans(rows[0], revealed[0])
        if options.aggregation_strategy == "none":
            return [
                {"entity": span.label, "index": span.tokens[0], "word": self._piece(row, span.tokens[0])}
                | _place_and_score(row, span)
                for span in spans
                if span.label != _OUTSIDE
            ]
        join = self.model.tokenizer.convert_tokens_to_string
        return [
            {"entity_group": span.kind, "word": join([self._piece(row, token) for token in span.tokens])}
            | _place_and_score(row, span)
            for span in _entities(spans)
            if span.kind != _OUTSIDE
        ]

    def _spans(self, row: Row, revealed: Revealed) -> list[_Span]:
        """One for each labelled token, with the rest of its word if that has no label of its own."""
        spans = []
        for token, word in enumerate(row.encoding.word_ids()):
            if row.per_token["labelled"][token]:
                scores = [probability(revealed["scores"][token])] if "scores" in revealed else []
                spans.append(_Span(self.model.config.id2label[int(revealed["indices"][token])], [token], scores))
            elif word is not None:
                spans[-1].tokens.append(token)
        return spans

    def _piece(self, row: Row, token: int) -> str:
        tokenizer, token_id = self.model.tokenizer, int(row.per_token["input_ids"][token])
        if token_id == tokenizer.unk_token_id:
            start, end = row.encoding.token_to_chars(token)
            return row.source[0][start:end]
        return tokenizer.convert_ids_to_tokens(token_id)


def _entities(spans: list[_Span]) -> list[_Span]:
    """Joins neighbours of one kind, unless a label says that a new entity begins."""
    entities: list[_Span] = []
    for span in spans:
        if entities and span.kind == entities[-1].kind and not span.label.startswith("B-"):
            entities[-1].tokens += span.tokens
            entities[-1].scores += span.scores
        else:
            entities.append(span)
    return entities


def _place_and_score(row: Row, span: _Span) -> dict[str, Any]:
    first, last = (row.encoding.token_to_chars(span.tokens[end]) for end in (0, -1))
    return {"start": first.start, "end": last.end} | ({"score": statistics.fmean(span.scores)} if span.scores else {})
