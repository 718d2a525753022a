import json
from pathlib import Path

import jax
import models_for_tests
import numpy as np
import pytest
import safetensors.numpy

import mpc_approx
from mpc_approx import UsageError

IDS = np.array([[5, 9, 2, 7, 1, 1], [3, 4, 5, 6, 7, 8]], np.int32)
MASK = (IDS > 1).astype(np.int32)


@pytest.mark.parametrize(
    "architecture", ["BertForMaskedLM", "DistilBertForSequenceClassification", "ViTForImageClassification"]
)
def test_encoders_on_spu(spu, tmp_path, random, architecture):
    model = mpc_approx.load(models_for_tests.save(tmp_path, architecture, num_hidden_layers=1))
    inputs = (IDS, MASK) if model.reads_text else (random.normal(size=(1, 3, 16, 16)).astype(np.float32),)
    prepared = mpc_approx.prepare(lambda weights, *inputs: model(weights, *inputs).logits, model.weights, *inputs)
    np.testing.assert_allclose(
        spu(prepared.run, prepared.weights, *inputs), model(model.weights, *inputs).logits, atol=0.02
    )
    assert {"gelu", "softmax", "layer_norm"} <= prepared.counts.keys()
    assert not prepared.remaining


def llama_in_numpy(tensors, ids, theta):
    """One layer, four heads in two groups, tied embeddings; independent of Flax, with complex rotations."""

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * tensors[f"model.{name}.weight"]

    def dense(x, name):
        return x @ tensors[f"model.layers.0.{name}_proj.weight"].T

    def rotated(x):
        z = (x[..., :4] + 1j * x[..., 4:]) * np.exp(
            1j * np.arange(len(x))[:, None, None] * theta ** (-np.arange(4) / 4)
        )
        return np.concatenate([z.real, z.imag], -1)

    x = tensors["model.embed_tokens.weight"][ids]
    q, k, v = (
        dense(norm(x, "layers.0.input_layernorm"), f"self_attn.{name}").reshape(len(ids), -1, 8) for name in "qkv"
    )
    weights = np.exp(np.einsum("qhd,khd->hqk", rotated(q), rotated(k).repeat(2, 1)) / 8**0.5) * np.tri(len(ids))
    x = x + dense(
        np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v.repeat(2, 1)).reshape(x.shape),
        "self_attn.o",
    )
    gate, up = (dense(norm(x, "layers.0.post_attention_layernorm"), f"mlp.{name}") for name in ("gate", "up"))
    return norm(x + dense(gate / (1 + np.exp(-gate)) * up, "mlp.down"), "norm") @ tensors["model.embed_tokens.weight"].T


@pytest.fixture
def pytorch_llama(tmp_path):
    """A tied checkpoint in PyTorch's layout."""
    models_for_tests.save(tmp_path, "LlamaForCausalLM", num_hidden_layers=1, tie_word_embeddings=True)
    (tmp_path / "flax_model.msgpack").unlink()
    weights = models_for_tests.build("LlamaForCausalLM", num_hidden_layers=1)[1]["model"]
    tensors = {
        ".".join(["model", *(part.key for part in path[:-1]), "weight"]): np.ascontiguousarray(
            x.T if path[-1].key == "kernel" else x
        )
        for path, x in jax.tree_util.tree_leaves_with_path(weights)
    }
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path, tensors


def test_llama_uses_rope_theta_and_tied_embeddings(pytorch_llama):
    folder, tensors = pytorch_llama
    model = mpc_approx.load(folder)
    logits = model.logits(model.weights, IDS[1:])[0]
    np.testing.assert_allclose(logits, llama_in_numpy(tensors, IDS[1], 500), atol=1e-4)
    assert np.abs(logits - llama_in_numpy(tensors, IDS[1], 10_000)).max() > 0.01


@pytest.mark.parametrize(
    "setting", [{"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {"mlp_bias": True}, {"head_dim": 16}]
)
def test_settings_that_flax_would_misread_are_refused(pytorch_llama, setting):
    path = pytorch_llama[0] / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with pytest.raises(UsageError, match=f"ignores {next(iter(setting))}"):
        mpc_approx.load(path.parent)


def test_damaged_checkpoints_are_refused(pytorch_llama):
    folder, tensors = pytorch_llama
    del tensors["model.norm.weight"]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match="lacks model/norm/weight"):
        _ = mpc_approx.load(folder).weights
    Path(folder, "model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(UsageError, match="Cannot load"):
        _ = mpc_approx.load(folder).weights


@pytest.mark.parametrize("protocol", ["semi2k", "cheetah"])
def test_a_model_under_other_protocols(other_spu, tiny_gpt2, protocol):
    model = mpc_approx.load(tiny_gpt2)
    shared, run = mpc_approx.prepare(model.logits, model.weights, IDS[:1, :3])
    np.testing.assert_allclose(
        other_spu(protocol)(run, shared, IDS[:1, :3]), model.logits(model.weights, IDS[:1, :3]), atol=0.01
    )
