"""What we assume of JAX's, Flax's and SPU's insides. Were one of these to change, we would silently miss something."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import mpc_approx
from mpc_approx import _compat
from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import SECRET
from mpc_approx.compiler.tracing import capture, jaxprs
from mpc_approx.compiler.tracing.trace import trace_function

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


def graph_of(function):
    return trace_function(function, [X], [SECRET]).graph


def ops(function):
    return [node.kind for node in graph_of(function).nodes if node.inputs and not node.is_constant]


def test_private_names_are_used_nowhere_else():
    private = re.compile(r"\b(jax|jaxlib|flax|spu|libspu|frontend)(\.\w+)*\._[a-z]")
    package = Path(mpc_approx.__file__).parent
    users = [path.name for path in package.rglob("*.py") if private.search(path.read_text())]
    assert users == ["_compat.py"]


def test_importing_it_loads_jax_alone():
    code = "import sys, mpc_approx._compat; sys.exit(any(map(sys.modules.get, ('flax', 'spu', 'transformers'))))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("name", _compat.STOCK_FUNCTIONS)
def test_each_public_name_leads_to_the_function_that_we_patch(name):
    for home in (jax.nn, nn, nnx, jnp):
        if hasattr(home, name):
            assert ops(getattr(home, name)) == [name]


def test_no_function_of_this_version_is_left_out():
    assert set(_compat.STOCK_FUNCTIONS) >= {"gelu", "silu", "sigmoid", "softplus", "softmax", "log_softmax", "tanh"}
    assert ("mish" in _compat.STOCK_FUNCTIONS) == hasattr(jax.nn, "mish")
    for function in (jax.nn.softmax, jax.nn.log_softmax):  # We would ignore any other argument.
        assert list(inspect.signature(function).parameters) == ["x", "axis", "where", "initial"]


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (lambda x: nn.LayerNorm(use_bias=False, use_scale=False).apply({}, x), "layer_norm"),
        (lambda x: nn.RMSNorm(use_scale=False).apply({}, x), "rms_norm"),
        (lambda x: nnx.LayerNorm(4, rngs=nnx.Rngs(0))(x), "layer_norm"),
        (lambda x: nnx.RMSNorm(4, rngs=nnx.Rngs(0))(x), "rms_norm"),
    ],
)
def test_flax_normalises_through_the_steps_that_we_patch(layer, kernel):
    assert kernel in ops(layer)
    assert "reduce_sum" not in ops(layer)


def test_flaxs_statistics_take_no_argument_that_we_would_ignore():
    known = "x axes dtype axis_name axis_index_groups use_mean use_fast_variance mask force_float32_reductions"
    for steps in _compat.flax_normalization_steps():
        assert set(inspect.signature(getattr(*steps.compute_stats)).parameters) <= set(known.split())


def test_a_modules_path_survives_transformations():
    class Inner(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.gelu(x)

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.remat(Inner)(name="inner")(x)

    assert graph_of(lambda x: Outer().apply({}, x)).outputs[0].path == "inner"


def with_jvp(x):
    function = jax.custom_jvp(jnp.sin)
    function.defjvps(lambda tangent, *_: tangent)
    return function(x)


def with_vjp(x):
    function = jax.custom_vjp(lambda x: jnp.sin(x))
    function.defvjp(lambda x: (jnp.sin(x), None), lambda _, change: (change,))
    return function(x)


def stopped(x):
    return jnp.sin(lax.stop_gradient(x))


@pytest.mark.parametrize("function", [jax.jit(jnp.sin), jax.checkpoint(jnp.sin), with_jvp, with_vjp, stopped])
def test_calls_are_inlined_and_their_rules_are_seen(function):
    assert ops(function) == ["sin"]
    assert capture.has_derivative_rules(jax.make_jaxpr(function)(X)) == (function in (with_jvp, with_vjp, stopped))


def test_the_names_of_primitives_that_we_match_exist():
    names = {value.name for value in vars(lax).values() if isinstance(value, jax.core.Primitive)}
    assert names >= clear.ELEMENTWISE | clear.MOVES | capture.CONTROL_FLOW | {"iota", "squeeze", "dot_general"}


def test_each_primitive_of_jax_random_can_be_evaluated_in_the_clear():
    def draw(seed):
        key, other = jax.random.split(jax.random.fold_in(jax.random.PRNGKey(seed), 1))
        return jax.random.normal(key), jax.random.gamma(other, 2.0)

    primitives = {equation.primitive for equation in jaxprs.equations(jax.make_jaxpr(draw)(0))}
    assert all(clear.knows(primitive) or primitive.name in _compat.CALLS for primitive in primitives)
    assert {each for each in primitives if "random" in each.name} <= _compat.RANDOM_PRIMITIVES


def test_the_cache_key_keeps_traces_apart():
    traces = []
    function = jax.jit(lambda x: traces.append(x))
    for key in (7, 8, 7):
        with _compat.cache_key_on_this_thread(key):
            function(X)
    assert len(traces) == 2


def test_spus_trace_can_be_seen_from_inside():
    calls = []
    _compat.lower_for_spu(lambda x: calls.append(_compat.call_that_spu_traces()) or x, [X])
    assert calls[0].args[0] is X
    assert _compat.call_that_spu_traces() is None
