"""No weight becomes a constant of a program, or part of a pickled `run`."""

import collections
import concurrent.futures
import dataclasses
import functools
import pickle
import sys
import threading
import types

import cloudpickle
import flax.linen as nn
import jax
import jax.numpy as jnp
import models_for_tests
import numpy as np
import pytest
from flax import nnx
from jax import lax

from mpc_approx import UsageError, _compat, approximate, prepare, public
from mpc_approx.compiler.program import trace_model
from mpc_approx.compiler.tracing import secrecy

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 8)).astype(np.float32)
GLOBAL = RANDOM.normal(size=(8, 8)).astype(np.float32)
REMEDIES = r"Pass it as an argument, or mark it with mpc_approx\.public"

pytestmark = pytest.mark.filterwarnings("ignore:approximate.. replaced NOTHING")


def matrix(seed=1):
    return np.random.default_rng(seed).normal(size=(8, 8)).astype(np.float32)


def lowered(function, *arguments):
    """The text of the program that SPU would compile."""
    return _compat.hlo_text(_compat.lower_for_spu(function, arguments)[0])


class ReadsGlobal(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x @ (GLOBAL.T * 2)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    w: object

    def apply(self, x):
        return x @ self.w


def in_a_class_attribute(w):
    class Layer:
        weight = w

        @property
        def doubled(self):
            return self.weight * 2

    return lambda x: x @ Layer().doubled


def in_a_module(w):
    module = types.ModuleType("weights")
    module.w = w
    return lambda x: x @ (module.w * 2)


def in_a_cache(w):
    load = functools.cache(lambda: pickle.loads(blob))
    blob = pickle.dumps(w)
    load()
    return lambda x: x @ (load() * 2)


def in_a_cycle(w):
    layer = types.SimpleNamespace(parts=collections.OrderedDict(w=[w]))
    layer.parts["self"] = layer
    return lambda x: x @ layer.parts["self"].parts["w"][0]


def in_a_warm_jit(w):
    inner = jax.jit(lambda x, power: x @ w**power, static_argnums=1)
    approximate()(inner)(X, 2)
    return lambda x: inner(x, 2)


def in_nnx(w):
    layer = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    layer.kernel.value = jnp.asarray(w)
    return layer


def in_custom_jvp(w):
    function = jax.custom_jvp(lambda x: x @ w)
    function.defjvps(lambda tangent, _, x: tangent)
    return function


def converted(dtype, use):
    def make(w):
        array = jnp.asarray(w * 9).astype(dtype) if dtype == "bfloat16" else (w * 9).astype(dtype)
        return lambda x: use(x, array)

    return make


def ternary(w):
    signs = np.tile(np.round(w).clip(-1, 1), (1, 2))
    return lambda x: x @ signs


# Each takes a matrix, and makes a function of `x` that closes over it.
CLOSURES = {
    "plain": lambda w: lambda x: x @ w,
    "returned": lambda w: lambda x: w,
    "transposed, sliced and scaled": lambda w: lambda x: x @ (w.T[:, 1:4] * 0.5),
    "summarised": lambda w: lambda x: x * w.max() + w[2, 3],
    "table": lambda w: lambda x: jnp.asarray(w)[x.argmax(-1)],
    "int8": converted(np.int8, jnp.matmul),
    "float64": converted(np.float64, lambda x, w: x @ jnp.asarray(w) / 9),
    "bfloat16": converted("bfloat16", lambda x, w: x @ w / 9),
    "ternary": ternary,
    "long scan": lambda w: lambda x: lax.scan(lambda h, _: (h / 2 + x @ w / 2, None), x, None, length=50)[0],
    "while": lambda w: lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] @ w), (0, x))[1],
    "cond": lambda w: lambda x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x),
    "lists": lambda w: functools.partial(lambda rows, x: x @ jnp.array(rows), w.tolist()),
    "default": lambda w: lambda x, w=w: x @ w,
    "partial": lambda w: functools.partial(jnp.matmul, w[:, :2].copy()),
    "method": lambda w: Slotted(w).apply,
    "global of a method": lambda _: lambda x: ReadsGlobal().apply({}, x),
    "class attribute": in_a_class_attribute,
    "module": in_a_module,
    "cache": in_a_cache,
    "cycle": in_a_cycle,
    "jit": in_a_warm_jit,
    "nnx": in_nnx,
    "custom_jvp": in_custom_jvp,
}


def block_round_the_call(function):
    with approximate():
        return lowered(function, X)


def with_a_block(function):
    def outer(x):
        with approximate():
            return function(x)

    return outer


def jitted_and_used_before(function):
    jitted = jax.jit(function)
    jitted(X)
    return lowered(jitted, X)


FORMS = {
    "wrapper": lambda function: lowered(approximate()(function), X),
    "block round the call": block_round_the_call,
    "block inside": lambda function: lowered(with_a_block(function), X),
    "wrapper inside": lambda function: lowered(lambda x: approximate()(function)(x), X),
    "beside a wrapper": lambda function: lowered(lambda x: function(approximate()(jnp.tanh)(x)), X),
    "cached wrapper": lambda function: jitted_and_used_before(approximate()(function)),
    "cached block": lambda function: jitted_and_used_before(with_a_block(function)),
    "differentiated": lambda function: lowered(jax.grad(lambda x: approximate()(function)(x).sum()), X),
}


