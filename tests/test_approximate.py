import concurrent.futures
import gc
import pickle

import cloudpickle
import flax.linen as nn
import jax
import jax.numpy as jnp
import models_for_tests
import numpy as np
import pytest
from spu import libspu
from spu.utils import simulation
from transformers.modeling_flax_utils import ACT2FN

import mpc_approx
from mpc_approx import ApproximationWarning, Policy, RunError, UsageError, activations, approximate
from mpc_approx.fits import catalogue
from mpc_approx.policy import published

X = np.linspace(-4, 4, 33, dtype=np.float32)
OURS, STOCK = np.asarray(activations.gelu(X)), np.asarray(jax.nn.gelu(X))
# What the default takes when the compiler sees that nothing has normalised the input.
PRECISE = np.asarray(catalogue.activation("gelu", "precise")(X))
IDS = np.arange(2, 10, dtype=np.int32)[None]


def which(y):
    (name,) = [
        name
        for name, known in (("ours", OURS), ("precise", PRECISE), ("stock", STOCK), ("puma", published.puma_gelu(X)))
        if np.allclose(y, known, atol=1e-5)
    ]
    return name


@approximate()
def decorated(x):
    return jax.nn.gelu(x)


class Block(nn.Module):
    activation: object = nn.silu

    @nn.compact
    def __call__(self, x):
        return self.activation(x)


