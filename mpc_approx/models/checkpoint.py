"""Where a model's files are, and its weights, held to what its class expects."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx.errors import UsageError
from mpc_approx.models import configuration, tensors
from mpc_approx.models.adapters import Adapter
from mpc_approx.models.repository import Repository
from mpc_approx.models.tensors import Tensors

if TYPE_CHECKING:
    from transformers import PretrainedConfig

EMBEDDING = re.compile(r"(^|\.)(shared|embed_tokens|wte|word_embeddings)\.weight$")
# What published checkpoints hold without need: tables that are computed, and heads that only pretraining used.
_SPARE = (
    r"(^|\.)(position_ids|token_type_ids|inv_freq|masked_bias|attn\.bias|attention\.bias|version|_float_tensor)$",
    r"(^|\.)pooler\.dense\.",
    r"^cls\.seq_relationship\.",
    r"^decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight$",
)
_OLD_NAMES = {
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"\.weight_g$": ".parametrizations.weight.original0",
    r"\.weight_v$": ".parametrizations.weight.original1",
}


@dataclass(frozen=True)
class Expected:
    """What a class wants of a checkpoint, by PyTorch's names.

    Attributes:
      shapes: each weight, and a tied one only once.
      aliases: for each further name of a tied weight, its name in `shapes`.
      prefix: the body's name within a model that has a head. A checkpoint of the body alone is saved without it.
      transposed: the matrices that are stored as (inputs, outputs), as GPT-2's are.
      ignorable: patterns of names that the class says it has no use for.
      renamed: patterns of old names, with their replacements.
      defaults: makes each weight that is not learnt, and that a checkpoint may therefore omit.
    """

    shapes: Mapping[str, jax.ShapeDtypeStruct]
    aliases: Mapping[str, str]
    prefix: str
    transposed: Collection[str] = ()
    ignorable: Collection[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Callable[[], np.ndarray]] = field(default_factory=dict)

    def name_of(self, stored: str) -> str:
        """The class's name for a name in a file, or else that name itself."""
        spellings = [stored, *(re.sub(old, new, stored) for old, new in {**_OLD_NAMES, **self.renamed}.items())]
        for name in spellings:
            for candidate in name, f"{self.prefix}.{name}", name.removeprefix(f"{self.prefix}."):
                if candidate in self.shapes or candidate in self.aliases:
                    return candidate
        return stored