@pytest.mark.parametrize("kind", CLOSURES)
def test_approximate_refuses_an_array_however_it_is_held(kind):
    function = CLOSURES[kind](matrix())
    before = function(X)
    with pytest.raises(UsageError, match=rf"closes over the array `.+` of shape \(.*{REMEDIES}"):
        FORMS["wrapper"](function)
    np.testing.assert_array_equal(function(X), before)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_refuses_until_the_array_is_marked(form):
    layers = {"up": matrix()}

    def function(x):
        return x @ (layers["up"].T * 2)

    with pytest.raises(UsageError, match=r"`layers\['up'\]` of shape \(8, 8\)"):
        FORMS[form](function)
    public(layers)
    assert "constant({" in FORMS[form](function)


def test_arrays_that_are_passed_in_as_constants_are_refused():
    w = matrix()
    shared, run = prepare(lambda w, x: x @ w, w, X)
    with pytest.raises(UsageError, match="`w`"):
        lowered(lambda x: approximate()(jnp.matmul)(x, w * 2), X)
    with pytest.raises(UsageError, match=r"`shared\["):
        lowered(lambda x: run(shared, x), X)
    with pytest.raises(UsageError, match="`X`"):
        lowered(lambda shared: run(shared, X), shared)


def test_arrays_inside_an_argument_that_jax_cannot_see_into_are_refused():
    layer = Slotted(matrix())
    with pytest.raises(UsageError, match="hold a Slotted, whose arrays JAX cannot see"):
        prepare(Slotted.apply, layer, X)
    with pytest.raises(UsageError, match=r"closes over the array `arguments\[0\].w`"):
        trace_model(Slotted.apply, layer, (X,), under="approximate")


def test_prepare_shares_them_with_the_weights(spu):
    functions = [make(matrix()) for make in CLOSURES.values()]
    prepared = prepare(lambda _, x: [function(x) for function in functions], None, X)
    for got, function in zip(spu(prepared.run, prepared.weights, X), functions, strict=True):
        np.testing.assert_allclose(got, function(X), atol=2e-3)


def test_no_value_shapes_the_program_or_the_names():
    def program(seed):
        w, bias, scale = matrix(seed), np.float32([seed + 1.5, -seed]), np.array(seed + 0.25)
        twin = w.copy() if seed == 1 else matrix(9)  # Equal values must not be shared as one.
        functions = [make(matrix(seed)) for make in CLOSURES.values()]

        def function(weights, x):
            y = (x @ w @ twin)[:, :2] * scale + bias + weights["b"] * weights["n"]
            return y, [each(x) for each in functions]

        shared, run = prepare(function, {"b": 0.8125 * seed, "n": 3 * seed}, X)
        return list(shared), lowered(run, shared, X)

    assert program(1) == program(2)


def test_numpy_cannot_read_a_secret_array():
    harmless, w = matrix(2), matrix()
    for use in (lambda x: x @ np.exp(w), lambda x: x * float(w.max()), lambda x: x if w[0, 0] > 0 else -x):
        with pytest.raises(UsageError, match=rf"reads the values of the array `w`.*{REMEDIES}"):
            prepare(lambda _, x, use=use: use(x @ harmless), None, X)
    with pytest.raises(ZeroDivisionError):
        prepare(lambda _, x: x @ w * (1 / 0), None, X)


def test_arrays_that_get_no_stand_in_are_refused():
    hidden = threading.local()
    hidden.w, lazy = jnp.asarray(matrix()), functools.cache(lambda: secrecy.secret(matrix()))
    for function in (lambda _, x: x @ hidden.__getattribute__("w"), lambda _, x: x @ lazy().T):
        with pytest.raises(UsageError, match=REMEDIES):
            prepare(function, None, X)


def test_tables_masks_and_settings_stay_public():
    class Positions(nn.Module):
        def setup(self):
            self.table = np.sin(np.arange(16.0).reshape(2, 8))

        def __call__(self, x):
            return x + self.table

    mask, mean, marked = np.where(RANDOM.random((16, 8)) < 0.5, 0, -1e9), np.float32([0.4, 0.5]), matrix()
    segments, key = np.repeat([1, 2, 3], 40), jax.random.key(0)
    cached = functools.cache(lambda: np.cos(np.arange(8.0)))

    def function(x):
        x = Positions().apply({}, x) * cached() - mean[:, None] + jax.random.normal(key, (8,))
        return nn.softmax(x @ public(marked) + mask[:2]) * segments[36:44]

    for _ in range(2):
        assert not prepare(lambda _, x: function(x), None, X).weights
        assert lowered(approximate()(function), X)
    assert lowered(pickle.loads(cloudpickle.dumps(approximate()(lambda x: x @ marked))), X)


