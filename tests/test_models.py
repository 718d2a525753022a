import pickle
import shutil

import jax
import models_for_tests
import numpy as np
import pytest
import safetensors.numpy
from models_for_tests import edit_json
from tokenizers.processors import TemplateProcessing

import mpc_approx
from mpc_approx import UsageError
from mpc_approx.models import repository

IDS = np.array([[5, 9, 2, 7, 1, 1], [3, 4, 5, 6, 7, 8]], np.int32)
MASK = (IDS > 1).astype(np.int32)


@pytest.mark.parametrize(
    "architecture", ["BertForMaskedLM", "DistilBertForSequenceClassification", "ViTForImageClassification"]
)
@pytest.mark.slow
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


def assert_is_llama(model, tensors, theta=500):
    logits = jax.jit(model.logits)(model.weights, IDS[1:])[0]
    np.testing.assert_allclose(logits, llama_in_numpy(tensors, IDS[1], theta), atol=1e-4)


def write(path, tensors):
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setattr(repository, "is_installed", lambda package: False)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling.*mpc-approx.torch"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling.*mpc-approx.torch"),
        ({"mlp_bias": True}, "mlp_bias.*mpc-approx.torch"),
        ({"head_dim": 16}, "head_dim.*mpc-approx.torch"),
        ({"hidden_act": "relu2"}, "hidden_act.*mpc-approx.torch"),
        ({"model_type": "mistral", "architectures": ["MistralForCausalLM"]}, "MistralForCausalLM.*mpc-approx.torch"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "rope_parameters"),
        ({"model_type": "my_own"}, "code is never run"),
        ({"architectures": None}, "names no class"),
    ],
)
def test_settings_that_would_be_misread_are_refused_by_name(pytorch_llama, without_torch, setting, message):
    edit_json(pytorch_llama[0] / "config.json", **setting)
    with pytest.raises(UsageError, match=message):
        mpc_approx.load(pytorch_llama[0])


def test_a_folder_from_transformers_5_in_bfloat16_shards(pytorch_llama):
    folder, tensors = pytorch_llama
    tensors = {name: x.astype(jax.numpy.bfloat16) for name, x in tensors.items()}
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        write(folder / shard, {name: x for name, x in tensors.items() if shards[name] == shard})
    edit_json(folder / "model.safetensors.index.json", weight_map=shards)
    edit_json(folder / "config.json", rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 70})
    edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend", extra_special_tokens=["w3"])
    model = mpc_approx.load(folder)
    assert_is_llama(model, {name: x.astype(np.float32) for name, x in tensors.items()}, theta=70)
    assert model.decode(model.encode("w2 w3 w4")) == "w2 w4"


def test_a_tied_but_unscaled_t5_from_transformers_5(tmp_path):
    folder = models_for_tests.save(tmp_path, "T5ForConditionalGeneration", lambda weights: weights.pop("lm_head"))
    edit_json(tmp_path / "config.json", tie_word_embeddings=True, scale_decoder_outputs=False)
    model = mpc_approx.load(folder)
    assert not model.config.tie_word_embeddings
    np.testing.assert_array_equal(model.weights["lm_head"]["kernel"], model.weights["shared"]["embedding"].T)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks {NORM}"),
        ({NORM: np.ones(31, np.float32)}, r"shape \(31,\)"),
        ({NORM: np.ones(32, np.int8)}, "as int8"),
        ({"model.layers.1.input_layernorm.weight": np.ones(32, np.float32)}, "layers.1.*would ignore"),
        ({"model.layers.0.mlp.up_proj.bias": np.ones(64, np.float32)}, "up_proj.bias.*would ignore"),
        ({"lm_head.weight": np.ones((64, 32), np.float32)}, "tie_word_embeddings"),
    ],
)
def test_weights_that_do_not_match_are_refused(pytorch_llama, changes, message):
    folder, tensors = pytorch_llama
    write(folder / "model.safetensors", {name: x for name, x in (tensors | changes).items() if x is not None})
    with pytest.raises(UsageError, match=message):
        _ = mpc_approx.load(folder).weights


def test_stale_buffers_and_either_name_of_a_tied_weight_are_accepted(pytorch_llama):
    folder, tensors = pytorch_llama
    stored = tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}
    stored["lm_head.weight"] = stored.pop("model.embed_tokens.weight")
    write(folder / "model.safetensors", stored)
    assert_is_llama(mpc_approx.load(folder), tensors)


def test_damaged_files_are_refused(pytorch_llama, without_torch):
    folder, _ = pytorch_llama
    (folder / "model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(UsageError, match="Cannot load"):
        _ = mpc_approx.load(folder).weights
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UsageError, match=r"mpc-approx\[torch\]"):
        _ = mpc_approx.load(folder).weights
    (folder / "config.json").write_text("{")
    with pytest.raises(UsageError, match=r"config\.json"):
        mpc_approx.load(folder)


def test_only_the_owner_needs_the_weights(pytorch_llama, tmp_path_factory):
    folder, tensors = pytorch_llama
    public = tmp_path_factory.mktemp("public")
    shutil.copy(folder / "config.json", public)
    owners, others = mpc_approx.load(public, weights=folder), mpc_approx.load(public)
    assert (others.shapes, others.description) == (owners.shapes, owners.description)
    assert_is_llama(owners, tensors)
    assert tensors[NORM].tobytes() not in pickle.dumps(owners)
    with pytest.raises(UsageError, match="holds no weights"):
        _ = others.weights

    edit_json(folder / "config.json", rope_theta=9)
    with pytest.raises(UsageError, match="saved with rope_theta=9"):
        _ = mpc_approx.load(public, weights=folder).weights


