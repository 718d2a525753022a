import json
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import models_for_tests
import numpy as np
import pytest
import transformers
from jax import lax

import mpc_approx
from mpc_approx import Policy, check
from mpc_approx.analysis.quality import hub_models
from mpc_approx.analysis.quality.measures import Criteria
from mpc_approx.analysis.quality.stages import Stages, Subject
from mpc_approx.circuit.format import Format
from mpc_approx.compiler.tracing import redirect
from mpc_approx.kernels.activation import Activation
from mpc_approx.policy.recipes import as_recipe

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 16)).astype(np.float32)
IDS = RANDOM.integers(2, 60, (2, 12)).astype(np.int32)
MARKUP = "w1 <script>alert(1)</script> [bold red]x[/] \x1b[2J $\\frac$"


def causes(result):
    return [fault.cause for fault in result.faults]


@pytest.fixture(scope="module")
def model(tiny_gpt2):
    return mpc_approx.load(tiny_gpt2)


@pytest.mark.slow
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


def test_a_fit_that_the_function_calls_outside_its_domain():
    narrow = mpc_approx.fit(np.tanh, domain=(-0.5, 0.5), max_error=1e-3)
    assert check(lambda _, x: narrow(x), None, np.float32([-0.5, 0.3, 0.5])).ok
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (fault,) = check(lambda _, x: narrow(x), None, np.float32([0.3, 2])).faults
    assert (fault.cause, fault.value) == ("approximation", 2)


def test_the_reference_is_the_untouched_function(monkeypatch):
    """A kernel whose own idea of its function is wrong must not be its own judge, even inside a block."""
    monkeypatch.setattr(redirect, "Activation", lambda name: Activation("silu"))
    with warnings.catch_warnings(), mpc_approx.approximate():
        warnings.simplefilter("ignore")
        assert causes(check(lambda _, x: jax.nn.gelu(x), None, X)) == ["rewritten-differs"]


def test_another_reference():
    def project(w, x):
        return x @ w

    assert check(project, X.T, X, reference=lambda x: x @ X.T).ok
    result = check(project, X.T, X, reference=lambda x: x @ X.T[::-1])
    assert causes(result) == ["differs-from-reference"]
    with pytest.raises(mpc_approx.UsageError, match="shapes"):
        check(project, X.T, X, reference=lambda x: x)


def test_half_precision_in_the_function_is_not_held_against_spu():
    def cancel(_, x):
        return ((x.astype(jnp.bfloat16) + 100) - 100).astype(np.float32)

    assert check(cancel, None, X).ok


def test_prepare_and_approximate_are_different_programs(spu):
    def batch_norm(variance, x):
        return x * lax.rsqrt(variance + 1e-12)

    variance = np.full(16, 1e-7, np.float32)
    assert check(batch_norm, variance, X).ok
    wrapped = mpc_approx.approximate()(batch_norm)
    for result in check(batch_norm, variance, X, under="approximate"), check(wrapped, variance, X):
        assert (result.under, causes(result)) == ("approximate", ["resolution"])
        assert result.faults[0].remedy.startswith("Use prepare()")
    assert not np.allclose(spu(wrapped, variance, X), batch_norm(variance, X), rtol=0.1)


MASKED = np.float32([1, 2, 3, -np.inf])
WIDE = RANDOM.normal(size=(2, 4096)).astype(np.float32)


@pytest.mark.parametrize(
    ("exact", "right", "wrong", "logits", "kind"),
    [
        ([[1.0, 3.0]], [[11.0, 13.01]], [[1.0, 3.5]], True, "distribution"),
        ([0.25, 0.75], [0.255, 0.745], [0.3, 0.7], False, "distribution"),
        ([[-11.0]], [[-11.05]], [[-6.6]], True, "single score"),
        ([100_000, 7], [100_000, 7], [99_999, 7], False, "integers"),
        ([1e-3, -1e-3], [1.01e-3, -1e-3], [5e-4, -1e-3], False, "values"),
        ([2.0, 1e6], [2.0, 1.001e6], [0.0, 1e6], False, "values"),
        (MASKED, [1, 2, 3, -(2.0**30)], [1, 2, 3, 2.0**30], False, "values"),
        ([1.0, 2.0], [1.0, 2.0], [1.0, np.nan], False, "values"),
        (WIDE, WIDE + 0.02 * WIDE[::-1], WIDE + (np.arange(4096) == 7), False, "embedding"),
    ],
)
def test_each_kind_of_output_has_its_measure(exact, right, wrong, logits, kind):
    passing, failing = (Criteria(logits).measure([np.asarray(exact)], [np.asarray(got)]) for got in (right, wrong))
    assert (passing.passes, failing.passes, failing.judgements[0].kind) == (True, False, kind)


