"""What stock SPU leaks, lacks or gets wrong is replaced, or refused while tracing."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.scipy.stats
import models_for_tests
import numpy as np
import pytest
from jax import lax

import mpc_approx
from mpc_approx import Policy, UsageError, approximate

X = np.eye(4, dtype=np.float32) + 0.25


def grouped_gradient(x):
    layer = nn.Conv(4, (2,), feature_group_count=2, use_bias=False)
    return jax.grad(lambda w: layer.apply({"params": {"kernel": w}}, x).sum())(x.reshape(2, 2, 4))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.tan, "tan in 'head'.*mpc_approx.fit"),
        (jnp.linalg.eigh, "eigh in 'head'"),
        (lambda x: jnp.fft.fft(x).real, "fft in 'head'.*matrix"),
        (lambda x: jax.scipy.stats.chi2.sf(x, 3), "igammac in 'head'"),
        (jnp.linalg.inv, "in 'head' is not known to be right and secret"),
        (lambda x: lax.conv(x.reshape(1, 2, 2, 2, 2), x.reshape(1, 2, 2, 2, 2), (1, 1, 1), "SAME"), "two spatial axes"),
        (lambda x: lax.scan(lambda c, _: ((c[1], -c[0]), None), (x, jnp.ones((4, 4))), length=60)[0], "never ends"),
        (grouped_gradient, "grouped convolution"),
        (lambda x: lax.bitcast_convert_type(x, np.int32), "no IEEE bits"),
        (lambda x: x.at[x.argmax(0)].apply(jnp.negative), "scatter in 'head' would give away its secret indices"),
    ],
)
def test_refusals_name_the_operation_the_layer_and_a_remedy(function, message):
    scoped = jax.named_scope("head")(function)
    with pytest.raises(UsageError, match=message):
        approximate()(scoped)(X)
    with pytest.raises(UsageError, match=message):
        mpc_approx.prepare(lambda _, x: scoped(x), None, X)


def test_a_loop_on_a_secret_condition_is_refused():
    with pytest.raises(UsageError, match=r"while at the top level.*fixed number"):
        mpc_approx.prepare(lambda w, x: lax.while_loop(lambda x: x.sum() < 99, lambda x: x @ w, x), X, X)


def test_the_owner_may_use_what_spu_lacks(spu):
    shared, run = mpc_approx.prepare(lambda w, x: jax.nn.sigmoid(x) @ jnp.tan(jnp.linalg.inv(w)), X, X)
    np.testing.assert_allclose(spu(run, shared, X), jax.nn.sigmoid(X) @ jnp.tan(jnp.linalg.inv(X)), atol=5e-3)


def test_input_past_the_positions_is_refused():
    model, weights = models_for_tests.build("BertForMaskedLM", num_hidden_layers=1)
    with pytest.raises(UsageError, match=r"row 49 of a table of 48.*too long"):
        mpc_approx.prepare(lambda w, ids: model(ids, params=w).logits, weights, np.zeros((1, 50), np.int32))


@pytest.mark.filterwarnings("ignore::mpc_approx.ApproximationWarning")
def test_spus_own_top_k_is_never_used():
    """Not even under "exact", or where the compiler of a user's own device would make one from a sort."""
    from spu import libspu
    from spu.utils import frontend

    def compiled(function):
        arguments = [np.zeros(100, np.float32)], {}, ["x"], [libspu.Visibility.VIS_SECRET], lambda _: ["y"]
        return frontend.compile(frontend.Kind.JAX, function, *arguments)[0].code.decode()

    for function in lambda x: lax.top_k(x, 3)[0], lambda x: jnp.sort(x)[50]:
        assert "topk" in compiled(function)
        assert "topk" not in compiled(approximate(Policy("exact", rewrites=False))(function))


def test_grouped_convolutions(spu, random):
    layer, x = nn.Conv(6, (3, 3), feature_group_count=2), random.normal(size=(1, 5, 5, 4)).astype(np.float32)
    weights = layer.init(jax.random.key(0), x)
    shared, run = mpc_approx.prepare(lambda w, x: jnp.tanh(layer.apply(w, x)), weights, x)
    np.testing.assert_allclose(spu(run, shared, x), jnp.tanh(layer.apply(weights, x)), atol=2e-3)


