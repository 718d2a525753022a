"""A rewrite keeps its digits, and fires only when its conditions hold: SPU against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax, nn

import mpc_approx
from mpc_approx import Policy
from mpc_approx.compiler import pipeline
from mpc_approx.compiler.passes.simplify import simplify
from mpc_approx.compiler.program import trace_model
from mpc_approx.kernels.products import SMALL_FACTOR, encodable_factors
from mpc_approx.policy.ledger import Ledger

pytestmark = pytest.mark.filterwarnings("ignore::mpc_approx.ApproximationWarning")

X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def prepared(spu, function, weights, x):
    shared, run = mpc_approx.prepare(function, weights, x)
    return spu(run, shared, x)


def standardized(x):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)


def kinds(function, weights=None, x=X):
    graph = pipeline.optimize(trace_model(function, weights, (x,)).graph, Ledger(Policy()))
    return [node.kernel.name for node in graph.nodes if node.kernel]


def test_folding_keeps_integer_weights_and_small_ones(spu):
    weights = {
        "int8": np.array([[2, -1], [1, 3]], np.int8),
        "small": np.full((4, 1), 1e-4, np.float32),
        "scale": floats(1, 2, -1, 3) * 1e-3,
        "w": X / 100,
    }

    def function(p, x):
        return {
            "int8": nn.gelu(x[0, :2] @ p["int8"]),
            "small": nn.gelu(x[1] @ p["small"]),
            "tiny scale": standardized(x[2:]) * p["scale"] @ (p["w"] * 10) * 1000,
        }

    x = np.concatenate([floats([1, 2, 0, 0], [5000] * 4), X[:2]])
    got, expected = prepared(spu, function, weights, x), function(weights, x)
    np.testing.assert_allclose(got["int8"], [4, 5], atol=2.1e-3)
    # Sharing itself makes 26 units of 26.2, which costs 0.018 here.
    np.testing.assert_allclose(got["small"], expected["small"], atol=0.021)
    # One unit of the last truncation, and one of each scale and product before it, all times 1,000.
    np.testing.assert_allclose(got["tiny scale"], expected["tiny scale"], atol=0.01)


def test_batch_norm_takes_any_variance(spu):
    weights = {"variance": floats(1e-7, 1, 1e4, 1e10), "w": X}
    x = X * np.sqrt(weights["variance"]).clip(0.01)

    def function(p, x):
        return x / jnp.sqrt(p["variance"] + 1e-8)

    np.testing.assert_allclose(prepared(spu, function, weights, x), function(weights, x), rtol=3e-3, atol=1e-4)


def test_constants_of_any_size_keep_their_digits(spu):
    def function(x):
        return {
            "small": x * 1e-8 * 100 + x * 3e-7,
            "large": x * 1e-3 * 4e9,
            "each feature": x * floats(1e-6, 1, 1e-4, -3e-6),
            "divisors": x / floats(1e6, 3, 7e4, -1e5),
            "matrix": x @ np.full((4, 4), 1e-6, np.float32),
        }

    x = np.abs(X) * 1e6 + 1e5
    got, expected = spu(mpc_approx.approximate()(function), x), function(x)
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], rtol=1e-3, err_msg=name)


def test_zero_lies_on_the_right_side_of_a_tiny_bound(spu):
    def function(x):
        tests = lax.lt, lax.le, lax.gt, lax.ge
        return jnp.stack([test(*pair) for test in tests for c in floats(1e-8, -1e-8) for pair in ((x, c), (c, x))])

    x = floats(0, 1e-3, -1e-3)
    np.testing.assert_array_equal(spu(mpc_approx.approximate()(function), x), function(x))


@given(st.floats(2.0**-60, 2.0**44, width=32), st.sampled_from([1, -1]))
def test_any_factor_splits_into_ones_that_spu_holds(size, sign):
    factors = encodable_factors(sign * size)
    assert np.prod(factors) == pytest.approx(sign * size, rel=1e-9)
    assert all(abs(each) < 2**31 and (abs(each) >= SMALL_FACTOR or (each * 2**13).is_integer()) for each in factors)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


WRITTEN = [
    ("layer_norm", standardized),
    ("layer_norm", lambda x: (x - mean(x)) * lax.rsqrt(jnp.maximum(0, mean(x * x) - mean(x) ** 2) + 1e-6)),
    ("layer_norm", lambda x: (x - mean(x, 0)) * (x[:1] / jnp.sqrt(x.var(0) + 1e-5))),
    ("rms_norm", lambda x: x * (mean(x**2) + 1e-6) ** -0.5),
    ("rms_norm", lambda x: x * jnp.reciprocal(jnp.sqrt(mean(jnp.power(x, 2.0))))),
    ("softmax", lambda x: jnp.exp(x) / jnp.exp(x).sum(0)),
    ("softmax", lambda x: (e := jnp.exp(x - x.max(-1, keepdims=True))) * (1 / e.sum(-1, keepdims=True))),
]
LOOK_ALIKES = [
    lambda x: (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True, ddof=1)),
    lambda x: (x - mean(x)) / (x.std(-1, keepdims=True) + 0.1),
    lambda x: (x - mean(x, 0)) / jnp.sqrt(x.var(-1, keepdims=True)),
    lambda x: (x - x.mean(-1)) / jnp.sqrt(x.var(-1, keepdims=True)),
    lambda x: x / jnp.sqrt(x.var(-1, keepdims=True)),
    lambda x: x * lax.rsqrt((x * x).mean(-1)),
    lambda x: x * lax.rsqrt(mean(x * x) - 0.01),
    lambda x: jnp.exp(x) / jnp.exp(x).sum(-1),
    lambda x: jnp.exp(x) / (1 + jnp.exp(x).sum(-1, keepdims=True)),
    lambda x: jnp.exp(x) / mean(jnp.exp(x)),
]


@pytest.mark.parametrize(("kind", "function"), WRITTEN)
def test_hand_written_rows_are_found(kind, function):
    assert kind in kinds(lambda _, x: function(x))
    np.testing.assert_allclose(mpc_approx.approximate()(function)(X), function(X), atol=5e-3)


@pytest.mark.parametrize("function", LOOK_ALIKES)
def test_look_alikes_are_not(function):
    assert not {"layer_norm", "rms_norm", "softmax"} & set(kinds(lambda _, x: function(x)))


def test_simplifying_is_true_of_integers_and_infinities():
    def function(_, x, n):
        return [x * 1e30 * 1e30, x * 1e-30 * 1e-30, x * 0, x / np.inf, x / 3e38, x**-1, n // 2 * 2, n**2, n & 1, n | 1]

    inputs = floats(0, 1e-30, -2, 1e30, np.inf, -np.inf), np.array([-3, 0, 5], np.int32)
    got = simplify(trace_model(function, None, inputs).graph).evaluate(inputs)
    for mine, expected in zip(got, function(None, *map(jnp.asarray, inputs)), strict=True):
        np.testing.assert_array_equal(mine, expected)


def test_an_einsum_with_ones_is_free():
    def function(x):
        return jnp.einsum("bhq,h->bhq", x, np.ones(2, np.int32)), jnp.einsum("q,bhq->qhb", np.full(4, 2.0), x)

    x = X.reshape(2, 2, 4)
    assert "matmul" not in kinds(lambda _, x: function(x), x=x)
    jax.tree.map(np.testing.assert_array_equal, mpc_approx.approximate()(function)(x), function(x))


def stream(p, x):
    """The first matrix is tied to the output, as an embedding often is."""
    x = x @ p["tied"] + 50
    for w in p["layers"]:
        x = x + standardized(x) @ w
    return x


def test_a_stream_is_centred_only_if_layer_norms_alone_read_it(random):
    weights = {"tied": X + 1, "layers": list(random.normal(1, size=(3, 4, 4)).astype(np.float32))}

    def function(p, x):
        return standardized(stream(p, x)) @ p["tied"].T

    assert "layer_norm" not in kinds(function, weights)
    assert "rms_norm" not in kinds(stream, weights)
    shared, run = mpc_approx.prepare(function, weights, X)
    np.testing.assert_allclose(run(shared, X), function(weights, X), atol=0.01)
    centred = [w for w in shared.values() if w.shape == (4, 4) and np.allclose(w.sum(0), 0, atol=1e-5)]
    assert len(centred) == 3


def test_a_batch_norm_on_raw_input_is_not_folded(spu):
    weights = {"w": [X / 20, X.T], "variance": [np.full(4, 1e6, np.float32), np.full(4, 1e-7, np.float32)]}

    def function(p, x):
        for w, variance in zip(p["w"], p["variance"], strict=True):
            x = (x @ w).T * lax.rsqrt(variance + 1e-5)[:, None]
            x = jnp.maximum(x.T, 0)
        return x

    expected = function(weights, X * 1e4)
    # The first factor, 1e-3, is shared with an error of 0.06%. Folded, its weights would be off by several percent.
    np.testing.assert_allclose(prepared(spu, function, weights, X * 1e4), expected, atol=2e-3 * expected.max())
    assert any(
        np.allclose(w, X / np.sqrt(1.01e-5))
        for w in jax.tree.leaves(mpc_approx.prepare(function, weights, X).weights)
        if w.shape == (4, 4)
    )
