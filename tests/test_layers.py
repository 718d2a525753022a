import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpc_approx
from mpc_approx import UsageError, activations, layers
from mpc_approx.kernels.networks import selection_network


def normalized(x, centre):
    x = x.astype(np.float64)
    x = x - x.mean(-1, keepdims=True) * centre
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("centre", [True, False])
@pytest.mark.parametrize("width", [10, 768, 4096])
def test_norms_over_their_whole_range(spu, random, centre, width):
    # The range that the docstring promises: deviations to 10,000, with squares that sum to under 2^38.
    largest = min(10_000, 0.98 * np.sqrt(2**38 / width - 1000**2 - 3e4**2 / width))
    x = normalized(random.normal(size=(48, width)), True) * np.geomspace(0.03, largest, 48)[:, None]
    x[::3] += 1000
    x[::4, 3] = 3e4
    x, scale, bias = (
        each.astype(np.float32) for each in (x, random.uniform(0.5, 1.2, width), random.normal(size=width))
    )
    kernel = layers.layer_norm if centre else lambda x, scale, bias: layers.rms_norm(x, scale) + bias
    exact = normalized(x, centre) * scale
    for y in spu(kernel, x, scale, bias), kernel(x, scale, bias):
        assert (np.abs(y - bias - exact) / np.maximum(np.abs(exact), 1)).max() <= 2e-3
    assert width < 768 or spu.cost.bytes <= 145 * x.size


@pytest.mark.parametrize("width", [2, 10, 127, 128])
def test_short_rows_at_the_ends_of_the_range(spu, random, width):
    x = normalized(random.normal(size=(200, width)), False) * np.repeat([0.03, 10_000], 100)[:, None]
    exact = normalized(x := x.astype(np.float32), False)
    assert (np.abs(spu(layers.rms_norm, x) - exact) / np.maximum(np.abs(exact), 1)).max() <= 2e-3


def test_constant_rows_normalise_to_zero(spu):
    x = np.repeat(np.array([[0], [5.5], [-3000]], np.float32), 24, 1)
    np.testing.assert_allclose(spu(layers.layer_norm, x), 0, atol=2e-3)


@pytest.mark.parametrize("centre", [True, False])
def test_norm_gradient(spu, random, centre):
    x, weights = random.normal(size=(2, 3, 12)).astype(np.float32)

    def exact(x):
        x = x - x.mean(-1, keepdims=True) * centre
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    ours = jax.grad(lambda x: ((layers.layer_norm if centre else layers.rms_norm)(x) * weights).sum())
    for gradient in ours(x), spu(ours, x):
        np.testing.assert_allclose(gradient, jax.grad(lambda x: (exact(x) * weights).sum())(x), atol=3e-3)


def test_argmax_of_a_vocabulary(spu, random):
    x = random.normal(size=(2, 50257)).astype(np.float32).round(0)
    x[1, -1] = 9
    np.testing.assert_array_equal(spu(layers.argmax, x), x.argmax(-1))
    assert spu.cost.bytes <= 175 * x.size


@settings(max_examples=6)
@given(st.integers(1, 70), st.integers(1, 6), st.integers(0, 99))
def test_argmax_and_top_k_give_ties_to_the_first_index(spu, n, k, seed):
    x = np.random.default_rng(seed).choice(np.array([-np.inf, -1, 0, 0.5, 2], np.float32), (5, n))
    first, (values, indices) = spu(lambda x: (layers.argmax(x.T, 0), layers.top_k(x, min(k, n))), x)
    order = np.argsort(-x, -1, kind="stable")
    np.testing.assert_array_equal(first, order[:, 0])
    np.testing.assert_array_equal(indices, order[:, :k])
    np.testing.assert_array_equal(values.clip(-9), np.take_along_axis(x, indices, -1).clip(-9))


@given(st.integers(2, 300), st.integers(1, 300), st.integers(0, 99))
def test_selection_networks_find_the_largest(n, k, seed):
    values, network = np.random.default_rng(seed).permutation(n), selection_network(n, min(k, n))
    for layer in network.layers:
        upper, lower = [each.upper for each in layer], [each.lower for each in layer]
        values[upper], values[lower] = (
            np.maximum(values[upper], values[lower]),
            np.minimum(values[upper], values[lower]),
        )
    np.testing.assert_array_equal(values[list(network.outputs)], np.arange(n)[::-1][:k])


