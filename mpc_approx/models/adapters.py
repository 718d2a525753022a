"""PEFT's LoRA adapters. The owner adds them to the base weights in the clear, so on SPU they cost nothing."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mpc_approx.errors import UsageError
from mpc_approx.models import tensors
from mpc_approx.models.configuration import HEAD_FROM_EMBEDDING
from mpc_approx.models.repository import Repository, explained
from mpc_approx.models.tensors import Tensors

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# The settings that `merged` honours, and those that only say which layers have factors or how they were trained.
_UNDERSTOOD = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
    *("r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "use_dora", "bias", "lora_bias"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "inference_mode", "lora_dropout", "init_lora_weights", "megatron_core", "qalora_group_size"),
    *("eva_config", "runtime_config", "ensure_weight_tying"),
}
# Other initialisations, such as PiSSA's, also change the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_CLASSES_BY_TASK = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "FEATURE_EXTRACTION": "MODEL_MAPPING_NAMES",
}
_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_TIED_LAYERS = re.compile(r"\b(embed_tokens|wte|word_embeddings|lm_head)\b")


@dataclass(frozen=True)
class Adapter:
    repository: Repository
    settings: dict[str, Any]

    @classmethod
    def find(cls, repository: Repository) -> Adapter | None:
        settings = repository.read_json("adapter_config.json")
        if settings is None:
            return None
        if settings.get("peft_type") != "LORA":
            unsupported = ["peft_type"]
        elif settings.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            unsupported = ["init_lora_weights"]
        else:
            unsupported = [key for key, value in settings.items() if value and key not in _UNDERSTOOD]
        if unsupported:
            raise UsageError(
                f"The adapter's {unsupported[0]}={settings.get(unsupported[0])!r} cannot be honoured. "
                "Merge it with peft's merge_and_unload(), and save the result with save_pretrained."
            )
        return cls(repository, settings)

    @property
    def base(self) -> Repository:
        name = self.settings.get("base_model_name_or_path")
        if not name:
            raise UsageError(
                f"The adapter {self.repository.name!r} names no base model. "
                "Set base_model_name_or_path in its adapter_config.json."
            )
        return Repository(name, self.settings.get("revision"))

    def choose_head(self, config: PretrainedConfig) -> None:
        """Gives the configuration the class, and the number of labels, that the adapter was made for."""
        from transformers.models.auto import modeling_auto

        task = self.settings.get("task_type")
        classes = getattr(modeling_auto, _CLASSES_BY_TASK[task]) if task in _CLASSES_BY_TASK else {}
        stated = (self.settings.get("auto_mapping") or {}).get("base_model_class")
        if architecture := stated or classes.get(config.model_type):
            config.architectures = [architecture]
        if str(architecture).endswith("Classification"):
            for name, array in tensors.read(tensors.find(self.repository, tensors.ADAPTER_FILES)).items():
                if re.search(r"\.(classifier|score|out_proj)\.weight$", name):
                    config.num_labels = len(array)  # This keeps the labels' names if their number is right.

    def untie(self, config: PretrainedConfig) -> None:
        """An adapter on the embedding leaves the output layer as it was, and the other way round, even if tied."""
        layers = f"{self.settings.get('target_modules')} {self.settings.get('modules_to_save')}"
        is_causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ())
        if is_causal and config.tie_word_embeddings and _TIED_LAYERS.search(layers):
            config.update({"tie_word_embeddings": False, HEAD_FROM_EMBEDDING: True})

    def merged(self, base: Tensors, rename: Callable[[str], str], transposed: Collection[str]) -> Tensors:
        """The base weights with the adapter applied.

        Args:
          base: the weights, by the names that the model has for them.
          rename: gives that name for a name in a file.
          transposed: the weights that are stored as (inputs, outputs).
        """
        paths = tensors.find(self.repository, tensors.ADAPTER_FILES)
        if not paths:
            raise UsageError(f"The adapter {self.repository.name!r} lacks {tensors.ADAPTER_FILES[0]}. Restore it.")
        result = dict(base)
        factors: dict[str, Tensors] = collections.defaultdict(dict)
        for stored_name, array in tensors.read(paths).items():
            name = stored_name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if match := _FACTOR.fullmatch(name):
                factors[match[1]][match[2]] = array.astype(np.float32)
            else:  # A layer that was trained whole.
                result[rename(name)] = array

        for layer, parts in factors.items():
            weight, bias = rename(f"{layer}.weight"), rename(f"{layer}.bias")
            if weight not in result:
                raise UsageError(f"The adapter changes {layer}, which the model lacks. Use the adapter's own base.")
            with explained(self.repository.name):
                if "embedding_A" in parts or weight in transposed:
                    result[weight] = self._adapted(layer, result[weight].T, parts).T
                else:
                    result[weight] = self._adapted(layer, result[weight], parts)
                if "B.bias" in parts:
                    result[bias] = result[bias].astype(np.float32) + self._scale(layer, parts) * parts["B.bias"]
        return result

    def _adapted(self, layer: str, weight: np.ndarray, parts: Tensors) -> np.ndarray:
        """W + scale · B A, for a weight of the shape (outputs, inputs, *window)."""
        names = ("embedding_A", "embedding_B") if "embedding_A" in parts else ("A.weight", "B.weight")
        down, up = (parts[name] for name in names)
        if (len(up), *down.shape[1:]) != weight.shape:
            raise UsageError(f"The adapter's factors do not fit the weight of {layer}. Use the adapter's own base.")
        change = up.reshape(len(up), -1) @ down.reshape(len(down), -1)
        rows = weight.astype(np.float32).reshape(change.shape) + self._scale(layer, parts) * change
        if "magnitude_vector" in parts:  # DoRA keeps only each row's direction, and learns its length apart.
            rows *= parts["magnitude_vector"].reshape(-1, 1) / np.linalg.norm(rows, axis=1, keepdims=True)
        return rows.reshape(weight.shape)

    def _scale(self, layer: str, parts: Tensors) -> float:
        rank = len(parts["embedding_A"] if "embedding_A" in parts else parts["A.weight"])
        patterns = self.settings.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        alpha = next(alphas, self.settings["lora_alpha"])
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
