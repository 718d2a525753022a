"""Division, roots, powers, exponentials and logarithms on SPU, against NumPy in doubles."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax, nn
from scipy import special

import mpc_approx
from mpc_approx import UsageError, activations, layers

ULP = 2.0**-18
LIMIT = 0.9 * 2.0**44
# A result takes up to five truncations, each of which is less than a unit off. The polynomials leave 4e-4 of the 1e-3
# spare for the truncations before them, of which a million random runs used half.
UNITS = 5


def encoded(x, ulp=ULP):
    return (np.trunc(np.float32(x).astype(float) / ulp) * ulp).astype(np.float32)


def magnitudes(random, low=-18, high=44, size=300, signed=False):
    """Every octave, with the powers of two and their neighbours first."""
    edges = np.outer(2.0 ** np.arange(low, high), [1, 1 - 2**-20])[low == -18 :].ravel()
    x = np.concatenate([edges, 2.0 ** random.uniform(low, high, size)])[:size]
    return encoded(random.permutation(x) * (random.choice([-1, 1], size) if signed else 1))


def run(spu, function, *operands):
    return spu(mpc_approx.approximate()(function), *operands)


def assert_close(got, wanted, relative=1e-3, units=UNITS, ulp=ULP, limit=LIMIT):
    got, wanted = np.asarray(got, float), np.asarray(wanted, float)
    fits = np.abs(wanted) < limit
    assert fits.mean() > 0.5
    np.testing.assert_allclose(got[fits], wanted[fits], rtol=relative, atol=units * ulp)


def doubles(*arrays):
    return [x.astype(float) for x in arrays]


def positive(random):
    return [magnitudes(random)]


def signed(random):
    return [magnitudes(random, signed=True)]


def exponents(random):
    return [encoded(np.concatenate([np.linspace(-20, 30.3, 200), magnitudes(random, high=4, size=100, signed=True)]))]


# Name: the function, NumPy's, its operands, and the most bytes per element. Stock's are in `estimate.STOCK`.
FUNCTIONS = {
    "divide": (jnp.divide, np.divide, lambda random: signed(random) + signed(random), 1.3 * 1388),
    "reciprocal": (lambda x: 1 / x, np.reciprocal, signed, 1.3 * 1336),
    "sqrt": (jnp.sqrt, np.sqrt, positive, 1.3 * 1784),
    "rsqrt": (lax.rsqrt, lambda x: x**-0.5, positive, 1.3 * 1548),
    "over a root": (
        lambda a, x: a / jnp.sqrt(x),
        lambda a, x: a / np.sqrt(x),
        lambda random: signed(random) + positive(random),
        1.3 * 1600,
    ),
    "log": (jnp.log, np.log, positive, 1.3 * 2524),
    "log1p": (jnp.log1p, np.log1p, lambda random: [encoded(signed(random)[0].clip(ULP - 1))], 1.3 * 2524),
    "exp": (jnp.exp, np.exp, exponents, 750),
    "exp2": (jnp.exp2, np.exp2, lambda random: [encoded(exponents(random)[0] * 1.44)], 810),
    "expm1": (jnp.expm1, np.expm1, exponents, 915),
    "cbrt": (jnp.cbrt, np.cbrt, lambda random: [np.append(*signed(random), np.float32(0))], 1.3 * 4483),
    "x**-2": (lambda x: x**-2, lambda x: x**-2, signed, 2100),
    "x**-3": (lambda x: x**-3, lambda x: x**-3, signed, 2600),
    "x**1.5": (lambda x: x**1.5, lambda x: x**1.5, positive, 1.3 * 4483),
    "pow": (
        jnp.power,
        np.power,
        lambda random: [magnitudes(random, -10, 10), encoded(random.uniform(-5, 5, 300))],
        1.3 * 4483,
    ),
}


# SPU takes a second to compile each kernel, so only the main ones are in the quick run.
QUICK = ("divide", "sqrt", "log", "exp", "expm1", "pow")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FUNCTIONS]
)
def test_right_over_the_whole_ring(spu, random, name):
    function, reference, draw, most_bytes = FUNCTIONS[name]
    operands = draw(random)
    assert_close(run(spu, function, *operands), reference(*doubles(*operands)))
    assert spu.cost.bytes <= most_bytes * operands[0].size


def assert_same_as_jax(spu, cases, relative=1e-3, absolute=UNITS * ULP):
    """Runs all cases as one program. Each is a function and its operands, and is compared with plain JAX in doubles."""
    operands = {name: [encoded(x) for x in case[1:]] for name, case in cases.items()}

    def everything(operands):
        return {name: case[0](*operands[name]) for name, case in cases.items()}

    got = run(spu, everything, operands)
    with jax.experimental.enable_x64():
        wanted = jax.jit(everything)(jax.tree.map(np.float64, operands))
    for name in cases:
        np.testing.assert_allclose(got[name], wanted[name], rtol=relative, atol=absolute, err_msg=name)


@pytest.mark.slow
def test_ends_of_the_domains(spu):
    cases = {
        "exp of a mask": (lambda x: (jnp.exp(x), 10**x), [-1e9, -1e13, -600, 0]),
        "times a reciprocal": (lambda x, b: x * (1 / b), [[3e5, 2], [-1e6, 7]], [1e5]),
        "expm1 of a mask": (jnp.expm1, [-1e9, -1e13, -600, 0]),
        "powers of 0 and of negatives": (jnp.power, [0, 0, 0, -2, -2, -1.5, 5], [0, 0.1, 2, 3, -2, 0, 0]),
        "0 over 0 plus an epsilon": (lambda a, b: a / (b + 1e-8), [0, 3, 2, 1, 5e6], [0, 0, -3e7, 1e-5, 4]),
        "log with an epsilon": (lambda x: jnp.log(x + 1e-6), [0, 1e-5, 1, 1e9]),
        "log of a clipped 0": (lambda x: jnp.log(jnp.clip(x, 1e-7, 1)), [0, -3, 0.5]),
        "rsqrt with an epsilon": (lambda x: lax.rsqrt(x + 1e-5), [0, 1e-5, 1e6]),
        "scaled rsqrt": (lambda x, v: x * lax.rsqrt(v)[:, None], [[9e3, 1], [4e5, -1e6]], [2.25e8, 1e12]),
        "gradient of a quotient": (jax.grad(lambda b, a: (a / b).sum()), [3e3, -0.01], [6e6, 0.5]),
    }
    assert_same_as_jax(spu, cases)


def test_large_and_small_values_in_everyday_calls(spu):
    def calls(x):
        return x[0] / x[1], jnp.linalg.norm(x[2:4]), jnp.exp2(x[4]), *jax.value_and_grad(loss)(x[5])

    def loss(logit):
        return -jnp.log(nn.sigmoid(logit))

    got = run(spu, calls, np.float32([6e5, 3e5, 300, 400, 14, -8]))
    np.testing.assert_allclose(got, [2, 500, 16384, 8, -1], rtol=1e-3)


def test_sine_and_cosine(spu, random):
    x = encoded(np.concatenate([np.linspace(-7, 7, 701), magnitudes(random, high=29, size=1300, signed=True)]))
    got = run(spu, lambda x: (jnp.sin(x), jnp.cos(x)), x)
    np.testing.assert_allclose(got, [np.sin(x.astype(float)), np.cos(x.astype(float))], rtol=0, atol=1e-3)
    assert spu.cost.bytes <= 2 * 400 * x.size


@pytest.mark.slow
def test_exact_values_and_saturation(spu):
    def values(x):
        return jnp.log(x[0]), jnp.sqrt(x[1]), jnp.minimum(jnp.exp(x[2] * 4), 7), jnp.log(x[3])

    x = encoded([np.ones(50), np.zeros(50), np.geomspace(8, 1e9, 50), 1 - ULP * np.arange(1, 51)])
    log_of_one, root_of_zero, clipped, log_of_probabilities = run(spu, values, x)
    # SPU's truncation of an exact 0 is one unit off once in 2^18 times.
    assert np.median(log_of_one) == np.median(root_of_zero) == 0
    assert np.all(clipped == 7) and np.all(log_of_probabilities <= 0)


@pytest.mark.parametrize("width", [pytest.param(2, marks=pytest.mark.slow), 40])
def test_norms_of_any_size(spu, random, width):
    x = encoded(magnitudes(random, -17, 36, 110)[:, None] * random.normal(size=(110, width)))
    x[0] = 0
    norms, units = run(spu, lambda x: (n := jnp.linalg.norm(x, axis=-1), x / jnp.maximum(n[:, None], 1e-12)), x)
    wanted = np.linalg.norm(x.astype(float), axis=-1)
    assert_close(norms, wanted)
    # Below this, a few units of the norm's own resolution are more than the margin.
    kept = (wanted > 0.05) | (wanted == 0)
    assert_close(units[kept], (x / np.maximum(wanted, 1e-12)[:, None])[kept])


def cosine(a, b):
    return a @ b / (jnp.linalg.norm(a) * jnp.linalg.norm(b))


@pytest.mark.slow
def test_norms_as_people_write_them(spu, random):
    a, b = random.normal(size=(2, 3, 24))
    norms = jax.vmap(jnp.linalg.norm)
    cases = {
        "unit": (lambda x: x / jnp.linalg.norm(x), [9000, 12000]),
        "guarded unit": (lambda e: e / jnp.maximum(jnp.linalg.norm(e), 1e-12), np.full(384, 20)),
        "std": (lambda x: x.std(-1), a * [[1e-3], [1], [1e5]]),
        "cancellation": (lambda x, y: jnp.sqrt(x * x + y), [100, 3], [-9999.996, 7]),
        "cosine": (cosine, a[0] * 1e5, (a[0] + b[0]) * 1e4),
        "cosines": (lambda a, b: a @ b.T / (norms(a)[:, None] * norms(b)), a * 1e4, (a + b) * 1e4),
        "optax's cosine": (lambda a, b: optax.cosine_similarity(a, b, epsilon=1e-8), a * 1e5, a + b),
        "gradient of a norm": (jax.grad(jnp.linalg.norm), [9000, 12000]),
    }
    assert_same_as_jax(spu, cases, relative=1.5e-3, absolute=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "error"), [(optax.rmsprop(1e-2), 1e-3), (optax.adam(1e-2), 2e-2)])
def test_one_step_of_an_optimizer(spu, optimizer, error):
    """Adam keeps 0.1·g, which for g = 0.003 is 79 units of resolution: that alone may be 1.3% off."""
    g = encoded([0.003, -0.003, 0, 0.5, -200])
    wanted = optimizer.update(g, optimizer.init(g))[0]
    assert_close(run(spu, lambda g, state: optimizer.update(g, state)[0], g, optimizer.init(g)), wanted, error)


def test_integer_division_is_exact(spu, random):
    a, b = (np.int32(magnitudes(random, 0, 31, signed=True).clip(-(2**31), 2**31 - 128)) for _ in "ab")
    b[b == 0] = 1
    a[:6], b[:6] = [300_000, 2**31 - 1, -(2**31), -(2**31), 0, 2**31 - 2], [3, 1, 1, -(2**31), -7, 2**31 - 1]
    a[6:100] = a[6:100] // b[6:100] * b[6:100] + random.integers(-1, 2, 94)
    got = run(spu, lambda a, b: (a // b, lax.rem(a, b), a // -3, a % -3), a, b)
    np.testing.assert_array_equal(got, (a // b, np.fmod(a, b), a // -3, a % -3))


@pytest.mark.slow
def test_remainder_of_floats_is_exact(spu, random):
    a, b = magnitudes(random, signed=True), magnitudes(random, high=26, signed=True)
    a[0], b[0] = -900, 1.5
    np.testing.assert_array_equal(run(spu, lax.rem, a, b), np.fmod(a, b))
    assert spu.cost.bytes <= 1.3 * 3388 * a.size


def gradient(function):
    return jax.grad(lambda x: function(x).sum())


LOGITS = [-30, -8, -1, 0, 2, 8, 30]
ROWS = [[-20, 0, 9, 1], [3, 3, -12, 2.5]]


@pytest.mark.slow
def test_logarithms_of_exponentials(spu):
    labels = np.array([[0], [2]])
    functions = {
        "log(sigmoid)": (lambda x: -jnp.log(nn.sigmoid(x)), LOGITS),
        "log(1 - sigmoid)": (lambda x: jnp.log(1 - nn.sigmoid(x)), LOGITS[:-1]),
        "log(sigmoid + epsilon)": (lambda x: jnp.log(nn.sigmoid(x) + 1e-7), LOGITS),
        "log(softplus)": (lambda x: jnp.log(nn.softplus(x)), LOGITS),
        "log(softmax)": (lambda x: jnp.log(nn.softmax(x)) * np.array([1, 0, 0, 0]), ROWS),
        "log(softmax[i])": (lambda x: jnp.log(nn.softmax(x)[:, 0]), ROWS),
        "log(softmax[labels])": (lambda x: jnp.log(jnp.take_along_axis(nn.softmax(x), labels, 1)), ROWS),
        "log(exp)": (lambda x: jnp.log(3 * jnp.exp(x)), LOGITS),
        "logsumexp": (lambda x: nn.logsumexp(x, -1), ROWS),
        "logaddexp": (lambda x: jnp.logaddexp(x[0], x[1]), ROWS),
    }
    gradients = {f"gradient of {name}": (gradient(function), x) for name, (function, x) in functions.items()}
    assert_same_as_jax(spu, functions | gradients, relative=0, absolute=2.5e-3)


@pytest.mark.slow
def test_ratios_of_exponentials(spu):
    cases = {
        "1/sigmoid": (lambda x: 1 / nn.sigmoid(x), LOGITS),
        "exp/exp": (lambda a, b: jnp.exp(a) / jnp.exp(b), [-40, 50, 1], [-42, 45, 3]),
        "over exp": (lambda a, x: a / jnp.exp(x), [0.01, 1e4, 3], [-12, 15, 0]),
        "over softplus": (lambda a, x: a / nn.softplus(x), [0.01, 1e4, 3], [-12, 900, 0]),
        "odds": (lambda x: nn.sigmoid(x) / (1 - nn.sigmoid(x)), LOGITS[1:-1]),
        "softmax with a spare class": (lambda x: (e := jnp.exp(x - x.max())) / (e.sum() + 1), [2, -1, 0.5]),
        "small ratio": (lambda x: jnp.exp(x) / (1 + jnp.exp(x[::-1])), [-3, 0, 1]),
        "masked weights": (lambda x: (e := jnp.exp(x) * (x != -21)) / e.sum(), [-20, -21, -22]),
    }
    assert_same_as_jax(spu, cases, relative=2e-3)


@pytest.mark.slow
def test_logsumexp_with_masks(spu, random):
    x, shown = encoded(random.normal(size=(6, 100)) * [[1], [3], [30], [0], [1e4], [1]]), random.random((6, 100)) < 0.7

    def variants(x, shown):
        hidden = jnp.where(shown, x, -jnp.inf)
        return nn.logsumexp(x, -1, where=shown), jnp.log(jnp.exp(hidden).sum(-1)), jnp.logaddexp(hidden[0], x[1])

    by_argument, by_hand, pairs = run(spu, variants, x, shown)
    hidden = np.where(shown, x.astype(float), -np.inf)
    for got in by_argument, by_hand:
        np.testing.assert_allclose(got, special.logsumexp(hidden, -1), rtol=1e-7, atol=1e-3)
    np.testing.assert_allclose(pairs, np.logaddexp(hidden[0], x[1]), atol=1e-3)
    run(spu, lambda x: nn.logsumexp(x, -1), x)
    assert spu.cost.bytes <= 1.3 * ((172 + 444) * x.size + 2524 * len(x))


def test_log_probabilities_are_never_positive(spu, random):
    x = encoded(random.normal(size=(40, 5)) + np.linspace(0, 60, 40)[:, None] * np.eye(5)[0])

    def logs(x):
        return nn.log_softmax(x), jnp.log(nn.softmax(x)), x - nn.logsumexp(x, -1, keepdims=True), jnp.log(nn.sigmoid(x))

    assert np.max(run(spu, logs, x)) <= 0


def test_ranking_keeps_the_order(spu):
    x = encoded([[9, 11, 10, -3, 10.5], [-12, -11, -14, -11.5, 3], [1e-4, 2e-4, 0, -1e-4, 3e-4]])

    def ranks(x):
        indices = [lax.top_k(y, 3)[1] for y in (nn.sigmoid(x), jnp.tanh(x / 2), nn.softmax(x))]
        return indices, nn.sigmoid(x).argmax(-1), nn.softmax(x.T, 0).argmin(0), nn.sigmoid(x) > 0.5

    (indices, best, worst, accepted), values = run(spu, lambda x: (ranks(x), lax.top_k(nn.softmax(x), 2)[0]), x)
    np.testing.assert_array_equal(indices, [np.argsort(-x)[:, :3]] * 3)
    np.testing.assert_array_equal([best, worst], [x.argmax(-1), x.argmin(-1)])
    np.testing.assert_array_equal(accepted, x > 0)
    np.testing.assert_allclose(values, lax.top_k(nn.softmax(x), 2)[0], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [("aby3", 128, 26), ("aby3", 64, 22), ("aby3", 64, 16), ("semi2k", 64, 18), ("cheetah", 64, 18)],
    ids=str,
)
def test_other_rings_and_protocols(other_spu, random, settings):
    _, ring_bits, fraction_bits = settings
    ulp, top = 2.0**-fraction_bits, min(44, ring_bits - 2 - fraction_bits)
    a, b = encoded(2.0 ** random.uniform(1 - fraction_bits, top, (2, 100)) * [[-1], [1]], ulp)
    x = encoded(np.linspace(-13, 24, 100), ulp)
    rows = encoded(2.0 ** random.uniform(-10, top - 8, (100, 1)) * random.normal(size=(100, 2)), ulp)
    i, j = random.integers(1, 2 ** random.integers(2, 32, (2, 100))).astype(np.int32)

    def functions(a, b, x, rows, i, j):
        return a / b, jnp.log(b), jnp.exp(x), jnp.linalg.norm(rows, axis=-1), lax.div(i, j)

    *got, quotients = run(other_spu(*settings), functions, a, b, x, rows, i, j)
    a, b, x, rows = doubles(a, b, x, rows)
    for each, wanted in zip(got, [a / b, np.log(b), np.exp(x), np.linalg.norm(rows, axis=-1)], strict=True):
        # Rounding grows with the resolution, and the polynomials do not improve below the default one.
        assert_close(each, wanted, 1e-3 * max(ulp / ULP, 1), ulp=max(ulp, ULP), limit=0.9 * 2.0**top)
    np.testing.assert_array_equal(quotients, i // j)


# Name: ours, JAX's, and the number of operands.
PUBLIC = {
    "exp": (activations.exp, jnp.exp, 1),
    "expm1": (activations.expm1, jnp.expm1, 1),
    "log": (activations.log, jnp.log, 1),
    "log1p": (activations.log1p, jnp.log1p, 1),
    "sqrt": (activations.sqrt, jnp.sqrt, 1),
    "rsqrt": (activations.rsqrt, lax.rsqrt, 1),
    "reciprocal": (activations.reciprocal, jnp.reciprocal, 1),
    "divide": (activations.divide, jnp.divide, 2),
    "logaddexp": (activations.logaddexp, jnp.logaddexp, 2),
    "logsumexp": (lambda x: activations.logsumexp(x, 0, where=x > 0.6), lambda x: nn.logsumexp(x, 0, where=x > 0.6), 1),
    "norm": (lambda x: layers.norm(x, 0, keepdims=True), lambda x: jnp.linalg.norm(x, axis=0, keepdims=True), 1),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_functions_under_transformations(random, name):
    ours, theirs, count = PUBLIC[name]
    operands = [random.uniform(0.5, 4, shape).astype(np.float32) for shape in [(2, 3, 4), (2, 4)][:count]]

    def value_and_gradients(function):
        return jax.vmap(jax.value_and_grad(lambda *xs: function(*xs).sum(), range(count)))

    for got, wanted in zip(*(jax.tree.leaves(value_and_gradients(f)(*operands)) for f in (ours, theirs)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=3e-3)
    assert ours(*(x[0].astype(np.float16) for x in operands)).dtype == np.float16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: activations.divide(np.ones(3), np.ones(4)), "must broadcast"),
        (lambda: activations.logsumexp(np.ones((2, 0)), -1), "takes 1 to"),
        (lambda: activations.logsumexp(np.ones(3), where=np.ones(4, bool)), "must broadcast"),
        (lambda: layers.norm(np.ones(3), 1), "out of bounds"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        call()
