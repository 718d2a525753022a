"""Checkpoints that PyTorch saved, held to what PyTorch computes from them."""

import copy
import json
import os

import cloudpickle
import jax
import models_for_tests
import numpy as np
import pytest
import transformers
from models_for_tests import edit_json

import mpc_approx
from mpc_approx import UsageError
from mpc_approx.inference.decoding import Decoder
from mpc_approx.inference.request import make_request
from mpc_approx.models import configuration, ports

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

PROMPTS = ["w1 w2 w3 w4 w2 w3", "w9", "w5 w40"]
TOKENS = {"vocab_size": 64, "eos_token_id": 0, "pad_token_id": 1, "bos_token_id": 2}
DECODER = TOKENS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 48,
}
GROUPED = DECODER | {"num_key_value_heads": 2, "tie_word_embeddings": False}
WINDOWED = GROUPED | {"head_dim": 8, "sliding_window": 3, "num_hidden_layers": 2}
GPT = TOKENS | {"n_embd": 32, "n_inner": 48, "n_layer": 1, "n_head": 4, "n_positions": 48}
BART = TOKENS | {"d_model": 32, "max_position_embeddings": 48, "decoder_start_token_id": 3, "forced_eos_token_id": None}
BART |= {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in {"layers": 1, "ffn_dim": 48, "attention_heads": 4}.items()
}
T5 = TOKENS | {"d_model": 32, "d_kv": 4, "d_ff": 48, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 1}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}

