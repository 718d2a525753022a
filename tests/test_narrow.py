"""Packed comparisons on proven ranges: right up to the proven bound, and refused just past it."""

import pickle

import jax
import jax.numpy as jnp
import models_for_tests
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import mpc_approx
from mpc_approx import Policy, UsageError, prepare
from mpc_approx.compiler import hoist
from mpc_approx.kernels.narrow_activation import ACTIVATION_RANGE
from mpc_approx.kernels.narrow_softmax import SCORE_RANGE

WIDTH, HEADS, TOKENS = 16, 4, 48
WIDE = Policy(wide=True)


def normalised(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def forms(prepared):
    return {type(node.kernel).__name__ for node in prepared.program.graph.nodes}


def mlp(activation):
    return lambda w, x: activation(normalised(x) @ w["kernel"] + w["bias"])


def mlp_reaching(bound, random):
    """Weights whose first feature gives `bound` for the first input, and −bound for the second."""
    kernel = random.normal(size=(WIDTH, 64)).astype(np.float32) / 2
    kernel[:, 0] *= bound / (np.sqrt(WIDTH) * np.linalg.norm(kernel[:, 0]))
    x = np.concatenate([kernel[:, :1].T, -kernel[:, :1].T, random.normal(size=(62, WIDTH))]).astype(np.float32)
    return {"kernel": kernel, "bias": np.zeros(64, np.float32)}, x


@pytest.mark.parametrize("name", ["gelu", "silu", "tanh", "mish"])
def test_activations_are_right_at_the_proven_bound(spu, random, name):
    """The normalisation's own error is left out by comparing with the function of SPU's own dense layer."""
    weights, x = mlp_reaching(ACTIVATION_RANGE / 1.011, random)
    function = mlp(lambda h: (h + 0, getattr(jax.nn, name)(h)))
    narrow, wide = prepare(function, weights, x), prepare(function, weights, x, policy=WIDE)
    assert "NarrowActivation" in forms(narrow) - forms(wide)
    spu(wide.run, wide.weights, x)
    wide_cost = spu.cost
    h, y = spu(narrow.run, narrow.weights, x)
    assert h[0, 0] > 0.98 * ACTIVATION_RANGE and h[1, 0] < -0.98 * ACTIVATION_RANGE
    stated = {"gelu": 2.1e-3, "silu": 1.1e-3, "tanh": 1.5e-3, "mish": 2.6e-3}[name]
    assert np.abs(y - getattr(jax.nn, name)(h)).max() <= stated
    assert spu.cost.bytes <= wide_cost.bytes - 90 * y.size


def test_weights_just_past_the_bound_are_refused_and_run_wide(spu, random):
    weights, x = mlp_reaching(ACTIVATION_RANGE * 1.001, random)
    with pytest.raises(UsageError, match=r"input of gelu.*Policy\(wide=True\)"):
        _ = prepare(mlp(jax.nn.gelu), weights, x).weights
    shared, run = prepare(mlp(jax.nn.gelu), weights, x, policy=WIDE)
    np.testing.assert_allclose(spu(run, shared, x), mlp(jax.nn.gelu)(weights, x), atol=8e-3, rtol=2e-3)


def test_nothing_is_narrowed_without_a_proof(random):
    weights, x = mlp_reaching(1, random)
    unproven = [lambda w, x: jax.nn.gelu(x @ w["kernel"]), lambda w, x: jax.nn.gelu((normalised(x) + x) @ w["kernel"])]
    unproven.append(lambda w, x: jax.nn.gelu(normalised(x.T).T @ w["kernel"]))  # Columns are bounded, not rows.
    for function in unproven:
        assert not prepare(function, weights, x).program.premises


def test_other_shapes_rest_only_on_what_was_proven(spu, random):
    """Two rows are too few to pack, so nothing is proven. Many rows must then not be packed either."""
    weights, x = mlp_reaching(4 * ACTIVATION_RANGE, random)
    shared, run = prepare(mlp(jax.nn.silu), weights, x[:2])
    for each in run, pickle.loads(pickle.dumps(run)):
        assert not each.program(x).premises
    np.testing.assert_allclose(spu(run, shared, x), mlp(jax.nn.silu)(weights, x), atol=8e-3, rtol=2e-3)
    assert prepare(mlp(jax.nn.silu), weights, x[:8]).run.program(x).premises


def scores_of(w, x):
    q, k = ((normalised(x) @ w[name]).reshape(len(x), HEADS, -1) for name in "qk")
    return jnp.einsum("qhd,khd->hqk", q, k) / 2


def attention_reaching(bound, random):
    """In the first head, the first token scores `bound` with itself and −bound with the second."""
    w = {name: random.normal(size=(WIDTH, WIDTH)).astype(np.float32) / 3 for name in "qkv"}
    direction = np.linalg.svd(w["q"][:, :4])[0][:, 0]
    w["k"][:, :4] = w["q"][:, :4] = w["q"][:, :4] * np.sqrt(2 * bound / WIDTH) / np.linalg.norm(w["q"][:, :4], 2)
    return w, np.concatenate([[direction, -direction], random.normal(size=(TOKENS - 2, WIDTH))]).astype(np.float32)


CAUSAL = np.tri(TOKENS, dtype=bool)
MASKS = {
    "none": lambda scores, shown: scores,
    "causal": lambda scores, shown: jnp.where(CAUSAL, scores, -np.inf),
    "secret padding": lambda scores, shown: scores + jnp.where(CAUSAL & (shown > 0), 0, np.finfo(np.float32).min),
    "a bias": lambda scores, shown: scores + (shown - 1) * 3.0 - 10_000 * ~CAUSAL,
}


@pytest.mark.parametrize("mask", MASKS)
def test_softmax_is_right_at_the_proven_bound(spu, random, mask):
    weights, x = attention_reaching(SCORE_RANGE / 1.021, random)
    shown = (np.arange(TOKENS) % 5 != 3).astype(np.int32)

    def function(w, x, shown):
        return scores_of(w, x), jax.nn.softmax(MASKS[mask](scores_of(w, x), shown))

    prepared = prepare(function, weights, x, shown)
    assert "NarrowSoftmax" in forms(prepared)
    scores, probabilities = spu(prepared.run, prepared.weights, x, shown)
    assert scores.max() > 0.97 * SCORE_RANGE and scores.min() < -0.97 * SCORE_RANGE
    with jax.experimental.enable_x64():
        wanted = special.softmax(np.asarray(MASKS[mask](scores.astype(np.float64), shown)), -1)
    assert np.abs(probabilities - wanted).max() <= 1e-3


def test_scores_just_past_the_bound_are_refused(random):
    weights, x = attention_reaching(SCORE_RANGE * 1.001, random)
    with pytest.raises(UsageError, match="attention score"):
        _ = prepare(lambda w, x: jax.nn.softmax(scores_of(w, x)), weights, x).weights


@given(st.integers(0, 999))
def test_no_input_passes_a_proven_bound(seed):
    """Gradient ascent looks for one, through a scale, biases and a rotary embedding."""
    random = np.random.default_rng(seed)
    w = {name: random.normal(size=shape).astype(np.float32) for name, shape in ROTARY_SHAPES.items()}
    (premise,) = ROTARY.program.premises
    leaves = dict(enumerate(jax.tree.leaves(w)))
    bound = premise.bound.compute(lambda node: node.value if node.is_constant else hoist.compute(node, leaves))
    x = random.normal(size=(TOKENS, WIDTH)).astype(np.float32)
    assert bound / 8 < climb(w, x) <= bound


def rotary_scores(w, x):
    angles = np.tile(np.outer(np.arange(TOKENS), [1, 0.1]), 2)[:, None].astype(np.float32)
    h = (normalised(x) * w["scale"] + w["shift"]) @ w["qk"] + w["bias"]
    q, k = (part.reshape(TOKENS, HEADS, 4) for part in jnp.split(h, 2, -1))
    q, k = (y * np.cos(angles) + jnp.concatenate([-y[..., 2:], y[..., :2]], -1) * np.sin(angles) for y in (q, k))
    return jnp.einsum("qhd,khd->hqk", q, k)


@jax.jit
def climb(w, x):
    def step(_, x):
        slope = jax.grad(lambda x: rotary_scores(w, x)[:, 0, 1].max())(x)
        return normalised(x + 2 * slope / jnp.linalg.norm(slope))

    return rotary_scores(w, jax.lax.fori_loop(0, 50, step, x)).max()


ROTARY_SHAPES = {"scale": (WIDTH,), "shift": (WIDTH,), "qk": (WIDTH, 2 * WIDTH), "bias": (2 * WIDTH,)}
ROTARY = prepare(
    lambda w, x: jax.nn.softmax(rotary_scores(w, x)),
    {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in ROTARY_SHAPES.items()},
    np.zeros((TOKENS, WIDTH), np.float32),
)


@pytest.mark.parametrize(
    "architecture",
    [
        "GPT2LMHeadModel",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("LlamaForCausalLM", "BertForMaskedLM")),
    ],
)
def test_whole_models(spu, random, architecture):
    model, weights = models_for_tests.build(architecture, num_hidden_layers=1)
    ids, shown = random.integers(0, 64, (1, TOKENS)), (np.arange(TOKENS) < 40).astype(np.int32)[None]

    def forward(w, ids, shown):
        return model(ids, shown, params=w).logits

    prepared = prepare(forward, weights, ids, shown)
    assert {"NarrowActivation", "Attend"} <= forms(prepared)
    assert "every attention score" in {premise.what for premise in prepared.program.premises}
    np.testing.assert_allclose(spu(prepared.run, prepared.weights, ids, shown), forward(weights, ids, shown), atol=0.03)
    assert spu.cost.bytes == pytest.approx(mpc_approx.profile(forward, weights, ids, shown).patched.total.bytes, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [("aby3", 128), ("aby3", 64, 16), ("semi2k",), ("cheetah",)], ids=str)
def test_other_rings_and_protocols(other_spu, random, settings):
    weights, x = attention_reaching(4, random)

    def function(w, x):
        return jax.nn.softmax(scores_of(w, x)), jax.nn.gelu(normalised(x) @ w["v"])

    prepared = prepare(function, weights, x)
    assert {"NarrowActivation", "NarrowSoftmax"} <= forms(prepared)
    for got, wanted in zip(other_spu(*settings)(prepared.run, prepared.weights, x), function(weights, x), strict=True):
        np.testing.assert_allclose(got, wanted, atol=8e-3)