@pytest.mark.parametrize("is_beside_base", [True, False])
def test_a_lora_adapter_is_added_to_its_base(pytorch_llama, random, is_beside_base):
    base, tensors = pytorch_llama
    folder, layer = base if is_beside_base else base / "adapter", "model.layers.0.self_attn.v_proj"
    folder.mkdir(exist_ok=True)
    down, up = (random.normal(0, 0.2, shape).astype(np.float32) for shape in ((2, 32), (16, 2)))
    factors = {f"base_model.model.{layer}.lora_{name}.weight": x for name, x in (("A", down), ("B", up))}
    write(folder / "adapter_model.safetensors", factors)
    edit_json(folder / "adapter_config.json", peft_type="LORA", r=2, lora_alpha=6, base_model_name_or_path=str(base))
    assert_is_llama(mpc_approx.load(folder), tensors | {f"{layer}.weight": tensors[f"{layer}.weight"] + 3 * up @ down})

    for setting in {"layer_replication": [[0, 1]]}, {"init_lora_weights": "pissa"}, {"peft_type": "PREFIX_TUNING"}:
        edit_json(folder / "adapter_config.json", **setting)
        with pytest.raises(UsageError, match=f"{next(iter(setting))}.*merge_and_unload"):
            mpc_approx.load(folder)


def test_a_revision_picks_the_files(pytorch_llama, tmp_path_factory, monkeypatch):
    """The hub's client finds a commit in its cache without going to the network."""
    folder, tensors = pytorch_llama
    cache, commit = tmp_path_factory.mktemp("hub"), "ab" * 20
    shutil.copytree(folder, cache / "models--someone--tiny" / "snapshots" / commit)
    absent = cache / "models--someone--tiny" / ".no_exist" / commit
    absent.mkdir(parents=True)
    (absent / "adapter_config.json").touch()
    monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", str(cache))
    monkeypatch.setattr("transformers.utils.hub._is_offline_mode", True)
    assert_is_llama(mpc_approx.load("someone/tiny", revision=commit), tensors)
    with pytest.raises(UsageError, match="Cannot load"):
        mpc_approx.load("someone/tiny", revision="cd" * 20)
    with pytest.raises(UsageError, match="is a folder"):
        mpc_approx.load(folder, revision=commit)


def test_a_sentence_encoder_has_no_head_whatever_its_configuration_says(tmp_path):
    models_for_tests.save(tmp_path, "BertForMaskedLM", num_hidden_layers=1)
    (tmp_path / "1_Pooling").mkdir()
    for name in "sentence_bert_config.json", "1_Pooling/config.json":
        edit_json(tmp_path / name)
    model = mpc_approx.load(tmp_path)
    assert not model.gives_logits
    assert jax.eval_shape(model.forward, model.shapes, model.example_inputs(5)).shape == (1, 5, 32)


def test_weights_that_are_first_read_while_tracing_stay_secret(tiny_gpt2):
    model = mpc_approx.load(tiny_gpt2)
    with pytest.raises(UsageError, match="not among its arguments"):
        mpc_approx.prepare(lambda _, ids: model.logits(model.weights, ids), {}, IDS)


def test_input_past_the_last_position_is_refused(tmp_path):
    model = mpc_approx.load(models_for_tests.save(tmp_path, "BertForMaskedLM", num_hidden_layers=1))
    assert jax.eval_shape(model.logits, model.shapes, np.ones((1, 48), np.int32)).shape == (1, 48, 64)
    with pytest.raises(UsageError, match="48 tokens for this model, not 49"):
        mpc_approx.prepare(model.logits, model.shapes, np.ones((1, 49), np.int32))


def test_chat_messages_and_templates_start_with_one_first_token(tiny_gpt2):
    model, messages = mpc_approx.load(tiny_gpt2), [{"role": "user", "content": "w7 w8"}]
    with pytest.raises(UsageError, match="no chat template"):
        model.encode(messages)
    with pytest.raises(UsageError, match="needs a role and a text"):
        model.encode([{"text": "w7"}])

    tokenizer = model.tokenizer
    tokenizer.bos_token = "w0"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("w0 $A", special_tokens=[("w0", 2)])
    tokenizer.chat_template = "{{ bos_token }} {{ messages[0].content }}{% if add_generation_prompt %} w1{% endif %}"
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    for prompt in messages, rendered, "w7 w8 w1":
        assert model.encode(prompt).tolist() == [2, 9, 10, 3]


@pytest.mark.parametrize("protocol", ["semi2k", "cheetah"])
@pytest.mark.slow
def test_a_model_under_other_protocols(other_spu, tiny_gpt2, protocol):
    model = mpc_approx.load(tiny_gpt2)
    shared, run = mpc_approx.prepare(model.logits, model.weights, IDS[:1, :3])
    np.testing.assert_allclose(
        other_spu(protocol)(run, shared, IDS[:1, :3]), model.logits(model.weights, IDS[:1, :3]), atol=0.01
    )
