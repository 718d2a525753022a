"""The token that a mask stands for. Where the mask stands stays secret."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.errors import UsageError
from mpc_approx.inference.tasks.options import Job, Options
from mpc_approx.inference.tasks.task import Arrays, Revealed, Row, TextTask, best, probability, with_score
from mpc_approx.models.backend import Weights


class FillMask(TextTask):
    """A text takes a row for each of its masks, so the other parties cannot tell it from several texts."""

    name = "fill-mask"
    head = "ForMaskedLM"
    options = (*TextTask.options, "top_k", "scores")

    def examples(self) -> list[Any]:
        mask = self.model.tokenizer.mask_token
        return [f"The capital of France is {mask}.", f"I enjoy {mask} with my dog."]

    def rows(self, given: object, options: Options) -> list[Row]:
        tokenizer = self.model.tokenizer
        if tokenizer.mask_token_id is None:
            raise UsageError("The tokenizer has no mask token. Set mask_token in tokenizer_config.json.")
        (row,) = super().rows(given, options)
        places = np.flatnonzero(row.per_token["input_ids"] == tokenizer.mask_token_id)
        if len(places) < row.source[0].count(tokenizer.mask_token):
            raise UsageError("Cutting it would drop a mask. Shorten the text before the mask, or pad to more.")
        if not places.size:
            raise UsageError(f"It has no mask. Write {tokenizer.mask_token} for the token to fill in.")
        return [Row(row.source, row.per_token | {"is_mask": np.arange(row.length) == place}) for place in places]

    def marks(self, job: Job) -> dict[str, type]:
        return {"is_mask": np.bool_}

    def evaluate(self, job: Job, weights: Weights, arrays: Arrays) -> Array:
        """A Flax model drops the other tokens once they no longer matter, so only the mask meets the output layer."""
        config, is_mask = self.model.config, arrays["is_mask"]
        # The module that ends the last attention, with its residual. Tokens do not meet after it.
        last = str(config.num_hidden_layers - 1), "sa_layer_norm" if config.model_type == "distilbert" else "attention"

        def narrow(call: Callable[..., Any], args: Any, kwargs: Any, site: Any) -> Any:
            output = call(*args, **kwargs)
            if site.method_name != "__call__" or site.module.path[-2:] != last:
                return output
            if isinstance(output, tuple):
                return (_at_mask(output[0], is_mask), *output[1:])
            return _at_mask(output, is_mask)

        with nn.intercept_methods(narrow):
            return super().evaluate(job, weights, arrays)

    def reduce(self, job: Job, output: Array, arrays: Arrays) -> Array:
        return _at_mask(output, arrays["is_mask"])[:, 0]

    def select(self, job: Job, values: Array, arrays: Arrays) -> dict[str, Array]:
        return best(values, job)

    def columns(self, options: Options) -> list[str]:
        return with_score(["token", "token_str", "sequence"], self.job(options))

    def result(self, rows: Sequence[Row], revealed: Sequence[Revealed], options: Options) -> Any:
        is_alone = len(rows) == 1
        fillings = [self._fillings(*each, is_alone=is_alone) for each in zip(rows, revealed, strict=True)]
        return fillings[0] if is_alone else fillings

    def _fillings(self, row: Row, revealed: Revealed, *, is_alone: bool) -> list[dict[str, Any]]:
        decode, fillings = self.model.tokenizer.decode, []
        for rank, token in enumerate(revealed["indices"].tolist()):
            ids = np.where(row.per_token["is_mask"], token, row.per_token["input_ids"])
            # Skipping special tokens would drop the other masks too.
            sequence = decode(ids, skip_special_tokens=is_alone)
            fillings.append({"token": token, "token_str": decode([token]), "sequence": sequence})
            if "scores" in revealed:
                fillings[-1]["score"] = probability(revealed["scores"][rank])
        return fillings


def _at_mask(x: Array, is_mask: Array) -> Array:
    """From (batch, tokens, width) to (batch, 1, width), unless that is done."""
    if x.shape[1] == 1:
        return x
    return jnp.einsum("bot,btw->bow", is_mask[:, None].astype(x.dtype), x)
