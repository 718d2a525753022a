import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import special

import mpc_approx
from mpc_approx import activations
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.policy import published

MASKS = np.array([-np.inf, np.finfo(np.float32).min, -65504, -1e9, -1e4], np.float32)


def test_error_and_cost_for_any_spread(spu, random):
    x = (random.normal(size=(64, 128)) * np.geomspace(0.01, 1e5, 64)[:, None]).astype(np.float32)
    assert np.abs(spu(activations.softmax, x) - special.softmax(x, -1)).max() <= 1e-3
    assert spu.cost.bytes <= 680 * x.size


@pytest.mark.parametrize("row", [1, 2, 16, 33, 128, 50257])
def test_rows_whose_errors_all_add_up(spu, row):
    x = (np.linspace(-20, 0, 5 if row > 1000 else 200)[:, None] * (np.arange(row) > 0)).astype(np.float32)
    y = spu(activations.softmax, x)
    assert np.abs(y - special.softmax(x, -1)).max() <= 1e-3
    np.testing.assert_allclose(y.sum(-1), 1, atol=5e-3)


def test_tutorial_softmax_fails_on_spu_and_ours_passes(spu, random):
    x = random.normal(size=(5, 8, 8)).astype(np.float32) + np.where(np.tri(8), 0, MASKS[:, None, None])
    exact = special.softmax(x, -1)
    np.testing.assert_allclose(published.tutorial_softmax(x), exact, atol=1e-5)
    with mpc_approx.Session(settings=SpuSettings(exp_squarings=5)) as session:
        assert np.abs(session(published.tutorial_softmax)(x) - exact).max((1, 2)).min() > 0.1
        assert np.abs(session(activations.softmax)(x) - exact).max() <= 1e-3


@pytest.mark.parametrize("public", [True, False])
def test_where_and_rows_that_are_all_hidden(spu, random, public):
    x, where = random.normal(size=(2, 5, 6)).astype(np.float32), random.random((5, 6)) < 0.6
    where[2] = False
    y = spu(lambda x, secret: activations.softmax(x, where=where if public else secret), x, where)
    np.testing.assert_allclose(y, np.nan_to_num(special.softmax(np.where(where, x, -np.inf), -1)), atol=1e-3)
    assert np.all(y[:, ~where] == 0)


def test_rows_that_are_all_masked_are_finite(spu):
    x = np.tile(MASKS[:, None], 7)
    for y in spu(activations.softmax, x), activations.softmax(x), activations.softmax(jnp.asarray(x, np.float16)):
        np.testing.assert_allclose(y, 1 / 7, atol=1e-3)


def test_public_causal_mask_is_skipped(spu, random):
    x, causal = 3 * random.normal(size=(2, 128, 128)).astype(np.float32), np.tri(128, dtype=bool)
    y = spu(lambda x: activations.softmax(x, where=causal), x)
    assert np.abs(y - special.softmax(np.where(causal, x, -np.inf), -1)).max() <= 1e-3
    assert spu.cost.bytes <= 420 * x.size


def test_two_masks_that_would_wrap_the_ring(spu, random):
    x = random.normal(size=(6, 6)).astype(np.float32) - 3
    causal, padding = (np.where(shown, 0, -np.inf).astype(np.float32) for shown in (np.tri(6), np.arange(6) < 4))
    exact = special.softmax(x + causal + padding, -1)
    assert np.abs(spu(lambda x, a, b: activations.softmax(x + a + b), x, causal, padding) - exact).max() > 0.1
    forms = [
        lambda x, a, b: jax.nn.softmax(x + a + b),
        lambda x, a, b: jax.nn.softmax(x + causal + b),
        lambda x, a, b: jax.nn.softmax(x + jnp.where(a < 0, -jnp.inf, 0) - 1e30 * (1.0 - (b == 0))),
    ]
    for y in spu(mpc_approx.approximate()(lambda *each: [form(*each) for form in forms]), x, causal, padding):
        np.testing.assert_allclose(y, exact, atol=1e-3)


def test_log_softmax_on_spu(spu, random):
    x = (random.normal(size=(8, 40)) * np.geomspace(0.1, 100, 8)[:, None]).astype(np.float32)
    np.testing.assert_allclose(spu(activations.log_softmax, x), special.log_softmax(x, -1), atol=4e-3)


@given(
    arrays.arrays(np.float32, (3, 4, 5), elements=st.floats(-200, 200, width=32)),
    st.sampled_from([0, 1, -1, (0, 2), None]),
)
def test_any_axis(x, axis):
    np.testing.assert_allclose(activations.softmax(x, axis), special.softmax(x, axis), atol=1e-3)
    np.testing.assert_allclose(activations.log_softmax(x, axis), special.log_softmax(x, axis), atol=4e-3)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_gradient_under_vmap(random, name):
    x, weights = random.normal(size=(2, 3, 7)).astype(np.float32)
    ours, stock = (
        jax.vmap(jax.grad(lambda x, w, m=module: getattr(m, name)(x) @ w))(x, weights)
        for module in (activations, jax.nn)
    )
    np.testing.assert_allclose(ours, stock, atol=3e-3)
