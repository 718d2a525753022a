import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import special

from mpc_approx import UsageError, activations, approximate
from mpc_approx.circuit.emulation import Emulation
from mpc_approx.circuit.format import Format
from mpc_approx.fits.circuits import BLUR, BlurredComparisons
from mpc_approx.kernels.activation import Activation

FAR = 2.0 ** np.arange(4, 26)
NEAR = np.repeat([0, 2**-18, 1e-4, 1e-3, 1e-2], 20)
X = np.concatenate(
    [np.linspace(-12, 12, 4001), np.linspace(-200, 200, 801), FAR, -FAR, NEAR, -NEAR, [5000, -5000]]
).astype(np.float32)


def softplus(x):
    return np.logaddexp(x, 0)


def elu(x, alpha=1.0, width=1.0):
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0) / width)


def selu(x):
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


# The kernel, the function written independently of it, and the error and bytes per element that its docstring states.
CASES = {
    "gelu": (activations.gelu, lambda x: x * special.expit(1.5957691216 * (x + 0.044715 * x**3)), 2.1e-3, 460),
    "gelu_erf": (lambda x: activations.gelu(x, approximate=False), lambda x: x * special.ndtr(x), 2.1e-3, 460),
    "quick_gelu": (activations.quick_gelu, lambda x: x * special.expit(1.702 * x), 2.1e-3, 512),
    "silu": (activations.silu, lambda x: x * special.expit(x), 1.1e-3, 564),
    "sigmoid": (activations.sigmoid, special.expit, 7.5e-4, 512),
    "tanh": (activations.tanh, np.tanh, 1.5e-3, 564),
    "erf": (activations.erf, special.erf, 4.9e-4, 564),
    "softplus": (activations.softplus, softplus, 7.3e-4, 512),
    "log_sigmoid": (activations.log_sigmoid, special.log_expit, 1e-3, 616),
    "mish": (activations.mish, lambda x: x * np.tanh(softplus(x)), 2.6e-3, 832),
    "elu": (activations.elu, elu, 7e-4, 564),
    "elu 0.1": (lambda x: activations.elu(x, 0.1), lambda x: elu(x, 0.1), 7e-4, 564),
    "celu 8": (lambda x: activations.celu(x, 8), lambda x: elu(x, 8, 8), 8 * 7e-4, 564),
    "selu": (activations.selu, selu, 1.2e-3, 592),
    "soft_cap": (lambda x: activations.soft_cap(x, 30), lambda x: 30 * np.tanh(x / 30), 30 * 1.2e-4, 750),
}
LIMITS = {"sigmoid": (0, 1), "tanh": (-1, 1), "erf": (-1, 1), "softplus": (0, np.inf), "log_sigmoid": (-np.inf, 0)}
KEEP_THEIR_SIGN = ("tanh", "erf", "soft_cap", "elu", "elu 0.1", "celu 8", "selu")


@pytest.mark.parametrize("name", CASES)
def test_what_the_docstring_promises_on_spu(spu, name):
    kernel, exact, error, size = CASES[name]
    x = X[np.abs(X) < 2**25] if name == "soft_cap" else X
    y, expected = spu(kernel, x), exact(x.astype(np.float64))
    if name == "log_sigmoid":
        error = error * np.maximum(np.abs(expected), 0.03)
    if name == "selu":
        error = error + 4e-6 * np.maximum(x, 0)
    assert np.all(np.abs(y - expected) <= error)
    assert np.all(np.abs(kernel(x) - expected) <= error)
    assert round(spu.cost.bytes / x.size) <= size
    assert name not in ("gelu", "gelu_erf") or spu.cost.messages <= 30

    lowest, highest = LIMITS.get(name, (-np.inf, np.inf))
    assert lowest <= y.min() <= y.max() <= highest
    if name in KEEP_THEIR_SIGN:
        assert np.all(y * np.sign(x) >= 0)
        assert not y[x == 0].any()
        # Dividing by the cap drops the last bits, and the cap then multiplies what is lost.
        rounding, small = 2**-18 * (90 if name == "soft_cap" else 4), np.abs(x) <= 0.01
        assert np.all(np.abs(y - expected)[small] <= 0.02 * np.abs(expected[small]) + rounding)


def test_softplus_after_a_product_is_never_negative(spu):
    x = np.linspace(-40, 0, 2001, dtype=np.float32)[:, None]
    y = spu(approximate()(lambda x, w: jax.nn.softplus(x @ w)), x, np.ones((1, 1), np.float32))
    assert y.min() >= 0
    np.testing.assert_allclose(y, softplus(x), atol=7.3e-4)


def test_a_loss_and_its_gradient_in_the_tail_on_spu(spu):
    def loss(x):
        return -jnp.log(jax.nn.sigmoid(x))

    x = np.array([-600, -8, 0, 8], np.float32)
    value, slope = spu(lambda x: jax.jvp(approximate()(loss), (x,), (jnp.ones_like(x),)), x)
    np.testing.assert_allclose(value, softplus(-x), rtol=1e-3, atol=3e-5)
    np.testing.assert_allclose(slope, -special.expit(-x), atol=2e-3)


@pytest.mark.parametrize(
    "name", ["gelu", "gelu_erf", "quick_gelu", "silu", "mish", "sigmoid", "tanh", "softplus", "elu"]
)
def test_the_default_holds_wherever_packed_comparisons_decide(name):
    kernel, (_, exact, error, _) = Activation(name, fused=True), CASES[name]
    assert kernel.holds_when_blurred
    numbers, x = Emulation(Format(), np), np.arange(-12, 12, 1 / 512)
    for shift in -BLUR, BLUR:
        y = numbers.store(kernel.evaluate(BlurredComparisons(numbers.load(x), shift)), np.float64)
        assert np.abs(y - exact(x)).max() <= error