_BERT = DECODER, {"hidden_act": "silu", "type_vocab_size": 3, "layer_norm_eps": 0.1}
_GPT = {"activation_function": "relu", "layer_norm_epsilon": 0.1}
_T5 = {
    "num_layers": 2,
    "num_decoder_layers": 1,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "layer_norm_epsilon": 0.1,
}
# For each Flax port: its sizes, and other values for the rest of the settings that it claims.
PORT_SETTINGS = {
    "bart": (BART, {"activation_function": "relu", "scale_embedding": True}),
    "bert": _BERT,
    "bloom": (
        TOKENS | {"hidden_size": 24, "n_layer": 1, "n_head": 4},
        {"layer_norm_epsilon": 0.1, "apply_residual_connection_post_layernorm": True},
    ),
    "distilbert": (
        TOKENS | {"dim": 32, "hidden_dim": 48, "n_layers": 1, "n_heads": 4, "max_position_embeddings": 48},
        {"activation": "relu"},
    ),
    "gpt2": (GPT, _GPT | {"tie_word_embeddings": False}),
    "gptj": (GPT | {"rotary_dim": 4}, _GPT),
    "llama": (
        GROUPED,
        {
            "hidden_act": "gelu",
            "rms_norm_eps": 0.1,
            "rope_theta": 50.0,
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    "mt5": (T5, _T5 | {"feed_forward_proj": "relu", "tie_word_embeddings": True}),
    "opt": (
        DECODER | {"ffn_dim": 48, "word_embed_proj_dim": 32},
        {"word_embed_proj_dim": 16, "do_layer_norm_before": False, "activation_function": "gelu"},
    ),
    "roberta": _BERT,
    "t5": (T5, _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "vit": (
        DECODER | {"image_size": 16, "patch_size": 8},
        {"hidden_act": "relu", "num_channels": 2, "qkv_bias": False, "layer_norm_eps": 0.1, "pooler_output_size": 8},
    ),
    "xlm-roberta": _BERT,
}


def build(architecture, settings):
    """A PyTorch model with weights large enough for every layer to matter."""
    model_class = getattr(transformers, architecture)
    torch.manual_seed(0)
    module = model_class(model_class.config_class(**settings, attn_implementation="eager")).eval()
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data += 0.25 * torch.randn_like(parameter)
    return module


def save(folder, module, **options):
    module.save_pretrained(folder, **options)
    return models_for_tests.save_tokenizer(folder)


def assert_same_outputs(model, module, inputs=None):
    if inputs is None and model.reads_text:  # Rows that end as a tokenizer ends them, and a padded one.
        inputs = model.text_inputs([np.r_[4:33, 0], np.r_[50:40:-1, 0]])
        if "attention_mask" in inputs:
            inputs["input_ids"][inputs["attention_mask"] == 0] = model.config.pad_token_id
    inputs = inputs or model.example_inputs(batch=2)
    tensors = {name: torch.tensor(x).long() if x.dtype.kind == "i" else torch.tensor(x) for name, x in inputs.items()}
    with torch.no_grad():
        wanted = {name: x.numpy() for name, x in module(**tensors).items() if isinstance(x, torch.Tensor)}
    got = jax.jit(lambda weights, inputs: model(weights, **inputs))(model.weights, inputs)
    for name, expected in wanted.items():
        is_by_token = "attention_mask" in inputs and expected.shape[:2] == inputs["attention_mask"].shape
        kept = inputs["attention_mask"] == 1 if is_by_token else ...
        np.testing.assert_allclose(got[name][kept], expected[kept], atol=2e-4, err_msg=name)
    return inputs, next(iter(wanted.values()))


def pytorch_generation(module, model, prompt, tokens):
    """PyTorch's greedy tokens for this prompt alone, their logits, and by how much each one won."""
    ids = torch.tensor(model.encode(prompt)[None]).long()
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    result = module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options)
    margins = [float(-scores[0].topk(2).values.diff()) for scores in result.scores]
    return result.sequences[0, -len(margins) :].tolist(), torch.cat(result.logits).numpy(), margins


class DecoderShowingLogits(Decoder):
    def _advance(self, logits, *args, **kwargs):
        return super()._advance(logits, *args, **kwargs) | {"logits": logits[:, -1]}


def clear_generation(model, tokens):
    """Our decoder on plain JAX: the tokens and the logits for each of the prompts, as one padded batch."""
    request = make_request(model, PROMPTS, tokens)
    decoder = DecoderShowingLogits(model, request.job)
    states, step = [jax.jit(decoder.first)(model.weights, request.ids, request.mask, None)], jax.jit(decoder.step)
    for made in range(1, tokens):
        states.append(step(model.weights, states[-1], decoder.place(request.mask.sum(1), made), None))
    return [np.stack([state[key] for state in states], 1) for key in ("token", "logits")]


def assert_same_generation(model, module, tokens=5):
    for prompt, made, logits in zip(PROMPTS, *clear_generation(model, tokens), strict=True):
        wanted, wanted_logits, _ = pytorch_generation(module, model, prompt, tokens)
        assert made[: len(wanted)].tolist() == wanted
        assert (made[len(wanted) :] == model.config.eos_token_id).all()
        np.testing.assert_allclose(logits[: len(wanted)], wanted_logits, atol=2e-4)


@pytest.mark.parametrize("family", ports.PORTS)
def test_each_flax_port_equals_pytorch(tmp_path, family):
    port, (sizes, others) = ports.PORTS[family], PORT_SETTINGS[family]
    architectures = port.architectures.split()
    for number, (architecture, settings) in enumerate(
        [(architectures[1], sizes), *((each, sizes | others) for each in architectures)]
    ):
        module = build(architecture, settings)
        model = mpc_approx.load(save(tmp_path / str(number), module), route="flax")
        assert_same_outputs(model, module)
        if model.generates and number:
            assert_same_generation(model, module, tokens=3)
    given, defaults = configuration.settings(model.config), configuration.settings(type(model.config)())
    assert {key for key in given if given[key] != defaults[key]} == set(port.settings.split())


@pytest.mark.parametrize("name", ports.ACTIVATIONS)
def test_flax_activations_equal_pytorchs(name):
    from transformers import activations, modeling_flax_utils

    x = np.linspace(-6, 6, 97, dtype=np.float32)
    np.testing.assert_allclose(
        modeling_flax_utils.ACT2FN[name](x), activations.ACT2FN[name](torch.tensor(x)), atol=2e-6
    )


CURRENT = {
    "Qwen2ForCausalLM": GROUPED,
    "Qwen3ForCausalLM": GROUPED | {"head_dim": 16},
    "LlamaForCausalLM": GROUPED | {"rope_scaling": LLAMA_3},
    "MistralForCausalLM": GROUPED | {"sliding_window": 3},
    "Gemma2ForCausalLM": WINDOWED,
    "Gemma3ForCausalLM": WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]},
    "Phi3ForCausalLM": GROUPED,
    "GPTNeoXForCausalLM": DECODER,
}


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "Gemma2ForCausalLM"])
def test_current_language_models_generate_pytorchs_tokens_on_spu(tmp_path, spu, architecture):
    module = build(architecture, CURRENT[architecture])
    model = mpc_approx.load(save(tmp_path, module))
    assert model.route == "torch"
    made = mpc_approx.Generator(model, session=spu.session).generate(PROMPTS, 4).token_ids
    for prompt, row in zip(PROMPTS, made, strict=True):
        wanted, _, margins = pytorch_generation(module, model, prompt, 4)
        models_for_tests.assert_same_tokens(row, wanted, margins)


