"""Reads config.json as transformers 4 or 5 wrote it, and refuses what we cannot honour."""

from __future__ import annotations

import copy
import re
from typing import TYPE_CHECKING, Any

from mpc_approx.errors import UsageError
from mpc_approx.models.repository import Repository, explained

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# Marks an output layer that is a weight of its own, which the checkpoint may store only as the embedding.
HEAD_FROM_EMBEDDING = "head_from_embedding"

# Settings that change no forward pass at inference: they are for training, generation or bookkeeping.
_INERT = re.compile(
    r"^_|drop|^initializer_|^init_std$|^summary_|^output_|_token_id$|^chunk_size_|^(id2label|label2id|problem_type)$"
    r"|^(architectures|transformers_version|tokenizer_class|dtype|use_cache|return_dict|torchscript|use_bfloat16)$"
    r"|^(task_specific_params|finetuning_task|prefix|pretraining_tp|tf_legacy_loss)$"
)
# Settings that would change the result and that no class here reads, each with its harmless values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "quantization_config": (None,),
    "per_layer_config": (None, {}),
    "is_causal": (None, True),
    "use_bidirectional_attention": (None, False),
}
# For models with two kinds of layer: where transformers 4 keeps the rotary base of the full and of the sliding layers,
# and whether the sliding layers are scaled like the full ones.
_ROTARY_BY_LAYER = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq", False),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq", False),
    "olmo3": ("rope_theta", "rope_theta", False),
    "modernbert": ("global_rope_theta", "local_rope_theta", True),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta", True),
}


def read(repository: Repository) -> PretrainedConfig | None:
    import transformers

    fields = repository.read_json("config.json")
    if fields is None:
        return None
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise UsageError(
            f"transformers {transformers.__version__} has no model of the type {model_type!r}, and a checkpoint's own "
            "code is never run. Build the module yourself, and pass it to mpc_approx.from_torch."
        )
    with explained(repository.name):
        config_class = transformers.CONFIG_MAPPING[model_type]
        return config_class.from_dict(_as_version_4(fields, _major_version(fields)))


def settings(config: PretrainedConfig) -> dict[str, Any]:
    """The settings that the configuration's class knows and that can change what the model computes."""
    import transformers

    for_generation = transformers.GenerationConfig().to_dict()
    known = [key for key in type(config)().to_dict() if key not in for_generation and not _INERT.search(key)]
    return {key: getattr(config, key, None) for key in known}


def _major_version(fields: dict[str, Any]) -> int:
    return int(str(fields.get("transformers_version") or 4).split(".")[0])


def _as_version_4(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Moves what transformers 5 renamed back to where transformers 4 looks. It would take defaults without a word."""
    fields = {
        key: _as_version_4(value, version) if isinstance(value, dict) and "model_type" in value else copy.copy(value)
        for key, value in fields.items()
    }
    model_type = fields["model_type"]
    for key, harmless in _UNSUPPORTED.items():
        if fields.get(key) not in harmless and (model_type, key) != ("gemma3_text", "use_bidirectional_attention"):
            raise _unsupported(key)

    if rotary := fields.pop("rope_parameters", None):
        is_by_layer = any(isinstance(value, dict) for value in rotary.values())
        fields |= _rotary_by_layer(model_type, rotary) if is_by_layer else _rotary(model_type, rotary)
    if model_type.startswith("modernbert") and version >= 5 and fields.get("layer_types"):
        fields["global_attn_every_n_layers"] = _period_of_full_attention(fields["layer_types"])
    if model_type == "qwen3_moe" and "num_local_experts" in fields:
        fields["num_experts"] = fields.pop("num_local_experts")

    # In transformers 4, tying T5's output layer also scales its input. Version 5 always writes that the layer is tied,
    # even when it saves other weights for it. It notes the scaling apart, and never scales for mT5.
    if fields.pop("scale_decoder_outputs", None) is False or (model_type == "mt5" and version >= 5):
        fields |= {"tie_word_embeddings": False, HEAD_FROM_EMBEDDING: True}
    return fields


def _rotary(model_type: str, parameters: dict[str, Any]) -> dict[str, Any]:
    scaling = dict(parameters)
    fields: dict[str, Any] = {
        key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling
    }
    if model_type.startswith("gpt_neox"):
        names = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
        fields = {names[key]: value for key, value in fields.items()}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "default":
        return fields | {"rope_scaling": None}
    if model_type == "phi3" and kind == "longrope":  # Its class accepts exactly these three keys.
        if "attention_factor" in scaling or "factor" in scaling:
            raise _unsupported("rope_parameters")
        if "original_max_position_embeddings" in scaling:
            fields["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
        scaling = {"type": kind, "short_factor": scaling["short_factor"], "long_factor": scaling["long_factor"]}
    return fields | {"rope_scaling": scaling}


def _rotary_by_layer(model_type: str, parameters: dict[str, Any]) -> dict[str, Any]:
    if model_type not in _ROTARY_BY_LAYER or parameters.keys() != {"full_attention", "sliding_attention"}:
        raise _unsupported("rope_parameters")
    full_name, sliding_name, scales_sliding = _ROTARY_BY_LAYER[model_type]
    full, sliding = (_rotary(model_type, parameters[kind]) for kind in ("full_attention", "sliding_attention"))
    full_base, sliding_base = full.pop("rope_theta"), sliding.pop("rope_theta")
    wanted_of_sliding = full if scales_sliding else full | {"rope_scaling": None}
    if sliding != wanted_of_sliding or (full_name == sliding_name and full_base != sliding_base):
        raise _unsupported("rope_parameters")
    return full | {full_name: full_base, sliding_name: sliding_base}


def _period_of_full_attention(layer_types: list[str]) -> int:
    full = [i for i, kind in enumerate(layer_types) if kind == "full_attention"]
    period = full[1] if len(full) > 1 else len(layer_types)
    if full != list(range(0, len(layer_types), period)):
        raise _unsupported("layer_types")
    return period


def _unsupported(setting: str) -> UsageError:
    return UsageError(
        f"The model's {setting} in config.json cannot be honoured, so its output would be wrong. "
        "Choose a checkpoint without that setting."
    )