@pytest.mark.parametrize(
    ("rows", "n", "k", "most_bytes"), [(200, 16, 14, 4.0e6), pytest.param(1, 1000, 100, 4.2e6, marks=pytest.mark.slow)]
)
def test_top_k_for_a_large_k(spu, random, rows, n, k, most_bytes):
    x = random.choice(np.float32([-np.inf, -1e9, *random.normal(size=n // 4), 3e12]), (rows, n))
    values, indices = spu(lambda x: layers.top_k(x, k), x)
    np.testing.assert_array_equal(indices, np.argsort(-x, -1, kind="stable")[:, :k])
    np.testing.assert_allclose(values.clip(-2e9), np.take_along_axis(x, indices, -1).clip(-2e9), atol=2.0**-18)
    assert spu.cost.bytes <= most_bytes


@pytest.mark.parametrize(("rows", "shape"), [(1, (2,)), (7, ()), (300, (2, 3)), (5003, (40,)), (400_000, (1,))])
def test_embed(spu, random, rows, shape):
    table, ids = random.normal(size=(rows, 4)).astype(np.float32), random.integers(0, rows, shape).astype(np.int32)
    ids.flat[:2] = [rows + 5, -3][: ids.size]
    units = 1 if rows > 1 else 2  # Encoding loses up to one. A table of one row is also truncated.
    np.testing.assert_allclose(
        spu(layers.embed, table, ids), table[ids.clip(0, rows - 1)], rtol=0, atol=units * 2.0**-18
    )
    assert spu.cost.messages < 200


def test_embed_is_far_cheaper_than_a_one_hot(spu):
    table, ids = np.zeros((20_000, 64), np.float32), np.arange(8, dtype=np.int32)
    spu(lambda table, ids: jax.nn.one_hot(ids, len(table)) @ table, table, ids)
    by_one_hot = spu.cost
    spu(layers.embed, table, ids)
    assert spu.cost.bytes < by_one_hot.bytes / 20
    assert spu.cost.messages < 100


def everything(x):
    y = activations.softmax(layers.layer_norm(x) * 3)
    return activations.gelu(x), y, layers.argmax(x), layers.embed(x, layers.top_k(x[0, :4], 2)[1])


def assert_everything_is_right(run, tolerance=2.5e-3):
    x = (np.random.default_rng(1).normal(size=(4, 40)) * [[0.3], [1], [30], [300]]).astype(np.float32)
    expected = jax.nn.gelu(x), jax.nn.softmax(3 * normalized(x, True)), x.argmax(-1), x[np.argsort(-x[0, :4])[:2]]
    for got, wanted in zip(run(everything, x), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=tolerance)


@pytest.mark.parametrize(
    "settings", [("aby3", 128), ("aby3", 64, 22), ("aby3", 64, 16), ("semi2k",), ("cheetah",)], ids=str
)
def test_other_rings_and_protocols(other_spu, settings):
    assert_everything_is_right(other_spu(*settings), 4e-3 if settings[-1] == 16 else 2.5e-3)


def test_64_bit_mode(spu):
    with jax.experimental.enable_x64():
        assert_everything_is_right(lambda function, x: spu(function, x.astype(np.float64)))
        assert activations.gelu(np.ones(2)).dtype == np.float64


def test_compiler_options_and_exp_settings_do_not_matter():
    from spu import libspu
    from spu.utils import simulation

    config = libspu.RuntimeConfig(libspu.ProtocolKind.ABY3, libspu.FieldType.FM64)
    config.fxp_exp_iters, config.fxp_exp_mode = 1, libspu.RuntimeConfig.ExpMode.EXP_PADE
    options = libspu.CompilerOptions(
        disallow_mix_types_opts=True, disable_select_optimization=True, disable_reduce_truncation_optimization=True
    )

    def run(function, x):
        return simulation.sim_jax(simulation.Simulator(3, config), function, copts=options)(x)

    assert_everything_is_right(run)
    x = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32) * 1000
    best = run(mpc_approx.approximate()(lambda x: (x[:2] @ x[2:].T).argmax(-1)), x)
    np.testing.assert_array_equal(best, (x[:2] @ x[2:].T).argmax(-1))


def test_constant_operands(spu):
    x = np.linspace(-3, 3, 12, dtype=np.float32)
    np.testing.assert_allclose(
        spu(lambda y: y * 0.5 + activations.gelu(x) * 0.25, x), x / 2 + jax.nn.gelu(x) / 4, atol=1e-3
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.layer_norm(np.ones((2, 3)), np.ones(4)), "scale has shape"),
        (lambda: layers.rms_norm(np.ones(3), epsilon=-1), "epsilon"),
        (lambda: layers.top_k(np.ones(3), 4), "k must"),
        (lambda: layers.argmax(np.ones((2, 0))), "empty axis"),
        (lambda: layers.embed(np.ones((2, 3)), np.ones(1)), "integer ids"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        call()