class Pair(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Block(name="a")(x), Block(name="b")(x)


def test_aliases_and_counts():
    with approximate() as patched:
        assert which(ACT2FN["gelu_new"](X)) == which(nn.gelu(X)) == "ours"
        for _ in range(3):
            np.testing.assert_array_equal(ACT2FN["silu"](X), activations.silu(X))
        nn.log_softmax(X), jnp.tanh(X), nn.LayerNorm().init_with_output(jax.random.PRNGKey(0), X)
    assert patched.counts == {"gelu": 2, "silu": 3, "log_softmax": 1, "tanh": 1, "layer_norm": 1}


def test_trace_cache_in_both_directions():
    before, inside = jax.jit(lambda x: jax.nn.gelu(x)), jax.jit(lambda x: jax.nn.gelu(x))
    silu = jax.nn.silu(X)
    assert which(before(X)) == "stock"
    for _ in range(2):
        with approximate() as patched:
            assert which(before(X)) == which(inside(X)) == "ours"
            assert not np.array_equal(jax.nn.silu(X), silu)
        assert patched.counts == {"gelu": 2, "silu": 1}
        assert which(before(X)) == which(inside(X)) == "stock"
        np.testing.assert_array_equal(jax.nn.silu(X), silu)


def test_nesting_threads_and_exceptions():
    code, function = jax.nn.gelu.__code__, jax.jit(lambda x: jax.nn.gelu(x))
    with concurrent.futures.ThreadPoolExecutor(1) as pool, approximate():
        with pytest.raises(KeyError), approximate(Policy(gelu="puma")):
            assert which(function(X)) == which(pool.submit(function, X).result()) == "puma"
            raise KeyError
        assert which(function(X)) == which(pool.submit(function, X).result()) == "ours"
    assert jax.nn.gelu.__code__ is code
    assert which(function(X)) == "stock"


def test_the_inner_policy_wins_in_a_wrapper():
    inner = approximate(Policy(gelu="puma"))(jax.nn.gelu)
    outer = approximate()(lambda x: (inner(x), jax.nn.gelu(x)))
    assert list(map(which, outer(X))) == ["puma", "precise"]
    assert outer.counts == inner.counts == {"gelu": 1}


def test_blocks_inside_a_wrapper_keep_their_policies():
    def function(x):
        with approximate(Policy(gelu="puma")):
            first = jax.nn.gelu(x)
        gc.collect()
        return first, jax.nn.gelu(x)

    assert list(map(which, approximate()(function)(X))) == ["puma", "precise"]


def test_wrapper_survives_pickling():
    assert which(pickle.loads(pickle.dumps(decorated))(X)) == "precise"
    assert which(pickle.loads(pickle.dumps(approximate(Policy(gelu="puma"))(jax.nn.gelu)))(X)) == "puma"
    assert which(pickle.loads(cloudpickle.dumps(approximate()(lambda x: jax.nn.gelu(x))))(X)) == "precise"


def test_wrapper_keeps_dtypes_static_arguments_and_gradient_rules():
    function = approximate()(lambda x, mode: jax.nn.gelu(x) * jax.lax.stop_gradient(x) if mode == "gate" else x)
    assert function(X.astype(np.float16), mode="gate").dtype == np.float16
    expected = jax.vmap(jax.grad(jax.nn.gelu))(X) * X
    np.testing.assert_allclose(jax.grad(jax.jit(lambda x: function(x, "gate").sum()))(X), expected, atol=1e-2)


def test_it_says_so_when_nothing_was_replaced_or_a_rule_is_unused():
    with pytest.warns(ApproximationWarning, match="NOTHING"), approximate():
        jnp.abs(X)
    with pytest.warns(ApproximationWarning, match="NOTHING"):
        approximate()(jnp.abs)(X)
    with pytest.warns(ApproximationWarning, match="'no/such'"), approximate(Policy(modules={"no/such": "fast"})):
        jax.nn.gelu(X)


@pytest.mark.parametrize("as_wrapper", [True, False])
def test_rules_by_module_path(as_wrapper):
    fit = mpc_approx.fit(np.sin, domain=(-4, 4), max_error=1e-3)
    patched = approximate(Policy(silu=fit, modules={"a": "exact"}))
    if as_wrapper:
        a, b = patched(lambda x: Pair().apply({}, x))(X)
    else:
        with patched:
            a, b = Pair().apply({}, X)
    np.testing.assert_allclose(a, jax.nn.silu(X), atol=1e-6)
    np.testing.assert_allclose(b, np.sin(X), atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_unedited_model_on_a_users_own_spu(dtype):
    model, weights = models_for_tests.build("GPT2LMHeadModel", dtype, num_hidden_layers=1)
    weights["transformer"]["h"] = jax.tree.map(lambda x: np.asarray(jnp.asarray(x, dtype)), weights["transformer"]["h"])
    exact = models_for_tests.build("GPT2LMHeadModel", num_hidden_layers=1)[0](
        IDS, params=jax.tree.map(np.float32, weights)
    ).logits
    parties = simulation.Simulator.simple(3, libspu.ProtocolKind.ABY3, libspu.FieldType.FM64)
    with approximate() as patched:
        logits = simulation.sim_jax(parties, lambda ids, weights: model(ids, params=weights).logits)(IDS, weights)
    np.testing.assert_allclose(logits, exact, atol=0.01)
    assert patched.counts == {"embed": 1, "layer_norm": 3, "softmax": 1, "gelu": 1}
    assert not patched.remaining


def test_float16_aborts_stock_spu_but_not_a_block_inside_the_function(spu):
    def half(x):
        return jax.nn.gelu(x.astype(np.float16))

    def with_block(x):
        with approximate():
            return half(x), jax.nn.softmax(x)[0]

    with pytest.raises(RunError, match="F16"):
        spu(half, X)
    np.testing.assert_allclose(spu(with_block, X)[0], STOCK, atol=2e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Policy(gelu="pumba"), "Choose from: fast, default, precise, exact, puma, shaft"),
        (lambda: Policy(gleu="fast"), "Unknown function"),
        (lambda: Policy("puma"), "Unknown preset"),
        (lambda: approximate(jax.nn.gelu), r"approximate\(\)\(function\)"),
        (lambda: approximate()(type("Linear", (), {"__module__": "torch.nn", "__call__": id})()), "from_torch"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        call()
