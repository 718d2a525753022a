"""Gradients, random numbers, loops and the owner's arithmetic, on SPU against plain JAX."""

import collections
import gc
import warnings
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from spu import libspu
from spu.utils import simulation
from transformers import BatchEncoding

import mpc_approx
from mpc_approx import ApproximationWarning, Policy, UsageError, activations, approximate, prepare
from mpc_approx.compiler.prepare import MAX_PROGRAMS
from mpc_approx.compiler.program import trace_model
from mpc_approx.compiler.tracing import control_flow

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 4)).astype(np.float32)
W = RANDOM.normal(size=(4, 4)).astype(np.float32) / 2

pytestmark = pytest.mark.filterwarnings("ignore:approximate.. replaced NOTHING")


def assert_close(got, expected, atol):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol), got, expected)


@jax.custom_vjp
def reversing(x, w):
    return x @ w


reversing.defvjp(lambda x, w: (x @ w, w), lambda w, change: (-change @ w.T, jnp.zeros_like(w)))


@jax.custom_jvp
def straight_through(x):
    return jnp.sign(x)


straight_through.defjvps(lambda tangent, _, x: tangent)


def with_rules(w, x):
    def step(h, _):
        return h / 2 + lax.stop_gradient(h) / 4 + x / 4, None

    return (
        nn.gelu(x) * lax.stop_gradient(x)
        + nn.gelu(reversing(x, w))
        + straight_through(x)
        + nn.relu(x - lax.stop_gradient(x))
        + lax.scan(step, x, None, length=50)[0]
        + x[x.argmax(0)[:2]]
    ).sum()


def test_the_gradient_of_a_table_that_is_read_at_secret_indices(spu):
    def loss(table, ids):
        return nn.silu(table[ids].astype(np.float16)).sum().astype(np.float32)

    ids = np.int32([1, 3, 1])
    assert_close(spu(jax.grad(approximate()(loss)), W, ids), jax.grad(loss)(W, ids), atol=0.01)


def test_gradients_keep_stop_gradient_and_custom_rules(spu):
    expected, wrapper = jax.grad(with_rules, 1)(W, X), approximate()(with_rules)
    shared, run = prepare(with_rules, W, X)

    def gradients(shared, w, x):
        return (
            jax.grad(wrapper, 1)(w, x),
            jax.grad(lambda x: approximate()(lambda: with_rules(w, x))())(x),
            jax.grad(run, 1)(shared, x),
        )

    assert_close(spu(gradients, shared, W, X), (expected,) * 3, atol=0.02)
    assert_close(jax.jit(gradients)(shared, W, X), (expected,) * 3, atol=0.02)
    assert_close(approximate()(jax.grad(run, 1))(shared, X), expected, atol=0.02)
    with pytest.raises(UsageError, match=r"prepare\(jax.grad"):
        jax.grad(run)(shared, X)


@pytest.mark.slow
@pytest.mark.parametrize("under", ["prepare", "approximate"])
def test_other_transformations_of_a_function_with_rules(spu, under):
    def function(w, x):
        return (nn.gelu(x @ w) * lax.stop_gradient(x)).sum(), x.argmax()

    def transformed(function, w, x):
        def loss(row):
            return function(w, row)[0]

        return (
            jax.vmap(jax.grad(lambda row: function(w, row), has_aux=True))(x),
            jax.jvp(loss, (x[0],), (x[1],)),
            jax.grad(jax.jit(loss))(x[0]),
            jax.grad(lambda row: jax.grad(loss)(row).sum())(x[0]),
        )

    shared, run = prepare(function, W, X[0]) if under == "prepare" else (W, approximate()(function))
    assert_close(spu(lambda w, x: transformed(run, w, x), shared, X), transformed(function, W, X), atol=0.02)


def noisy(x):
    key = jax.random.key(0)

    def step(state, _):
        key, h = state
        key, now = jax.random.split(key)
        return (key, h / 2 + jax.random.uniform(now, h.shape)), None

    def counted(i, h):
        return h / 2 + jax.random.normal(jax.random.fold_in(key, i), h.shape)

    return [
        x + jax.random.gamma(jax.random.PRNGKey(1), 2.0, (4,)),
        x + jax.vmap(lambda each: jax.random.randint(each, (4,), 0, 9))(jax.random.split(key)),
        x + jax.random.uniform(jax.random.key(2, impl="rbg"), (4,)),
        jax.random.permutation(key, x, axis=1),
        jax.random.categorical(key, x),
        lax.cond(x[0, 0] > 0, lambda: x + jax.random.normal(key, (4,)), lambda: x),
        lax.scan(step, (key, x), None, length=50)[0][1],
        lax.fori_loop(0, 50, counted, x),
        lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, step(s[1], None)[0]), (0, (key, x)))[1][1],
    ]


@pytest.mark.slow
def test_random_numbers_in_all_forms(spu):
    assert_close(spu(approximate()(noisy), X), jax.jit(noisy)(X), atol=1e-3)


def test_random_numbers_from_a_public_key(spu):
    def function(x):
        key = jax.random.key(0)
        dropped = nn.Dropout(0.5, deterministic=False).apply({}, x, rngs={"dropout": key})
        return dropped + jax.random.normal(key, (4,))

    assert_close(spu(approximate()(function), X), function(X), atol=1e-4)


