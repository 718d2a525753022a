"""Tiny random BERT-like checkpoints for each task, with a WordPiece tokenizer."""

import json

import jax
import numpy as np
import transformers

WORDS = [
    "the", "a", "is", "was", "in", "of", "where", "who", "born", "film", "dog", "ada", "london", "paris", "love",
    "warm", "dull", "walk", ".", "?", "##s", "##lace", "##ing",
]  # fmt: skip
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 40, "pad_token_id": 0}


def save(folder, architecture, **settings):
    model_class = getattr(transformers, f"Flax{architecture}")
    is_image = architecture.startswith("ViT")
    inner = {"hidden_dim" if architecture.startswith("Distil") else "intermediate_size": 32}
    own = {"image_size": 16, "patch_size": 8} if is_image else TEXT
    config = model_class.config_class(**SIZES | inner | own | settings, architectures=[architecture])
    model, random = model_class(config, _do_init=False), np.random.default_rng(0)

    def draw(path, leaf):
        spread = 1 if "word_embeddings" in jax.tree_util.keystr(path) else 0.3
        return (random.normal(size=leaf.shape) * spread + (path[-1].key == "scale")).astype(np.float32)

    model.save_pretrained(folder, params=jax.tree_util.tree_map_with_path(draw, model.params_shape_tree))
    if is_image:
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    else:
        (folder / "vocab.txt").write_text("\n".join(VOCABULARY))
        transformers.BertTokenizerFast(str(folder / "vocab.txt")).save_pretrained(folder)
    return str(folder)


def describe_pooling(folder, *later_modules, **flags):
    """Adds the files that sentence-transformers saves."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in later_modules}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{k}": v for k, v in flags.items()}))


def outputs(folder, *texts, **arrays):
    """What transformers' own class gives for one input, with no padding."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, f"Flax{config.architectures[0]}").from_pretrained(folder, _do_init=False)
    if texts:
        arrays = dict(transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="np"))
    if config.model_type == "distilbert":
        del arrays["token_type_ids"]
    return jax.tree.map(lambda x: np.asarray(x)[0], dict(jax.jit(model[0].__call__)(**arrays, params=model[1])))
