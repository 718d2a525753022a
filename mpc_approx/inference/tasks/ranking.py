"""How well a document answers a query, by a cross-encoder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from scipy import special

from mpc_approx.errors import UsageError
from mpc_approx.inference.tasks.classification import SequenceTask
from mpc_approx.inference.tasks.options import Job, Options
from mpc_approx.inference.tasks.task import Arrays, Revealed, Row
from mpc_approx.models import Model


class TextRanking(SequenceTask):
    name = "text-ranking"
    aliases = ("reranking", "rerank")
    fields = ("query", "document")

    @classmethod
    def suits(cls, model: Model) -> bool:
        return super().suits(model) and model.config.num_labels == 1

    def examples(self) -> list[Any]:
        query = "Where was Ada born?"
        return [(query, "Ada Lovelace was born in London."), (query, "Dogs enjoy a walk.")]

    def job(self, options: Options) -> Job:
        self.score(0.0)  # Refuses an unknown activation before any work.
        return Job(task=self.name)

    def select(self, job: Job, values: Array, arrays: Arrays) -> dict[str, Array]:
        return {"logit": values[:, 0]}

    def score(self, logit: float) -> float:
        """Under the checkpoint's activation, which for sentence-transformers is a sigmoid unless it says otherwise."""
        config = self.model.config
        settings = getattr(config, "sentence_transformers", None) or {}
        path = settings.get("activation_fn") or getattr(config, "sbert_ce_default_activation_function", None)
        activation = str(path or "Sigmoid").rpartition(".")[2]
        if activation not in ("Sigmoid", "Identity"):
            raise UsageError(f"{self.model.name} ends in {activation}. Name Sigmoid or Identity in its config.json.")
        return float(special.expit(logit) if activation == "Sigmoid" else logit)

    def columns(self, options: Options) -> list[str]:
        return ["score"]

    def result(self, rows: Sequence[Row], revealed: Sequence[Revealed], options: Options) -> Any:
        return self.score(float(revealed[0]["logit"]))

    def shaped(self, results: list[Any], options: Options, *, is_single: bool) -> Any:
        return results[0] if is_single else np.array(results, np.float32)