def test_an_output_after_the_logits_counts():
    assert not check(lambda _, x: (x, (x * 3e4) @ (x * 3e4).T), None, X, logits=True).ok


def down_and_up(x):
    return lax.scan(lambda y, _: (y * 2.5, None), lax.fori_loop(0, 60, lambda _, y: y * 0.4, x), None, length=60)[0]


# Each of these is wrong on stock SPU. The emulator must say how wrong.
STOCK_FAULTS = {
    "scaled mask": (lambda x: jax.nn.softmax(x.at[3].set(-np.inf) / 0.7), np.float32([1, 2, 3, 4])),
    "log": (jnp.log, np.float32([1e6, 3])),
    "exp2": (jnp.exp2, np.float32([14, 3])),
    "division": (lambda x: x[0] / x[1], np.float32([6e5, 3e5])),
    "integer division": (lambda x: x[0] // x[1], np.int32([3_000_000, 3])),
    "bytes": (lambda x: (x + x).astype(np.float32), np.uint8([200, 3])),
    "loop": (down_and_up, np.float32([1000.5, -3])),
}


def test_the_emulator_fails_where_stock_spu_does(spu):
    functions, arguments = zip(*STOCK_FAULTS.values(), strict=True)
    on_spu = spu(lambda *given: [f(x) for f, x in zip(functions, given, strict=True)], *arguments)
    for (name, (function, x)), got in zip(STOCK_FAULTS.items(), on_spu, strict=True):
        result = check(lambda _, x, function=function: function(x), None, x, policy="stock")
        assert not result.ok, name
        assert not Criteria().measure([np.asarray(function(jnp.asarray(x)))], [got]).passes, name


def test_stock_functions_are_emulated_closely(spu):
    x = np.float32([0.01, 0.3, 1, 2.5, 7, 12])
    large = np.float32([20, 900, 1e5, 3e5, 1e6])

    def functions(_, x, large):
        of_both = [f(y) for y in (x, large) for f in (jnp.log, lax.rsqrt, jnp.sqrt, jnp.tanh, lax.erf, lambda y: 5 / y)]
        return [*of_both, jnp.exp(x), jax.nn.sigmoid(-x), jnp.sin(x), jnp.cos(x), x ** x[::-1].clip(0, 2)]

    stages = Stages(Subject(functions, None, (x, large), recipe=as_recipe("stock", Format())))
    for got, emulated in zip(spu(functions, None, x, large), stages.emulated((x, large)), strict=True):
        np.testing.assert_allclose(emulated, got, rtol=5e-3, atol=2e-4)


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (jnp.tan, "tan"),
        (lambda x: jnp.linalg.eigh(x @ x.T)[0], "eigh"),
        (lambda x: jax.scipy.stats.chi2.sf(x * x, 3), "igammac"),
        (lambda x: lax.while_loop(lambda y: jnp.abs(y).sum() < 1000, lambda y: 2 * y, x), "while"),
        (lambda x: x if x.sum() > 0 else -x, ""),
    ],
)
def test_what_spu_cannot_run_is_a_fault(function, operation, capsys):
    result = check(lambda _, x: function(x), None, X)
    assert [(fault.cause, fault.operation) for fault in result.faults] == [("cannot-run", operation)]
    mpc_approx.show(result)
    assert "FAIL" in capsys.readouterr().out


@pytest.mark.parametrize("x", [np.float32([1e15]), np.int64([98_765_432_101])])
def test_what_cannot_be_shared_is_a_fault(x):
    assert causes(check(lambda _, x: x > 0, None, x)) == ["cannot-run"]


def test_a_closed_over_array_is_a_weight_for_prepare_and_a_fault_for_approximate():
    table = X.T

    def project(_, x):
        return x @ table

    assert check(project, None, X).ok
    assert causes(check(project, None, X, under="approximate")) == ["cannot-run"]


