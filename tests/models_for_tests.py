"""Tiny random models, saved as users' checkpoints are."""

import json

import jax
import numpy as np
import tokenizers
import transformers

WORDS = ["<end>", "<unk>", *(f"w{i}" for i in range(62))]
SMALL = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "eos_token_id": 0,
}
ENCODER = {**SMALL, "intermediate_size": 64}
CONFIGS = {
    "GPT2LMHeadModel": ("GPT2Config", {**SMALL, "n_positions": 48}),
    "LlamaForCausalLM": (
        "LlamaConfig",
        {**ENCODER, "num_key_value_heads": 2, "max_position_embeddings": 48, "rope_theta": 500.0},
    ),
    "T5ForConditionalGeneration": (
        "T5Config",
        {
            **SMALL,
            "d_kv": 8,
            "d_ff": 64,
            "num_decoder_layers": 2,
            "feed_forward_proj": "gated-gelu",
            "decoder_start_token_id": 1,
            "tie_word_embeddings": False,
        },
    ),
    "BertForMaskedLM": ("BertConfig", {**ENCODER, "max_position_embeddings": 48}),
    "DistilBertForSequenceClassification": (
        "DistilBertConfig",
        {**SMALL, "hidden_dim": 64, "max_position_embeddings": 48},
    ),
    "ViTForImageClassification": ("ViTConfig", {**ENCODER, "image_size": 16, "patch_size": 8}),
    "OPTForCausalLM": ("OPTConfig", {**SMALL, "ffn_dim": 64, "word_embed_proj_dim": 32, "max_position_embeddings": 48}),
    "BloomForCausalLM": ("BloomConfig", SMALL),
    "GPTJForCausalLM": ("GPTJConfig", {**SMALL, "n_positions": 48, "rotary_dim": 4}),
}


def build(architecture, dtype="float32", seed=0, **settings):
    """The transformers model, and weights large enough for every layer to matter."""
    kind, defaults = CONFIGS[architecture]
    config = getattr(transformers, kind)(**defaults | settings, architectures=[architecture])
    model = getattr(transformers, f"Flax{architecture}")(config, dtype=jax.numpy.dtype(dtype), _do_init=False)
    random = np.random.default_rng(seed)

    def draw(path, leaf):
        return (random.normal(size=leaf.shape) * 0.2 + (path[-1].key in ("scale", "weight"))).astype(np.float32)

    return model, jax.tree_util.tree_map_with_path(draw, model.params_shape_tree)


def save(folder, architecture="GPT2LMHeadModel", edit=None, **settings):
    model, weights = build(architecture, **settings)
    if edit:
        edit(weights)
    model.save_pretrained(folder, params=weights)
    return save_tokenizer(folder)


def save_tokenizer(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return str(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def exact_greedy(model, prompt, tokens):
    """The tokens and their margins, by recomputing the whole text in plain JAX with no cache."""
    inputs, (start,) = model.continuation_inputs([prompt], tokens)
    ids, margins, forward = inputs[model.written], [], jax.jit(model.forward)
    for place in range(start, start + tokens):
        logits = np.asarray(forward(model.weights, inputs))[0, place - 1]
        ids[0, place] = logits.argmax()
        margins.append(np.diff(np.sort(logits)[-2:])[0])
    return ids[0, start:].tolist(), margins


def assert_same_tokens(made, wanted, margins):
    """Texts may part only where the two best logits were nearly tied."""
    first = next((i for i, (a, b) in enumerate(zip(made, wanted, strict=False)) if a != b), None)
    assert made == wanted if first is None else margins[first] < 0.1, (made, wanted, margins)


def assert_same_but_for_near_ties(model, prompt, made, tokens):
    wanted, margins = exact_greedy(model, prompt, tokens)
    end = model.config.eos_token_id
    assert_same_tokens(made, wanted[: wanted.index(end) + 1] if end in wanted else wanted, margins)
