"""A vector for each text, pooled and normalised as sentence-transformers would for the checkpoint."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.errors import UsageError, require_choice
from mpc_approx.inference.tasks.options import POOLINGS, Job, Options
from mpc_approx.inference.tasks.task import Arrays, Revealed, Row, TextTask
from mpc_approx.models import Model
from mpc_approx.models.repository import Repository
from mpc_approx.support import files

# Weights such as 1/500 would keep only three digits in fixed point, so they are shared this much larger.
_GAIN = 256
_BELOW_ANY_STATE = -1e4
_WEIGHTED = ("mean", "mean_sqrt_len", "weightedmean", "lasttoken")


@dataclass(frozen=True)
class _Module:
    type: str
    path: str = ""


@dataclass(frozen=True)
class _Settings:
    """A checkpoint's own. The defaults are those that sentence-transformers takes for a plain encoder."""

    pooling: tuple[str, ...] = ("mean",)
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""


class SentenceEmbeddings(TextTask):
    name = "sentence-embeddings"
    aliases = ("feature-extraction", "embeddings", "sentence-similarity")
    head = "Model"
    options = (*TextTask.options, "pooling", "normalize")
    gives_logits = False

    @classmethod
    def suits(cls, model: Model) -> bool:
        return super().suits(model) and not model.gives_logits and not model.accepts("decoder_input_ids")

    @functools.cached_property
    def _settings(self) -> _Settings:
        return _read_settings(self.files.home_of("modules.json"))

    @property
    def max_length(self) -> int:
        own = self._settings.max_length
        return min(own, self.model.max_length) if own else super().max_length

    def job(self, options: Options) -> Job:
        pooling = (options.pooling,) if options.pooling else self._settings.pooling
        normalize = self._settings.normalize if options.normalize is None else options.normalize
        return Job(task=self.name, pooling=pooling, normalize=normalize)

    def rows(self, given: object, options: Options) -> list[Row]:
        text = (self._settings.prompt + self.texts(given)[0]).strip()
        row = self.tokenize((text.lower() if self._settings.lower_case else text,), options)
        for mode in self.marks(self.job(options)):
            row.per_token[mode] = _GAIN * _token_weights(mode, row.length)
        return [row]

    def marks(self, job: Job) -> dict[str, type]:
        """The client knows the length, so it works out each token's weight, and SPU need not divide."""
        return {mode: np.float32 for mode in job.pooling if mode in _WEIGHTED}

    def check(self, job: Job) -> None:
        super().check(job)
        for mode in job.pooling:
            require_choice("pooling", mode, POOLINGS)
        if not 1 <= len(job.pooling) <= len(POOLINGS):
            raise UsageError(f"The checkpoint names no way of pooling. Choose one of: {', '.join(POOLINGS)}.")

    def reduce(self, job: Job, output: Array, arrays: Arrays) -> Array:
        pooled = jnp.concatenate([_pooled(mode, output, arrays) for mode in job.pooling], -1)
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True) if job.normalize else pooled

    def select(self, job: Job, values: Array, arrays: Arrays) -> dict[str, Array]:
        return {"embedding": values}

    def columns(self, options: Options) -> list[str]:
        return ["embedding"]

    def result(self, rows: Sequence[Row], revealed: Sequence[Revealed], options: Options) -> Any:
        return revealed[0]["embedding"].tolist()

    def shaped(self, results: list[Any], options: Options, *, is_single: bool) -> np.ndarray:
        return np.array(super().shaped(results, options, is_single=is_single), np.float32)


def _token_weights(mode: str, length: int) -> np.ndarray:
    places = np.arange(1, length + 1)
    if mode == "lasttoken":
        return np.where(places == length, 1.0, 0.0)
    if mode == "weightedmean":
        return places / places.sum()
    return np.full(length, 1 / length if mode == "mean" else length**-0.5)


def _pooled(mode: str, hidden: Array, arrays: Arrays) -> Array:
    if mode == "cls":
        return hidden[:, 0]
    if mode == "max":
        return jnp.where(arrays["attention_mask"][..., None], hidden, _BELOW_ANY_STATE).max(1)
    return jnp.einsum("bt,btw->bw", arrays[mode], hidden) / _GAIN


def _read_settings(home: Repository) -> _Settings:
    path = home.find("modules.json")
    if path is None:
        return _Settings()
    modules = files.validate(list[_Module], files.read_text(path), f"modules.json of {home.name!r}")
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UsageError(
            f"{home.name} has the modules {', '.join(kinds)}. Only a Transformer, its Pooling and a Normalize can be "
            "run as a task. Choose another model, or pass the whole module to mpc_approx.from_torch."
        )
    pooling_file = Path(modules[1].path, "config.json").as_posix()
    pooling = home.read_json(pooling_file)
    if pooling is None:
        raise UsageError(f"{home.name} lacks {pooling_file}, which says how it pools. Restore that file.")

    encoder = home.read_json("sentence_bert_config.json") or {}
    whole = home.read_json("config_sentence_transformers.json") or {}
    prompt = (whole.get("prompts") or {}).get(whole.get("default_prompt_name"), "")
    if prompt and not pooling.get("include_prompt", True):
        raise UsageError(f"{home.name} leaves its prompt out of the pooling, which tasks cannot. Choose another model.")
    fields = {
        "pooling": _modes(pooling),
        "normalize": kinds[-1] == "Normalize",
        "max_length": encoder.get("max_seq_length"),
        "lower_case": encoder.get("do_lower_case", False),
        "prompt": prompt,
    }
    return files.validate(_Settings, json.dumps(fields), f"The settings of {home.name!r}")


def _modes(pooling: dict[str, Any]) -> list[str]:
    """Checkpoints name them, or have a flag for each. Several are concatenated, the flags' in a fixed order."""
    if named := pooling.get("pooling_mode"):
        names = named if isinstance(named, list) else [named]
        return [str(name).removesuffix("_tokens") for name in names]
    flags = {name.removesuffix("_tokens").removesuffix("_token"): value for name, value in pooling.items()}
    return [mode for mode in POOLINGS if flags.get(f"pooling_mode_{mode}", mode == "mean")]
