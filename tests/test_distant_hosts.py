"""The forms for slow networks keep the stated errors, and take fewer messages."""

import jax
import jax.numpy as jnp
import models_for_tests
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import mpc_approx
from mpc_approx import Policy, UsageError, approximate, layers
from mpc_approx.circuit.cost import NETWORKS, as_network

WAN = Policy(network="wan")


def on_wan(spu, function, *arguments):
    return spu(approximate(WAN)(function), *arguments)


@pytest.mark.parametrize("centre", [True, False])
def test_normalisation_over_its_whole_range(spu, random, centre):
    x = (random.normal(size=(6, 200)) * np.geomspace(0.03, 10_000, 6)[:, None] + 50 * centre).astype(np.float32)
    rows = x.astype(np.float64) - x.astype(np.float64).mean(-1, keepdims=True) * centre
    exact = rows / np.sqrt((rows * rows).mean(-1, keepdims=True) + 1e-5)
    y = on_wan(spu, layers.layer_norm if centre else layers.rms_norm, x)
    assert (np.abs(y - exact) / np.maximum(np.abs(exact), 1)).max() <= 2e-3
    assert spu.cost.messages <= 19  # Three truncations of at most 2, two products, a comparison and its conversion.


@pytest.mark.parametrize(("width", "most_messages"), [(2, 50), (17, 58), (150, 84)])
def test_softmax(spu, random, width, most_messages):
    x = (random.normal(size=(6, width)) * [[0], [0.5], [3], [10], [1000], [3]]).astype(np.float32)
    x[-1, 1::2] = -np.inf
    np.testing.assert_allclose(on_wan(spu, jax.nn.softmax, x), special.softmax(x, -1), atol=1e-3, rtol=0)
    assert spu.cost.messages <= most_messages


@pytest.mark.parametrize(("name", "error"), [("gelu", 2.1e-3), ("tanh", 1.5e-3), ("softplus", 1e-3)])
def test_activations(spu, name, error):
    x, function = np.concatenate([np.linspace(-12, 12, 1001), [-3e4, 3e4]]).astype(np.float32), getattr(jax.nn, name)
    spu(approximate()(function), x)
    local = spu.cost
    np.testing.assert_allclose(on_wan(spu, function, x), function(x), atol=error, rtol=0)
    assert spu.cost.bytes > local.bytes  # It took the other form.


@settings(max_examples=6)
@given(st.integers(2, 300), st.integers(0, 99))
def test_argmax_gives_ties_to_the_first_index(spu, width, seed):
    x = np.random.default_rng(seed).choice(
        np.array([-np.inf, -1, 0, 2], np.float32), (5, width), p=[0.5, 0.3, 0.19, 0.01]
    )
    np.testing.assert_array_equal(on_wan(spu, lambda x: jnp.argmax(x, -1), x), x.argmax(-1))


def test_a_vocabulary_takes_a_third_of_the_messages(spu, random):
    table = random.normal(size=(50_257, 2)).astype(np.float32)

    def function(table):
        return table[jnp.argmax(table[:, 0])]

    local = mpc_approx.profile(lambda _, table: function(table), None, table).patched.total
    np.testing.assert_allclose(on_wan(spu, function, table), function(table), atol=1e-5)
    assert spu.cost.messages < 0.45 * local.messages


def test_a_model_is_right_and_its_estimate_is_faster(spu, random):
    model, weights = models_for_tests.build("GPT2LMHeadModel", num_hidden_layers=1, hidden_size=128)
    weights, ids = jax.tree.map(lambda w: w / 2, weights), random.integers(0, 64, (1, 4))

    def forward(w, ids):
        return model(ids, params=w).logits

    shared, run = mpc_approx.prepare(forward, weights, ids, policy=WAN)
    np.testing.assert_allclose(spu(run, shared, ids), forward(weights, ids), atol=0.03)
    profile = mpc_approx.profile(forward, weights, ids, policy=WAN, baseline=Policy())
    assert spu.cost.bytes == pytest.approx(profile.patched.total.bytes, 0.02)
    assert profile.patched.wan_seconds < 0.8 * profile.baseline.wan_seconds


def test_networks_by_name_and_by_figures():
    assert as_network("40ms, 400Mbit") == as_network("40 ms 0.4 Gbit/s") == NETWORKS["wan"]
    for unknown in "moon", "40ms", "1ms,0Gbit":
        with pytest.raises(UsageError, match="25ms,1Gbit"):
            Policy(network=unknown)
