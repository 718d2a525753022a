"""The Flax classes of transformers that compute what their PyTorch classes do, and the settings for which they do.

The tests compare each class here with PyTorch, with every listed setting off its default. A class or a setting that is
not listed goes through PyTorch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mpc_approx.models import configuration

if TYPE_CHECKING:
    from transformers import PretrainedConfig

ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu", "swish")
ACTIVATION_SETTINGS = ("activation", "activation_function", "dense_act_fn", "hidden_act")


@dataclass(frozen=True)
class Port:
    """A family's classes, and the settings that may differ from their defaults. Each is a list of names with spaces."""

    architectures: str
    settings: str


def _encoder_classes(family: str) -> str:
    heads = "Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"
    return " ".join(family + head for head in heads)


_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_act"
_BERT = f"{_SIZES} vocab_size max_position_embeddings type_vocab_size layer_norm_eps"
_GPT = "vocab_size n_positions n_embd n_layer n_head n_inner activation_function layer_norm_epsilon"
_T5 = (
    "vocab_size d_model d_kv d_ff num_layers num_decoder_layers num_heads relative_attention_num_buckets "
    "relative_attention_max_distance layer_norm_epsilon feed_forward_proj dense_act_fn is_gated_act tie_word_embeddings"
)

PORTS = {
    "bart": Port(
        "BartModel BartForConditionalGeneration",
        "vocab_size d_model max_position_embeddings activation_function scale_embedding num_hidden_layers "
        "encoder_layers encoder_ffn_dim encoder_attention_heads decoder_layers decoder_ffn_dim decoder_attention_heads",
    ),
    "bert": Port(_encoder_classes("Bert"), _BERT),
    "bloom": Port(
        "BloomModel BloomForCausalLM",
        "vocab_size hidden_size n_layer n_head layer_norm_epsilon apply_residual_connection_post_layernorm",
    ),
    "distilbert": Port(
        _encoder_classes("DistilBert"), "vocab_size max_position_embeddings n_layers n_heads dim hidden_dim activation"
    ),
    "gpt2": Port("GPT2Model GPT2LMHeadModel", f"{_GPT} tie_word_embeddings"),
    "gptj": Port("GPTJModel GPTJForCausalLM", f"{_GPT} rotary_dim"),
    "llama": Port(
        "LlamaModel LlamaForCausalLM",
        f"{_SIZES} vocab_size max_position_embeddings num_key_value_heads rms_norm_eps rope_theta attention_bias "
        "head_dim tie_word_embeddings",
    ),
    "mt5": Port("MT5Model MT5ForConditionalGeneration", _T5),
    "opt": Port(
        "OPTModel OPTForCausalLM",
        "vocab_size hidden_size ffn_dim num_hidden_layers num_attention_heads max_position_embeddings "
        "word_embed_proj_dim do_layer_norm_before activation_function",
    ),
    "roberta": Port(_encoder_classes("Roberta"), _BERT),
    "t5": Port("T5Model T5ForConditionalGeneration", _T5),
    "vit": Port(
        "ViTModel ViTForImageClassification",
        f"{_SIZES} image_size patch_size num_channels qkv_bias layer_norm_eps pooler_output_size",
    ),
    "xlm-roberta": Port(_encoder_classes("XLMRoberta"), _BERT),
}


def obstacle(config: PretrainedConfig, architecture: str) -> str | None:
    """Why this model cannot run on its Flax class, or None if it can."""
    port = PORTS.get(config.model_type)
    if port is None or architecture not in port.architectures.split():
        return f"{architecture} has no faithful Flax class"

    given, defaults = configuration.settings(config), configuration.settings(type(config)())
    unproven = [key for key in given if given[key] != defaults[key] and key not in port.settings.split()]
    unproven += [key for key in ACTIVATION_SETTINGS if key in given and given[key] not in ACTIVATIONS]
    if "head_dim" in given and given["head_dim"] * config.num_attention_heads != config.hidden_size:
        unproven.append("head_dim")
    if config.model_type == "bloom" and config.n_head.bit_count() != 1:  # Its slopes need a power of two.
        unproven.append("n_head")
    if unproven:
        return f"The Flax class of {architecture} lacks {', '.join(f'{key}={given[key]!r}' for key in unproven)}"
    return None
