"""Activations are found in any spelling, near misses are not, and a policy can name a user's own function."""

import functools
import math
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import mpc_approx
from mpc_approx import ApproximationWarning, Policy, UsageError, approximate
from mpc_approx.compiler.graph import SECRET
from mpc_approx.compiler.passes.simplify import simplify
from mpc_approx.compiler.recognize.activations import recognize_activations
from mpc_approx.compiler.tracing.trace import trace_function
from mpc_approx.fits import equality
from mpc_approx.fits.formula import Formula

X = np.linspace(-6, 6, 121, dtype=np.float32)
ROOT = math.sqrt(2 / math.pi)


def found_as_whole(function, dtype=np.float32):
    """The activation that the function is taken for, with its alpha if that is not 1."""
    graph = trace_function(function, [jax.ShapeDtypeStruct((3,), dtype)], [SECRET]).graph
    (result,) = recognize_activations(simplify(graph)).outputs
    if not result.kernel or result.inputs != graph.inputs:
        return None
    return result.kernel.function + ("" if result.kernel.alpha == 1 else f" {result.kernel.alpha:.4g}")


def torch_softplus(x):
    return jnp.where(x > 20, x, jnp.log1p(jnp.exp(x)))


SPELLINGS = {
    "gelu": [
        lambda x: 0.5 * x * (1 + jnp.tanh(ROOT * (x + 0.044715 * jnp.power(x, 3.0)))),
        lambda x: x * 0.5 * (1.0 + lax.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
        lambda x: 0.5 * x * (1 + jnp.tanh(x * 0.7979 + 0.035677 * x**3)),
        lambda x: x * jax.nn.sigmoid(1.5957691216 * (x + 0.044715 * x**3)),
        lambda x: x / (1 + jnp.exp(-2 * ROOT * (x + 0.044715 * x**3))),
    ],
    "gelu_erf": [
        lambda x: x * (1 + lax.erf(x / math.sqrt(2))) / 2,
        lambda x: x * 0.5 * (1.0 + lax.erf(x / 1.41421)),
        lambda x: 0.5 * x * lax.erfc(-x * 0.70710678),
        lambda x: x - x * lax.erfc(x * math.sqrt(0.5)) / 2,
        lambda x: x * jax.scipy.special.ndtr(x),
    ],
    "quick_gelu": [lambda x: x * jax.nn.sigmoid(1.702 * x), lambda x: x / (1 + jnp.exp(-1.702 * x))],
    "silu": [
        lambda x: x * lax.logistic(x),
        lambda x: x / (1 + jnp.exp(-x)),
        lambda x: x / 2 * (1 + jnp.tanh(x / 2)),
    ],
    "sigmoid": [
        lambda x: 1 / (1 + jnp.exp(-x)),
        lambda x: (1 + jnp.exp(-x)) ** -1,
        lambda x: jnp.where(x >= 0, 1 / (1 + jnp.exp(-x)), jnp.exp(x) / (1 + jnp.exp(x))),
        lambda x: jnp.exp(-jax.nn.softplus(-x)),
    ],
    "tanh": [
        lambda x: 2 * jax.nn.sigmoid(2 * x) - 1,
        lambda x: (jnp.exp(x) - jnp.exp(-x)) / (jnp.exp(x) + jnp.exp(-x)),
        lambda x: jnp.sign(x) * jnp.tanh(jnp.abs(x)),
    ],
    "erf": [lambda x: 1 - lax.erfc(x)],
    "softplus": [
        lambda x: jnp.log(1 + jnp.exp(x)),
        lambda x: jnp.logaddexp(0, x),
        lambda x: jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x))),
        torch_softplus,
    ],
    "mish": [lambda x: x * jnp.tanh(jax.nn.softplus(x)), lambda x: x * jnp.tanh(torch_softplus(x))],
    "log_sigmoid": [
        jax.nn.log_sigmoid,
        lambda x: jnp.log(jax.nn.sigmoid(x)),
        lambda x: jnp.minimum(0, x) - jnp.log1p(jnp.exp(-jnp.abs(x))),
    ],
    "elu": [nn.elu, nn.celu, lambda x: jnp.where(x >= 0, x, jnp.exp(x) - 1)],
    "elu 0.3": [lambda x: nn.elu(x, 0.3), lambda x: (x > 0) * x + (x <= 0) * 0.3 * jnp.expm1(x)],
    "celu 2.5": [
        lambda x: nn.celu(x, 2.5),
        lambda x: jnp.maximum(0, x) + jnp.minimum(0, 2.5 * (jnp.exp(x / 2.5) - 1)),
    ],
    "selu": [nn.selu, lambda x: jnp.where(x > 0, x * 1.0507009873554805, jnp.expm1(x) * 1.7580993408473766)],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_found(name):
    assert [found_as_whole(spelling) for spelling in SPELLINGS[name]] == [name] * len(SPELLINGS[name])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("name", ["gelu", "gelu_erf", "quick_gelu", "silu", "selu"])