_LONG_ROTARY = {"type": "longrope", "short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [9.0] * 4}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *CURRENT.items(),
        ("MistralForCausalLM", GROUPED | {"sliding_window": None}),
        ("Phi3ForCausalLM", GROUPED | {"rope_scaling": _LONG_ROTARY, "original_max_position_embeddings": 32}),
        ("Olmo2ForCausalLM", GROUPED),
        ("FalconForCausalLM", DECODER),
        ("StableLmForCausalLM", GROUPED),
        ("GraniteForCausalLM", GROUPED | {"logits_scaling": 2.0, "residual_multiplier": 0.5}),
        ("MixtralForCausalLM", GROUPED | {"num_local_experts": 3}),
        ("OlmoeForCausalLM", GROUPED | {"num_experts": 3, "num_experts_per_tok": 2}),
        ("Qwen3MoeForCausalLM", GROUPED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
        ("MptForCausalLM", DECODER),
        ("BloomForCausalLM", TOKENS | {"hidden_size": 24, "n_layer": 1, "n_head": 6}),
        ("MarianMTModel", BART | {"decoder_vocab_size": 64}),
        ("UMT5ForConditionalGeneration", T5),
    ],
)
def test_families_give_pytorchs_logits_at_each_step(tmp_path, architecture, settings):
    module = build(architecture, settings)
    assert_same_generation(mpc_approx.load(save(tmp_path, module)), module)


def test_roberta_generates_with_the_positions_that_it_was_trained_on(tmp_path):
    """transformers' own `generate` counts them from 0, and so disagrees with the model's forward pass."""
    module = build("RobertaForCausalLM", DECODER | {"is_decoder": True})
    model = mpc_approx.load(save(tmp_path, module))
    made, logits = clear_generation(model, 3)
    wanted = module(torch.tensor([[*model.encode(PROMPTS[1]), *made[1, :2]]]).long()).logits
    np.testing.assert_allclose(logits[1], wanted[0].detach(), atol=2e-4)
    assert model.max_length == 46


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("MambaForCausalLM", DECODER, "MambaForCausalLM cannot generate"),
        ("BartForCausalLM", BART, "BartForCausalLM cannot generate"),
        ("RobertaForCausalLM", DECODER, "is_decoder"),
        ("GraniteMoeForCausalLM", GROUPED, "block_sparse_moe"),
    ],
)
def test_models_that_cannot_generate_are_refused_by_name(tmp_path, architecture, settings, message):
    with pytest.raises(UsageError, match=message):
        clear_generation(mpc_approx.load(save(tmp_path, build(architecture, settings))), 2)


@pytest.mark.parametrize(
    ("architecture", "settings", "demands"),
    [
        ("GPT2LMHeadModel", GPT, {"repetition_penalty": 1.7, "suppress_tokens": list(range(8, 30))}),
        ("GPT2LMHeadModel", GPT, {"eos_token_id": [0, *range(5, 60)], "min_length": 5}),
        (
            "GPT2LMHeadModel",
            GPT,
            {"eos_token_id": [0, *range(20, 64)], "min_new_tokens": 3, "begin_suppress_tokens": list(range(3, 20))},
        ),
        (
            "BartForConditionalGeneration",
            BART,
            {"forced_bos_token_id": 7, "forced_eos_token_id": 0, "no_repeat_ngram_size": 2, "min_length": 7}
            | {"bad_words_ids": [[i] for i in range(12, 40)], "begin_suppress_tokens": list(range(40, 60))},
        ),
    ],
)
def test_generation_config_is_honoured_as_in_pytorch(tmp_path, architecture, settings, demands):
    module = build(architecture, settings)
    module.generation_config.update(**demands, _from_model_config=False)
    assert_same_generation(mpc_approx.load(save(tmp_path, module)), module, tokens=9)