def test_the_owner_draws_from_its_own_key_and_other_keys_are_refused(spu):
    def function(key, x):
        return x + jax.random.normal(key, x.shape)

    for key in (jax.random.key(3), jax.random.PRNGKey(3)):
        shared, run = prepare(function, key, X)
        assert_close(spu(run, shared, X), function(key, X), atol=1e-4)
    for public in ((), (0,)):
        with pytest.raises(UsageError, match="pass them as a secret input"):
            prepare(lambda _, key, x: function(key, x), None, jax.random.PRNGKey(3), X, public=public)


def by_the_owner(weights, x):
    def repeated(table):
        return lax.scan(lambda h, _: (h / 2 + nn.gelu(h) / 4 + table, None), weights["w"], None, length=50)[0]

    small, large = weights["int8"], weights["uint8"]
    return [
        x @ repeated(np.sin(np.arange(4.0))),
        x @ repeated(np.cos(np.arange(4.0))),
        nn.gelu(x[:, :2] @ small),
        x[:, :2] * (large + large - 3),
        x[:, :2] * jnp.matmul(small * 40, small * 40, preferred_element_type=np.int32) / 1000,
        x[:, :2] @ (small > 0),
        x @ weights["w"][weights["order"]],
        x * lax.rsqrt(weights["variance"]) / 1000,
        x @ jnp.linalg.inv(weights["w"] + 3 * jnp.eye(4)),
    ]


def test_the_owners_arithmetic(spu):
    weights = {
        "w": W,
        "int8": np.int8([[2, -1], [1, 3]]),
        "uint8": np.uint8([200, 1]),
        "order": np.int64([2, 0, 3, 1]),
        "variance": np.float32([1e-7, 1e-6, 1, 2]),
    }
    shared, run = prepare(by_the_owner, weights, X)
    assert_close(spu(run, shared, X), jax.jit(by_the_owner)(weights, X), atol=5e-3)
    assert list(prepare(by_the_owner, weights, X).weights) == list(shared)
    with pytest.raises(UsageError, match="do not fit int32"):
        prepare(by_the_owner, weights, X).derive(weights | {"order": np.int64([98_765_432_101, 0, 0, 0])})


def test_loop_bodies_know_their_roles_and_their_module():
    def function(_, x):
        def step(state):
            count, _, early = state
            with jax.named_scope("cell"):
                return count + 1, early, nn.silu(early + x[count])

        with jax.named_scope("loop"):
            return lax.while_loop(lambda state: state[0] < 2, step, (0, jnp.zeros(4), jnp.zeros(4)))

    loop = trace_model(function, None, (X,)).graph.outputs[0]
    condition, body = control_flow.bodies(loop)
    assert [node.is_secret for node in body.outputs] == [False, True, True]
    assert not condition.outputs[0].is_secret
    assert prepare(function, None, X).counts == {"silu": 1}
    assert prepare(function, None, X, policy=Policy(modules={"loop/cell": "exact"})).counts == {}


def test_a_tokenizers_output_is_a_tree_of_inputs(spu):
    batch = BatchEncoding({"input_ids": np.array([[1, 3]]), "attention_mask": np.array([[1, 0]])})

    def function(w, batch):
        return w[batch.input_ids] * dict(**batch)["attention_mask"][..., None]

    shared, run = prepare(function, W, batch)
    assert_close(spu(run, shared, batch), function(W, batch), atol=1e-4)


def test_fits_and_kernels_that_are_called_directly_draw_no_warning():
    fit = mpc_approx.fit(np.sin, domain=(-4, 4), max_error=1e-2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ApproximationWarning)
        for function in (fit, activations.gelu):
            approximate()(function)(X)
            prepare(lambda _, x, function=function: function(x), None, X)
            with approximate():
                function(X)


def test_run_keeps_only_its_latest_programs():
    run = prepare(lambda w, x: x @ w, W, X).run
    shapes = [jax.ShapeDtypeStruct((rows, 4), np.float32) for rows in range(3, 4 + MAX_PROGRAMS)]
    programs = [weakref.ref(run.program(shape)) for shape in shapes]
    gc.collect()
    assert collections.Counter(program() is None for program in programs) == {True: 1, False: MAX_PROGRAMS}
    assert run.program(shapes[-1]) is programs[-1]()


@pytest.fixture
def own_spu():
    parties = simulation.Simulator.simple(3, libspu.ProtocolKind.ABY3, libspu.FieldType.FM64)
    return lambda function, **options: simulation.sim_jax(parties, function, **options)


def test_a_users_own_device_gets_the_audit_each_time_and_other_programs_do_not(own_spu):
    def leaky(x, i):
        return approximate()(jnp.tanh)(x)[i]

    for _ in range(2):
        with pytest.raises(UsageError, match="reads at a secret index"):
            own_spu(leaky)(X, np.int32(1))
    assert_close(own_spu(lambda x, i: x[i])(X, np.int32(1)), X[1], atol=1e-4)


def test_a_block_inside_with_static_arguments_reports_its_counts(own_spu):
    unused, blocks = RANDOM.normal(size=9), []

    def function(name, x):
        with approximate() as patched:
            blocks.append(patched)
            return getattr(nn, name)(x) + len(unused)

    assert_close(own_spu(function, static_argnums=(0,))("silu", X), nn.silu(X) + 9, atol=2e-3)
    assert all(patched.counts == {"silu": 1} for patched in blocks)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (1e15, "64-bit ring holds with 18 fraction bits")])
def test_a_users_own_device_refuses_what_it_cannot_share(own_spu, value, message):
    with pytest.raises(UsageError, match=message), approximate():
        own_spu(nn.gelu)(np.float32([value]))