def test_constants_in_half_precision_are_read_as_meant(name, dtype):
    assert found_as_whole(SPELLINGS[name][0], dtype) == name


NEAR_MISSES = {
    "dead zone": lambda x: jnp.where(jnp.abs(x) < 0.2, 0, jnp.tanh(x)),
    "one point": lambda x: jnp.where(x == 3.3, 0, jnp.tanh(x)),
    "narrow bump": lambda x: jnp.tanh(x) + jnp.exp(-1e4 * (x - 0.11) ** 2),
    "narrow tent": lambda x: nn.silu(x) + nn.relu(1 - 1e3 * jnp.abs(x - 7.1)),
    "ripple": lambda x: jnp.tanh(x) + 0.01 * jnp.sin(4 * jnp.pi * x),
    "clipped result": lambda x: jnp.clip(nn.gelu(x), -10, 10),
    "clipped far out": lambda x: nn.gelu(jnp.minimum(x, 1e8)),
    "clipped input": lambda x: jnp.tanh(jnp.clip(x, -5.5, 5.5)),
    "clipped probability": lambda x: jnp.clip(nn.sigmoid(x), 1e-6, 1 - 1e-6),
    "clipped logit": lambda x: jnp.log(nn.sigmoid(jnp.clip(x, -30, 30))),
    "offset": lambda x: 1 / (1 + jnp.exp(-x)) + 1e-6,
    "epsilon": lambda x: nn.softplus(x) + 1e-8,
    "factor": lambda x: 1.00001 * x * nn.sigmoid(x),
    "inner factor": lambda x: x * nn.sigmoid(1.7 * x),
    "shift": lambda x: jnp.tanh(x + 1e-5),
    "other cube": lambda x: 0.5 * x * (1 + jnp.tanh(ROOT * (x + 0.045 * x**3))),
    "early threshold": lambda x: jnp.where(x > 6, x, jnp.log1p(jnp.exp(x))),
    "moved kink": lambda x: jnp.where(x > 0.01, x, jnp.expm1(x)),
    "rounded": lambda x: jnp.tanh((x * 4096).astype(np.int32) / 4096),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_taken_for_an_activation(name):
    assert found_as_whole(NEAR_MISSES[name]) is None


def test_a_dead_zone_and_elu_far_out_on_spu(spu):
    def function(x):
        return NEAR_MISSES["dead zone"](x), nn.elu(x), nn.selu(x), nn.celu(x, 0.5), nn.log_sigmoid(x)

    x, patched = np.array([-600, -8, -0.15, 0, 0.15, 0.25, 600], np.float32), approximate()
    np.testing.assert_allclose(spu(patched(function), x), function(x), atol=1.2e-3, rtol=1e-5)
    assert patched.counts == {"tanh": 1, "elu": 1, "selu": 1, "celu": 1, "log_sigmoid": 1}
    assert not patched.remaining


@given(st.floats(-50, 50), st.floats(-4, 0), st.sampled_from([nn.gelu, nn.silu, nn.softplus, nn.elu, jnp.tanh]))
def test_a_change_on_any_interval_is_noticed(centre, log_width, activation):
    def with_step(height):
        return Formula.of(lambda x: activation(x) + jnp.where(jnp.abs(x - centre) < 10**log_width, height, 0.0))

    assert not equality.are_equal(with_step(1e-3), Formula.of(activation), settles=True)
    assert equality.are_equal(with_step(0.0), Formula.of(activation))


def bent(x):
    return 0.5 * (jnp.sqrt(x * x + 1) + x) * 1.5


@pytest.fixture(scope="module")
def bent_fit():
    return mpc_approx.fit(bent, max_error=5e-3)


def test_a_named_function_is_found_however_it_is_called(spu, bent_fit):
    alias, jitted = bent, jax.jit(bent)

    def model(x):
        y = 2 * x
        inlined = 0.75 * (y + jnp.sqrt(1 + y**2))
        looped = lax.scan(lambda _, row: (None, bent(row)), None, x)[1]
        return 3 * alias(x), jitted(x + 1), inlined, looped

    patched = approximate(Policy(functions={bent: bent_fit}))
    x = X[:120:2]
    np.testing.assert_allclose(spu(patched(model), x), model(x), atol=3 * 5e-3)
    assert patched.counts == {"bent": 4}
    assert not patched.remaining


def test_a_named_function_survives_saving_and_pickling(tmp_path, bent_fit):
    policy = Policy(modules={"b": {lambda x: bent(x): bent_fit}})
    policy.save(tmp_path / "policy.json")
    assert '"version": 2' in policy.to_json()

    def model(x):
        return jax.named_call(bent, name="a")(x), jax.named_call(bent, name="b")(x + 1)

    for restored in Policy.load(tmp_path / "policy.json"), pickle.loads(pickle.dumps(policy)):
        assert restored == policy
        a, b = approximate(restored)(model)(X)
        np.testing.assert_allclose(a, bent(X), atol=1e-5)
        np.testing.assert_allclose(b, bent_fit(X + 1), atol=1e-5)


def test_a_different_function_of_the_same_name_is_left(bent_fit):
    patched = approximate(Policy(functions={bent: bent_fit}))
    with pytest.warns(ApproximationWarning, match="matched nothing: bent"):
        patched(lambda x: jnp.tanh(0.5 * (jnp.sqrt(x * x + 1.001) + x) * 1.5))(X)
    assert "bent" not in patched.counts


@pytest.mark.parametrize(
    ("name", "function"),
    [("elu", nn.elu), ("hard_swish", nn.hard_swish), ("sin", jnp.sin), ("log_sigmoid", nn.log_sigmoid)],
)
@pytest.mark.filterwarnings("ignore:The fit for sin")
def test_a_fit_by_the_name_that_jax_gives(name, function):
    fit = mpc_approx.fit(function, domain=(-9, 9), max_error=2e-2)
    patched = approximate(Policy(**{name: fit}))
    np.testing.assert_allclose(patched(function)(X), fit(X), atol=1e-6)
    assert patched.counts == {name: 1}


def test_a_function_written_with_numpy_names_its_twin_in_jax():
    def gaussian(x):
        return np.where(x > 0, 1, np.exp(-x * x))

    patched = approximate(Policy(functions={gaussian: mpc_approx.fit(gaussian, max_error=2e-2)}))
    patched(lambda x: jnp.exp(-(jnp.minimum(x, 0) ** 2)))(X)
    assert patched.counts == {"gaussian": 1}


def test_a_fit_that_strays_from_its_function_is_not_silent():
    narrow = mpc_approx.fit(np.tanh, domain=(-0.5, 0.5), max_error=1e-3)
    with pytest.warns(ApproximationWarning, match=r"The fit for tanh gives .* wider domain"):
        approximate(Policy(tanh=narrow))(jnp.tanh)(X)
    elu = mpc_approx.fit(nn.elu, max_error=1e-2)
    with pytest.raises(UsageError, match=r"alpha=0\.5"):
        approximate(Policy(elu=elu))(functools.partial(nn.elu, alpha=0.5))(X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (nn.softmax, "which has reduce_max"),
        (lambda x: x * np.array([1, 2]), "closes over"),
        (lambda x, slope: x * slope, "functools.partial"),
        (lambda x: x, "computes nothing"),
        (lambda x: math.tanh(x), "JAX function"),
    ],
)
def test_what_no_fit_can_stand_for(bent_fit, function, message):
    with pytest.raises(UsageError, match=message):
        Policy(functions={function: bent_fit})


def test_a_named_function_takes_no_preset():
    with pytest.raises(UsageError, match="bent has no presets"):
        Policy(functions={bent: "fast"})