def test_hyperbolic_functions(spu):
    unit, wide = np.array([-0.99, -0.3, 0, 0.02, 0.9], np.float32), np.array([-3e5, -9, -0.01, 0, 2, 3000], np.float32)

    def function(unit, wide):
        growing = jnp.sinh(unit * 12), jnp.cosh(unit * 12), lax.cumlogsumexp(unit * 12)
        return *growing, jnp.arctanh(unit), jnp.arcsinh(wide), jnp.arccosh(jnp.abs(wide) + 1)

    for got, wanted in zip(spu(approximate()(function), unit, wide), function(unit, wide), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("start", "extreme", "window", "strides", "padding"),
    [
        (-np.inf, lax.max, (1, 3), (1, 1), "SAME"),
        (-np.inf, lax.max, (3, 3), (2, 2), "SAME"),
        (np.inf, lax.min, (2, 2), (2, 2), "VALID"),
    ],
)
def test_a_poolings_gradient_goes_to_the_first_extreme(spu, random, start, extreme, window, strides, padding):
    def pooled(x):
        y = lax.reduce_window(x, start, extreme, window, strides, padding)
        return (y * np.arange(1, y.shape[1] + 1)).sum()

    x = random.integers(-4, 2, (5, 7)).astype(np.float32)  # With many ties.
    np.testing.assert_allclose(spu(approximate()(jax.grad(pooled)), x), jax.grad(pooled)(x), atol=1e-3)


@pytest.mark.parametrize("under", ["approximate", "prepare"])
def test_a_constant_keeps_its_order_beside_a_transpose(spu, random, under):
    def function(_, x):
        table = np.sin(np.arange(24, dtype=np.float32)).reshape(3, 8)
        shown, counts = table > 0, np.arange(24).reshape(3, 8)
        looped, _ = lax.scan(lambda h, _: ((h.T + table).T / 2, None), x, None, length=50)
        softmax = jnp.where(shown.T, jax.nn.softmax(x, axis=0), 0)
        return x.T * table, x.T + counts, jnp.where(shown, x.T, table), (x.T > 0) & shown, looped, softmax

    x = random.uniform(0.1, 2, (8, 3)).astype(np.float32) * random.choice(np.float32([-1, 1]), (8, 3))
    if under == "prepare":
        shared, run = mpc_approx.prepare(function, None, x)
        results = spu(run, shared, x)
    else:
        results = spu(approximate()(function), None, x)
    for got, wanted in zip(results, function(None, x), strict=True):
        np.testing.assert_allclose(got, wanted, atol=5e-3)


def test_a_top_k_filter_keeps_its_last_entry(spu, random):
    def function(x):
        y = jnp.sqrt(x)
        return jnp.where(y >= lax.top_k(y, 3)[0][:, -1:], y, 0)

    x = random.permuted(np.tile(np.arange(1, 9, dtype=np.float32), (40, 1)), axis=1)
    np.testing.assert_allclose(spu(approximate()(function), x), function(x), rtol=2e-3)


@pytest.mark.parametrize("function", [jax.nn.gelu, jax.nn.silu])
def test_small_inputs_that_nothing_normalised(spu, function):
    x = np.linspace(-0.05, 0.05, 101, dtype=np.float32)
    np.testing.assert_allclose(spu(approximate()(function), x), function(x), atol=1.1e-4, rtol=0)


def test_integers_keep_their_width_and_signs_are_read(spu):
    def function(i, x):
        small = i.astype(np.int8)
        wrapped = small, small * small, i.astype(np.uint8) - 7, ~i.astype(np.uint16)
        return *(y.astype(np.int32) // 1 > 9 for y in wrapped), *wrapped, lax.shift_right_logical(i, 3), jnp.signbit(x)

    i, x = np.array([-70000, -3, 0, 2, 100, 255, 70000], np.int32), np.array([-1e5, -0.5, 2, 1e5], np.float32)
    for got, wanted in zip(spu(approximate()(function), i, x), function(jnp.asarray(i), x), strict=True):
        np.testing.assert_array_equal(got, wanted)