_VISION = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "patch_size": 8, "image_size": 32}


def test_models_that_flax_misread(tmp_path):
    electra = build("ElectraForSequenceClassification", DECODER | {"embedding_size": 16})
    assert_same_outputs(mpc_approx.load(save(tmp_path / "electra", electra)), electra)

    dinov2 = build("Dinov2Model", _VISION)
    save(tmp_path / "dinov2", dinov2)
    edit_json(tmp_path / "dinov2/preprocessor_config.json", do_center_crop=True, crop_size={"height": 16, "width": 24})
    inputs, _ = assert_same_outputs(mpc_approx.load(tmp_path / "dinov2"), dinov2)
    assert inputs["pixel_values"].shape == (2, 3, 16, 24)


def test_models_that_write_about_images_and_sound(tmp_path):
    encoder, decoder = build("ViTModel", _VISION | {"intermediate_size": 48}), build("TrOCRForCausalLM", BART)
    trocr = transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder).eval()
    trocr.config.decoder_start_token_id = 2
    trocr.encoder.pooler = None  # As in the published checkpoints.
    whisper = build("WhisperForConditionalGeneration", BART | {"num_mel_bins": 8, "max_source_positions": 6})
    for module in trocr, whisper:
        model = mpc_approx.load(save(tmp_path / type(module).__name__, module))
        inputs, wanted = assert_same_outputs(model, module)
        np.testing.assert_allclose(model.reference(inputs), wanted, atol=1e-5)
        with pytest.raises(UsageError, match="does not generate text from text"):
            make_request(model, "w1")


def as_version_5(folder, *dropped, **added):
    fields = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in fields.items() if key not in dropped}
    (folder / "config.json").write_text(json.dumps(kept | added | {"transformers_version": "5.0.0"}))
    return mpc_approx.load(folder)


@pytest.mark.parametrize(
    ("architecture", "base", "old", "new"),
    [
        (
            "LlamaForCausalLM",
            GROUPED,
            {"rope_theta": 50.0, "rope_scaling": LLAMA_3},
            {"rope_parameters": LLAMA_3 | {"rope_theta": 50.0}},
        ),
        (
            "GPTNeoXForCausalLM",
            DECODER,
            {"rotary_emb_base": 50, "rope_theta": 50, "rotary_pct": 0.5, "partial_rotary_factor": 0.5},
            {"rope_parameters": {"rope_type": "default", "rope_theta": 50, "partial_rotary_factor": 0.5}},
        ),
        (
            "Gemma3ForCausalLM",
            CURRENT["Gemma3ForCausalLM"],
            {"rope_theta": 90, "rope_local_base_freq": 9, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
            {
                "rope_parameters": {
                    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 90},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 9},
                }
            },
        ),
        (
            "ModernBertModel",
            DECODER | {"num_hidden_layers": 3, "local_attention": 4, "reference_compile": False},
            {"global_rope_theta": 90, "local_rope_theta": 9, "global_attn_every_n_layers": 2},
            {
                "layer_types": ["full_attention", "sliding_attention", "full_attention"],
                "rope_parameters": {
                    "full_attention": {"rope_type": "default", "rope_theta": 90},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 9},
                },
            },
        ),
        (
            "T5ForConditionalGeneration",
            T5,
            {"tie_word_embeddings": False},
            {"tie_word_embeddings": True, "scale_decoder_outputs": False},
        ),
        ("MT5ForConditionalGeneration", T5, {"tie_word_embeddings": False}, {"tie_word_embeddings": True}),
    ],
)
def test_folders_that_transformers_5_saved(tmp_path, architecture, base, old, new):
    module = build(architecture, base | old)
    save(tmp_path, module)
    assert_same_outputs(as_version_5(tmp_path, *old, **new), module)