def test_weights_too_large_for_the_narrow_circuits(tmp_path, cli):
    def enlarge(weights):
        weights["transformer"]["h"]["0"]["mlp"]["c_fc"]["kernel"] *= 1e4

    folder = models_for_tests.save(tmp_path, edit=enlarge, num_hidden_layers=1)
    model = mpc_approx.load(folder)
    (fault,) = check(model.logits, model.weights, IDS, logits=True).faults
    assert (fault.cause, "wide=True" in fault.remedy) == ("cannot-run", True)
    (tmp_path / "text.txt").write_text("w1 w2 w3 " * 8)
    out = cli("check", "--text", tmp_path / "text.txt", "--model", folder, "--half", "--json")[1]
    assert json.loads(out)["recipe"] == "default with wide circuits"
    assert "fixed point" in json.loads(out)["stages"]


def test_an_operation_that_the_emulator_lacks_goes_to_spu():
    result = check(lambda _, x: jnp.tan(x), None, X, policy="stock")
    assert [(fault.cause, fault.operation) for fault in result.faults] == [("cannot-run", "tan")]


def test_random_numbers_from_a_public_key():
    assert check(lambda _, x: x + jax.random.normal(jax.random.key(0), x.shape), None, X).ok


def test_an_approximation_is_blamed_and_not_the_product_that_magnifies_it():
    def function(w, x):
        with jax.named_scope("mlp"):
            hidden = jax.nn.gelu(x)
        with jax.named_scope("head"):
            return (hidden - hidden[::-1]) @ w

    x = X[:1] + 0.01 * X
    (fault,) = check(function, X.T * 100, x, max_error=0.01, policy="fast").faults
    assert (fault.cause, fault.layer, fault.operation) == ("approximation", "mlp", "gelu")
    assert "the default policy" in fault.remedy
    assert check(function, X.T * 100, x, max_error=0.01, policy="precise").ok
    (fault,) = check(function, X.T * 100, x, max_error=1e-5, policy="precise").faults
    assert '"precise"' not in fault.remedy


def test_a_wider_ring_is_advised_only_if_it_helps():
    (fault,) = check(lambda _, x: x @ x.T, None, X * 3e4).faults
    assert "ring_bits=128" in fault.remedy
    (fault,) = check(lambda _, x: x @ x.T, None, X * 1e13).faults
    assert "ring_bits" not in fault.remedy


@pytest.mark.parametrize(("gap", "verdict"), [(0.05, "near-tie"), (2.0, "fault")])
def test_a_near_tie_is_no_fault(model, gap, verdict):
    logits = np.zeros((2, 64))
    logits[1, 4] = gap
    text = hub_models.compare_texts(model, "SPU", "w1", np.array([3, 4]), np.array([3, 5]), logits)
    assert (text.first_difference, text.margin, text.verdict) == (2, gap, verdict)


@pytest.mark.slow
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
@pytest.mark.slow
def test_commands_on_other_kinds_of_model(cli, tmp_path, architecture):
    folder = models_for_tests.save(tmp_path, architecture, num_hidden_layers=1)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    (tmp_path / "text.txt").write_text("w1 w2 w3 " * 4)
    inputs = {
        "T5ForConditionalGeneration": ["w1 w2", "w3", "--tokens", 2],
        "BertForMaskedLM": ["--text", tmp_path / "text.txt"],
        "ViTForImageClassification": [],
    }
    assert cli("check", *inputs[architecture], "--model", folder, "--half")[0] == 0
    assert cli("profile", "--model", folder, "--length", 8)[0] == 0


@pytest.mark.slow
def test_calibration_is_more_accurate_on_other_data_at_no_more_bytes(model, cli, tmp_path):
    (tmp_path / "sample.txt").write_text(" ".join(RANDOM.choice(models_for_tests.WORDS[2:], 400)))
    assert cli("calibrate", tmp_path / "sample.txt", "--model", model.name, "--save", tmp_path / "policy.json")[0] == 0
    policy, ids = Policy.load(tmp_path / "policy.json"), RANDOM.integers(2, 60, (8, 48)).astype(np.int32)
    default, calibrated = (check(model.logits, model.weights, ids, policy=each, logits=True) for each in (None, policy))
    assert calibrated.stages["fixed point"].mean_kl < default.stages["fixed point"].mean_kl
    costs = mpc_approx.profile(model.logits, model.shapes, ids, policy=policy, baseline="default")
    assert costs.patched.total.bytes <= costs.baseline.total.bytes