def test_a_kink_does_not_hold_under_packed_comparisons():
    assert not Activation("selu").holds_when_blurred
    assert not Activation("elu", alpha=0.1).holds_when_blurred


def test_gelu_keeps_its_cost_on_a_large_array(spu):
    x = np.tile(X, 50)
    assert np.abs(spu(activations.gelu, x) - CASES["gelu"][1](x.astype(np.float64))).max() <= 2.1e-3
    assert spu.cost.bytes <= 480 * x.size
    assert spu.cost.messages <= 30


@pytest.mark.parametrize("name", CASES)
def test_gradient(name):
    kernel, exact, *_ = CASES[name]
    x = np.linspace(-10, 10, 400)  # Without 0, where some have a kink.
    slope = (exact(x + 1e-4) - exact(x - 1e-4)) / 2e-4
    np.testing.assert_allclose(jax.vmap(jax.grad(kernel))(x.astype(np.float32)), slope, atol=2.1e-3)


def test_gradient_on_spu(spu):
    x = np.linspace(-6, 6, 101, dtype=np.float32)
    expected = jax.grad(lambda x: (jax.nn.silu(x) * jax.nn.gelu(x)).sum())(x)
    np.testing.assert_allclose(
        spu(jax.grad(lambda x: (activations.silu(x) * activations.gelu(x)).sum()), x), expected, atol=0.03
    )


def test_exp_and_powers_on_spu(spu):
    x = np.concatenate([np.linspace(-20, 16, 1000), [-1e9]]).astype(np.float32)
    assert np.all(np.abs(spu(activations.exp, x) - np.exp(x)) <= 2e-3 * np.maximum(np.exp(x), 0.03))
    for kernel, power, top in (activations.reciprocal, -1, 2**8), (activations.rsqrt, -0.5, 2**24):
        x = (np.round(np.geomspace(2**-8, top, 500) * 2**18) / 2**18).astype(np.float32)
        assert np.all(np.abs(spu(kernel, x) - x**power) <= 1e-3 * np.maximum(x**power, 0.01))
        np.testing.assert_allclose(jax.grad(kernel)(2.0), power * 2.0 ** (power - 1), rtol=2e-3)


@given(st.integers(-18, 25), st.integers(1, 44))
def test_powers_on_any_domain(low, octaves):
    domain = 2.0**low, 2.0 ** min(low + octaves, 26)
    x = np.geomspace(*domain, 300).astype(np.float32)
    np.testing.assert_allclose(activations.rsqrt(x, domain=domain), x**-0.5, rtol=4e-4)
    np.testing.assert_allclose(activations.reciprocal(x, domain=domain), 1 / x, rtol=4e-4)


@pytest.mark.parametrize("name", [*CASES, "exp"])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_keeps_its_dtype_and_gives_no_nan(name, dtype):
    x = jnp.array([-np.inf, -65504, -300, -7, 0, 7, 300, 65504, np.inf], dtype)
    y = (activations.exp if name == "exp" else CASES[name][0])(x[1:-1] if name == "soft_cap" else x)
    assert y.dtype == dtype
    assert not jnp.isnan(y).any()


def test_float16_in_and_out_of_spu():
    from spu import libspu
    from spu.utils import simulation

    parties = simulation.Simulator.simple(3, libspu.ProtocolKind.ABY3, libspu.FieldType.FM64)
    x = np.linspace(-4, 4, 17, dtype=np.float16)
    y = simulation.sim_jax(parties, activations.gelu)(x)
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, jax.nn.gelu(x.astype(np.float32)), atol=5e-3)


@given(arrays.arrays(np.float32, (3, 5), elements=st.floats(-(2**25), 2**25, width=32)))
def test_transformations_agree(x):
    expected = np.asarray(activations.gelu(x))
    assert np.abs(expected - CASES["gelu"][1](x.astype(np.float64))).max() <= 2.1e-3
    for transformed in _TRANSFORMED:
        np.testing.assert_allclose(transformed(x), expected, atol=1e-6)


_TRANSFORMED = [
    jax.jit(activations.gelu),
    jax.vmap(activations.gelu, 1, 1),
    jax.jit(lambda x: jax.lax.scan(lambda _, row: (None, activations.gelu(row)), None, x)[1]),
]


def test_gated_units(spu, random):
    x, y = random.normal(size=(3, 1, 8)).astype(np.float32), random.normal(size=(5, 8)).astype(np.float32)
    np.testing.assert_allclose(spu(activations.swiglu, x, y), jax.nn.silu(x) * y, atol=5e-3)
    np.testing.assert_allclose(activations.geglu(x), jax.nn.gelu(x[..., :4]) * x[..., 4:], atol=6e-3)
    assert activations.swiglu(np.zeros((0, 3, 4), np.float16)).shape == (0, 3, 2)
    assert activations.geglu(x.astype(np.float16)).dtype == np.float16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: activations.swiglu(np.ones(3)), "even size"),
        (lambda: activations.geglu(np.ones(3), np.ones(4)), "broadcast"),
        (lambda: activations.gelu(np.ones(2, complex)), "real numbers"),
        (lambda: activations.rsqrt(1.0, domain=(4, 1)), "low to high"),
        (lambda: activations.elu(1.0, 100), "alpha must"),
        (lambda: activations.soft_cap(1.0, 0), "cap must"),
        (lambda: activations.softmax(np.ones(3), axis=2), "out of bounds"),
        (lambda: activations.softmax(np.ones(2**20 + 1)), "up to"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        call()