def test_other_threads_keep_their_arrays():
    layer, tracing = Slotted([matrix()]), threading.Barrier(2, timeout=60)

    def function(_, x):
        tracing.wait()
        tracing.wait()
        return x @ layer.w[0]

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        prepared = pool.submit(prepare, function, None, X)
        tracing.wait()
        seen = layer.w[0]
        tracing.wait()
    assert isinstance(seen, np.ndarray)
    assert len(prepared.result().weights) == 1


def test_secretflow_is_handed_a_function_without_its_secrets(monkeypatch):
    class Device:
        def __call__(self, function):
            return cloudpickle.dumps(function)

    monkeypatch.setitem(sys.modules, "secretflow", types.SimpleNamespace(SPU=Device))
    w = matrix()
    with approximate():
        sent = Device()(lambda x: x @ w)
    assert not holds(sent, w[0, :2])
    with pytest.raises(UsageError, match="closes over the array `w`"):
        lowered(pickle.loads(sent), X)


def test_python_numbers_among_the_weights(spu):
    weights = {"w": matrix(), "b": 0.8125, "n": 3}
    prepared = prepare(lambda p, x: x @ p["w"] * p["n"] + p["b"], weights, X)
    assert "0.8125" not in lowered(prepared.run, prepared.weights, X)
    shared = prepared.derive(weights | {"b": 2.0})
    np.testing.assert_allclose(spu(prepared.run, shared, X), X @ weights["w"] * 3 + 2, atol=1e-3)
    with pytest.raises(UsageError, match="close over it instead"):
        prepare(lambda p, x: x.reshape(p["n"], -1), {"n": 4}, X)


def test_a_model_that_uses_its_own_weights():
    model, weights = models_for_tests.build("GPT2LMHeadModel", num_hidden_layers=1)
    ids = np.arange(2, 8, dtype=np.int32)[None]
    forward = functools.partial(model, params=weights)
    shared, run = prepare(lambda _, ids: forward(ids).logits, None, ids)
    np.testing.assert_allclose(run(shared, ids[:, :4]), forward(ids[:, :4]).logits, atol=0.01)
    assert sum(x.size for x in shared.values()) >= 0.9 * sum(x.size for x in jax.tree.leaves(weights))


def test_an_array_among_a_partials_keywords_is_shared_wherever_it_lies_in_memory():
    """Objects are copied in the order of their addresses, so this tries many."""
    trees = ([{"w": matrix()} for _ in range(60)] for _ in range(20))
    functions = [functools.partial(lambda x, layers: x @ layers[0]["w"], layers=tree) for tree in trees]
    for function in functions:
        assert len(prepare(lambda _, x, function=function: function(x), None, X).weights) == 1


def holds(pickled, value):
    return any(form in pickled for form in (np.asarray(value).tobytes(), np.asarray(value, ">f8").tobytes()))


def test_a_pickled_run_holds_no_weight_however_small():
    weights = {"w": np.float32([0.37, 0.71]), "b": 0.8125}

    def function(given, x, unused=GLOBAL, factor=2.5):
        return x[:, :2] * given["w"] + given["b"] + len(weights) if factor > 1 else x

    pickled = pickle.dumps(prepare(function, weights, X).run)
    assert not any(holds(pickled, x) for x in weights.values())


def test_a_pickled_run_holds_no_weight_and_takes_other_lengths():
    model, weights = models_for_tests.build("GPT2LMHeadModel", num_hidden_layers=1)
    model.all_weights = [weights, {"table": matrix(), "small": np.float32([0.37, 0.71]), "number": 0.8125}]
    ids = np.arange(2, 8, dtype=np.int32)[None]
    prepared = prepare(lambda weights, ids: model(ids, params=weights).logits, weights, ids)
    pickled = pickle.dumps((prepared.run, prepared.derive))
    secrets = [x for x in jax.tree.leaves(model.all_weights) if np.any((x != 0) & (x != 1))]
    assert all(holds(cloudpickle.dumps(model), x) for x in secrets)
    assert not any(holds(pickled, x) for x in secrets)
    run, derive = pickle.loads(pickled)
    np.testing.assert_allclose(run(derive(weights), ids[:, :4]), model(ids[:, :4], params=weights).logits, atol=0.01)


@pytest.mark.parametrize("kind", ["plain", "lists", "partial", "method", "cycle", "jit", "custom_jvp"])
def test_a_pickled_run_works_without_the_arrays_that_it_closes_over(kind):
    w, bias, table = matrix(), np.array(0.37), public(matrix(2))
    function = CLOSURES[kind](w)
    prepared = prepare(lambda _, x: function(x @ table) + bias, None, X)
    pickled = cloudpickle.dumps((prepared.run, prepared.derive))
    assert not holds(pickled, w[0, :2])
    assert not holds(pickled, bias)
    run, derive = pickle.loads(pickled)
    np.testing.assert_allclose(run(prepared.weights, X), function(X @ table) + bias, atol=1e-4)
    with pytest.raises(UsageError, match="left out of the pickle"):
        derive(None)