@dataclass(frozen=True)
class Checkpoint:
    """A model's files. For an adapter, whatever its own folder lacks comes from its base."""

    repository: Repository
    adapter: Adapter | None

    @classmethod
    def open(cls, repository: Repository) -> Checkpoint:
        return cls(repository, Adapter.find(repository))

    def home_of(self, *filenames: str) -> Repository:
        if self.adapter is None or any(map(self.repository.find, filenames)):
            return self.repository
        return self.adapter.base

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if self.adapter and not self.repository.find("config.json"):
            return self.home_of(filename).read_json(filename)
        return self.repository.read_json(filename)

    def read_config(self) -> PretrainedConfig | None:
        config = configuration.read(self.home_of("config.json"))
        if config is None:
            return None
        if self.adapter:
            self.adapter.choose_head(config)
            self.adapter.untie(config)
        elif any(name.endswith("ForMaskedLM") for name in config.architectures or ()) and self._is_sentence_encoder():
            from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

            config.architectures = [MODEL_MAPPING_NAMES[config.model_type]]
        return config

    def _is_sentence_encoder(self) -> bool:
        """sentence-transformers saves only a model's body, but may leave the name of the class that it came from."""
        return bool(self.repository.find("sentence_bert_config.json") and self.repository.find("1_Pooling/config.json"))

    @functools.cached_property
    def weights_home(self) -> Repository:
        return self.home_of(*(name + ending for name in tensors.MODEL_FILES for ending in ("", ".index.json")))

    def weight_files(self) -> list[str]:
        paths = tensors.find(self.weights_home, tensors.MODEL_FILES)
        if not paths:
            raise UsageError(
                f"{self.weights_home.name!r} holds no weights: none of {', '.join(tensors.MODEL_FILES)}. "
                "Name a folder or a hub model that has them."
            )
        return paths

    def read_weights(self, config: PretrainedConfig, expected: Expected) -> Tensors:
        """Exactly the expected weights. transformers would make up the missing ones, and drop the surplus."""
        stored = tensors.read(self.weight_files())
        found = {expected.name_of(name): array for name, array in stored.items()}
        if len(found) < len(stored):
            raise self._mismatch("holds a weight under two names")
        _fill_tied(found, config, expected)
        if self.adapter:
            if any(name.startswith(f"{expected.prefix}.") for name in stored):
                # The adapter may be for another task than its base, whose head then goes unused.
                known = {*expected.shapes, *expected.aliases}
                found = {name: x for name, x in found.items() if name in known or name.startswith(expected.prefix)}
            found = self.adapter.merged(found, expected.name_of, expected.transposed)
        found |= {name: make() for name, make in expected.defaults.items() if name not in found}
        self._require_match(found, expected)
        return {name: found.pop(name).astype(like.dtype, copy=False) for name, like in expected.shapes.items()}

    def require_same_settings(self, config: PretrainedConfig) -> None:
        """Weights of the right shapes may still have been trained with, say, another activation or rotary base."""
        own = configuration.read(self.repository)
        if own is None or own.has_no_defaults_at_init:
            return
        if self.adapter:
            self.adapter.untie(own)
        theirs, ours = configuration.settings(own), configuration.settings(config)
        for key in theirs:
            if key in ours and theirs[key] != ours[key] and key not in own.sub_configs:
                raise self._mismatch(f"was saved with {key}={theirs[key]!r}, but the model has {ours[key]!r}")

    def _require_match(self, found: Tensors, expected: Expected) -> None:
        if missing := [name for name in expected.shapes if name not in found]:
            raise self._mismatch(f"lacks {_some(missing)}")
        for name, like in expected.shapes.items():
            if found[name].shape != like.shape:
                raise self._mismatch(f"has {name} in the shape {found[name].shape}, but the model needs {like.shape}")
            if jnp.issubdtype(like.dtype, jnp.floating) and not jnp.issubdtype(found[name].dtype, jnp.floating):
                raise self._mismatch(f"has {name} as {found[name].dtype}, but the model needs floats")
        for alias, name in expected.aliases.items():
            if found[alias] is not found[name] and not np.array_equal(found[alias], found[name], equal_nan=True):
                raise UsageError(
                    f"The checkpoint {self.repository.name!r} has different values for {name} and {alias}, which the "
                    "configuration ties. If both are meant, set tie_word_embeddings to false in config.json."
                )
        spare = re.compile("|".join([*_SPARE, *expected.ignorable]))
        unused = [name for name in found if name not in expected.shapes and name not in expected.aliases]
        if surplus := [name for name in unused if not spare.search(name)]:
            raise self._mismatch(f"has {_some(surplus)}, which the model would ignore")

    def _mismatch(self, problem: str) -> UsageError:
        return UsageError(
            f"The checkpoint {self.repository.name!r} {problem}. Use weights that match the configuration."
        )


def _fill_tied(found: Tensors, config: PretrainedConfig, expected: Expected) -> None:
    """A file holds a tied weight under any of its names, or under all. This puts it under all."""
    for alias, name in expected.aliases.items():
        if alias in found:
            found.setdefault(name, found[alias])
    for alias, name in expected.aliases.items():
        if name in found:
            found.setdefault(alias, found[name])
    if getattr(config, configuration.HEAD_FROM_EMBEDDING, False) and "lm_head.weight" in expected.shapes:
        for name in filter(EMBEDDING.search, list(found)):
            found.setdefault("lm_head.weight", found[name])


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
