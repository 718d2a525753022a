import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import models_for_tests
import numpy as np
import pytest

import mpc_approx
from mpc_approx import Policy, check
from mpc_approx.analysis.quality import language

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 16)).astype(np.float32)
IDS = RANDOM.integers(2, 60, (2, 12)).astype(np.int32)
MARKUP = "w1 <script>alert(1)</script> [bold red]x[/] \x1b[2J $\\frac$"


def causes(result):
    return [fault.cause for fault in result.faults]


@pytest.fixture(scope="module")
def model(tiny_gpt2):
    return mpc_approx.load(tiny_gpt2)


def test_stages_separate_the_causes_and_predict_spu(model):
    result = check(
        model.logits, model.weights, IDS, spu=True, half=["float16", "bfloat16"], targets=np.roll(IDS, -1, 1)
    )
    kl = {name: metrics.mean_kl for name, metrics in result.stages.items()}
    assert result.ok
    assert list(kl) == ["exact", "float16", "bfloat16", "approximations", "fixed point", "SPU"]
    assert 0 == kl["exact"] < kl["float16"] < kl["bfloat16"]
    assert kl["SPU"] == pytest.approx(kl["fixed point"], rel=0.2)
    assert result.stages["SPU"].perplexity == pytest.approx(result.stages["exact"].perplexity, rel=1e-3)
    assert all(layer.headroom_bits > 15 for layer in result.layers)
    partly = check(model.logits, model.weights, IDS, half=["bfloat16"], half_blocks=["*/ln_f"], logits=True)
    assert 0 < partly.stages["bfloat16"].mean_kl < kl["bfloat16"]


def test_the_tutorial(model):
    result = check(model.logits, model.weights, IDS, policy="tutorial", logits=True, spu=True)
    assert causes(result) == ["exp-explodes", "patch-never-fired"]
    assert (result.faults[0].layer, result.faults[0].operation) == ("transformer/h/0/attn", "exp in softmax")
    assert result.stages["approximations"].mean_kl < 1e-6 < 0.01 < result.stages["SPU"].mean_kl


def test_garbage_that_is_masked_is_no_fault(model):
    assert check(model.logits, model.weights, IDS, policy="best", logits=True).ok


def layer_norm(_, x):
    return nn.LayerNorm(use_bias=False, use_scale=False).apply({}, x)


@pytest.mark.parametrize(
    ("function", "x", "cause", "value"),
    [
        (layer_norm, X * 1000, "rsqrt-range", (X * 1000).var(-1).max()),
        (lambda _, x: x @ x.T, X * 30000, "product-overflow", (X * X).sum(-1).max() * 9e8),
        (lambda _, x: x.mean(), np.full(50_000, 3, np.float32), "mean-rounding", 50_000),
        (
            lambda _, x: jax.nn.softmax(X + x + x[:1]),
            np.where(X < -0.2, -np.inf, 0).astype(np.float32),
            "ring-wrap",
            None,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_planted_faults_on_stock_spu(function, x, cause, value):
    result = check(function, None, x, policy="best" if cause == "ring-wrap" else "stock", spu=True)
    assert causes(result) == [cause]
    assert value is None or result.faults[0].value == pytest.approx(value, rel=0.01)
    assert result.stages["SPU"].relative_error > 0.02
    assert check(function, None, x).ok == (cause != "product-overflow")


def test_a_nan_in_the_weights(tmp_path, cli):
    def plant(weights):
        weights["transformer"]["h"]["1"]["mlp"]["c_fc"]["kernel"][2, 3] = np.nan

    status, out, _ = cli(
        "check", "w1 w2", "--model", models_for_tests.save(tmp_path, edit=plant), "--tokens", 2, "--json"
    )
    (fault,) = json.loads(out)["faults"]
    assert (status, fault["cause"], fault["layer"]) == (1, "nan", "transformer/h/1/mlp/c_fc")
    assert "(2, 3)" in fault["explanation"]


@pytest.mark.parametrize("policy", ["default", "stock"])
def test_too_few_fraction_bits(model, policy):
    assert causes(check(model.logits, model.weights, IDS, policy=policy, logits=True, ring_bits=32)) == [
        "too-few-fraction-bits"
    ]


def test_patches_that_never_fire(model, monkeypatch):
    assert causes(check(model.logits, model.weights, IDS, policy=Policy(modules={"decoder/*": "precise"}))) == [
        "patch-never-fired"
    ]
    monkeypatch.setattr(jax.nn, "gelu", jnp.sin)
    assert causes(check(model.logits, model.weights, IDS)) == ["patch-never-fired"]


def test_a_fit_used_outside_its_domain():
    narrow = mpc_approx.fit(np.tanh, domain=(-0.5, 0.5), max_error=1e-3)
    assert causes(check(lambda _, x: jnp.tanh(x), None, X, policy=Policy(tanh=narrow))) == ["approximation"]


@pytest.mark.parametrize(("gap", "verdict"), [(0.05, "near-tie"), (2.0, "fault")])
def test_a_near_tie_is_no_fault(model, gap, verdict):
    logits = np.zeros((2, 64))
    logits[1, 4] = gap
    text = language._compare(model, "SPU", "w1", np.array([3, 4]), np.array([3, 5]), logits)
    assert (text.first_difference, text.margin, text.verdict) == (2, gap, verdict)


def test_command_and_report_keep_markup_as_text(cli, tiny_gpt2, tmp_path):
    status, out, _ = cli("check", MARKUP, "--model", tiny_gpt2, "--tokens", 3, "--html", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert status == 0
    assert "[bold red]x[/] \\x1b[2J" in out
    assert "\x1b" not in out + page
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert page.count("data:image/svg+xml") == 3
    (tmp_path / "text.txt").write_text("w1 w2 w3 " * 30)
    assert cli("check", "--text", tmp_path / "text.txt", "--model", tiny_gpt2, "--max-kl", 1e-12)[0] == 1


@pytest.mark.parametrize("architecture", ["T5ForConditionalGeneration", "BertForMaskedLM", "ViTForImageClassification"])
def test_commands_on_other_kinds_of_model(cli, tmp_path, architecture):
    folder = models_for_tests.save(tmp_path, architecture, num_hidden_layers=1)
    assert cli("check", "w1 w2", "w3", "--model", folder, "--tokens", 2, "--half")[0] == 0
    assert cli("profile", "--model", folder, "--length", 8)[0] == 0


def test_calibration_is_more_accurate_on_other_data_at_no_more_bytes(model, cli, tmp_path):
    (tmp_path / "sample.txt").write_text(" ".join(RANDOM.choice(models_for_tests.WORDS[2:], 400)))
    assert cli("calibrate", tmp_path / "sample.txt", "--model", model.name, "--save", tmp_path / "policy.json")[0] == 0
    policy, ids = Policy.load(tmp_path / "policy.json"), RANDOM.integers(2, 60, (8, 48)).astype(np.int32)
    default, calibrated = (check(model.logits, model.weights, ids, policy=each, logits=True) for each in (None, policy))
    assert calibrated.stages["fixed point"].mean_kl < default.stages["fixed point"].mean_kl
    costs = mpc_approx.profile(model.logits, model.shapes, ids, policy=policy, baseline="default")
    assert costs.patched.total.bytes <= costs.baseline.total.bytes