@pytest.mark.parametrize("route", ["flax", "torch"])
def test_sharded_bfloat16_pickles_and_the_reference(tmp_path, route):
    module = build("GPT2LMHeadModel", GPT).bfloat16()
    model = mpc_approx.load(save(tmp_path, module, safe_serialization=False, max_shard_size="8KB"), route=route)
    assert len(list(tmp_path.glob("pytorch_model-*.bin"))) > 1
    inputs, wanted = assert_same_outputs(model, module.float())
    np.testing.assert_allclose(model.reference(inputs), wanted, atol=1e-5)

    pickled = cloudpickle.dumps(mpc_approx.prepare(model.forward, model.weights, inputs).run)
    assert not any(x.tobytes()[:32] in pickled for x in jax.tree.leaves(model.weights))


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save(tmp_path, build("GPT2LMHeadModel", GPT), safe_serialization=False)
    torch.save({"transformer.wte.weight": Trap()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match="more than weights"):
        _ = mpc_approx.load(tmp_path).weights
    assert not (tmp_path / "ran").exists()


def test_surplus_layers_are_an_error_through_pytorch_too(tmp_path):
    save(tmp_path, build("Qwen2ForCausalLM", GROUPED | {"num_hidden_layers": 2}))
    edit_json(tmp_path / "config.json", num_hidden_layers=1, layer_types=["full_attention"])
    with pytest.raises(UsageError, match=r"model\.layers\.1\..* would ignore"):
        _ = mpc_approx.load(tmp_path).weights


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("base", "head", "settings", "lora", "is_beside_base"),
    [
        ("GPT2LMHeadModel", None, GPT, {"target_modules": ["attn.c_proj", "c_fc"], "lora_bias": True}, True),
        (
            "Qwen2ForCausalLM",
            None,
            GROUPED,
            {"target_modules": "all-linear", "use_dora": True, "use_rslora": True, "bias": "all"}
            | {"alpha_pattern": {"q_proj": 20}, "rank_pattern": {"v_proj": 3}},
            False,
        ),
        (
            "LlamaForCausalLM",
            None,
            GROUPED | {"tie_word_embeddings": True},
            {"target_modules": ["embed_tokens", "o_proj"], "task_type": "CAUSAL_LM"},
            False,
        ),
        ("RobertaForMaskedLM", "RobertaForSequenceClassification", DECODER, {"task_type": "SEQ_CLS"}, False),
    ],
)
def test_lora_adapters_equal_pefts(tmp_path, base, head, settings, lora, is_beside_base):
    peft = pytest.importorskip("peft")
    base_folder = save(tmp_path / "base", build(base, settings))
    module = getattr(transformers, head or base).from_pretrained(base_folder, num_labels=3, attn_implementation="eager")
    adapted = peft.get_peft_model(module, peft.LoraConfig(r=2, lora_alpha=5, **copy.deepcopy(lora))).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.25 * torch.randn_like(parameter)
    folder = base_folder if is_beside_base else tmp_path / "adapter"
    adapted.save_pretrained(folder)

    model = mpc_approx.load(folder)
    inputs, wanted = assert_same_outputs(model, adapted)
    np.testing.assert_allclose(model.reference(inputs), wanted, atol=1e-5)
    assert model.encode("w1").tolist() == [3]


@pytest.mark.parametrize(("architecture", "settings"), [("GPT2LMHeadModel", GPT), ("LlamaForCausalLM", GROUPED)])
def test_both_routes_cost_the_same(tmp_path, architecture, settings):
    folder, totals = save(tmp_path, build(architecture, settings)), {}
    for route in "flax", "torch":
        model = mpc_approx.load(folder, route=route)
        request = make_request(model, PROMPTS[0], 4)
        decoder, first = Decoder(model, request.job), (request.ids, None, None)
        step = jax.eval_shape(decoder.first, model.shapes, *first), decoder.place(request.mask.sum(1), 1), None
        costs = [
            mpc_approx.profile(decoder.first, model.shapes, *first).patched.total,
            mpc_approx.profile(decoder.step, model.shapes, *step, public=[1]).patched.total,
        ]
        totals[route] = [(cost.bytes, cost.messages) for cost in costs]
    np.testing.assert_allclose(totals["torch"], totals["flax"], rtol=0.03)
