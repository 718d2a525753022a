"""The steps that random programs are made of: ordinary JAX, the patterns that we rewrite, and near-misses of them.

A step takes a `Draw`, chooses its constants, weights and further inputs, and returns `function(x, arrays)`. `STEPS`
keep the shape of the matrix x, so any may follow any other. `ENDINGS` may return anything.
"""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from program_allowance import whole

STEPS, ENDINGS = {}, {}
MASKS = (-np.inf, float(np.finfo(np.float32).min), -1e9, -1e30, -65504.0, -1e4)
# The errors that the default preset states, and the largest entries whose squares a norm can sum.
ACTIVATION, SOFTMAX, NORM = (
    {"absolute": 2.6e-3},
    {"absolute": 1e-3, "relative": 1e-3},
    {"relative": 1e-3, "limit": 2**16},
)


def step(function):
    STEPS[function.__name__] = function
    return function


def ending(function):
    ENDINGS[function.__name__] = function
    return function


def elementwise(table, wrap=lambda function: function):
    for name, function in table.items():
        STEPS[name] = lambda draw, function=function: lambda x, _: wrap(function)(x)


def last(reduce, x):
    return reduce(x, axis=-1, keepdims=True)


def tanh_gelu(x, cubic=0.044715, half=0.5):
    return half * x * (1 + jnp.tanh(0.7978845608 * (x + cubic * x**3)))


elementwise(
    {
        "gelu": lambda x: nn.gelu(x),
        "gelu_erf": lambda x: nn.gelu(x, approximate=False),
        "gelu_by_hand": tanh_gelu,
        "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
        "silu": nn.silu,
        "silu_by_hand": lambda x: x * nn.sigmoid(x),
        "sigmoid": nn.sigmoid,
        "tanh": jnp.tanh,
        "softplus": nn.softplus,
        "mish": lambda x: x * jnp.tanh(nn.softplus(x)),
        "erf": lax.erf,
        "elu": nn.elu,
        "selu": nn.selu,
        "celu": lambda x: nn.celu(x, 0.5),
        "log_sigmoid": nn.log_sigmoid,
        "log_of_sigmoid": lambda x: jnp.log(nn.sigmoid(jnp.clip(x, -11, 30))),
    },
    lambda function: whole(function, **ACTIVATION),
)
elementwise(
    {
        # Near-misses of activations.
        "gelu_other_cubic": lambda x: tanh_gelu(x, cubic=0.1),
        "gelu_other_half": lambda x: tanh_gelu(x, half=0.55),
        "silu_shifted": lambda x: x * nn.sigmoid(x + 0.3),
        "tanh_dead_zone": lambda x: jnp.where(jnp.abs(x) < 0.2, 0, jnp.tanh(x)),
        "tanh_far_jump": lambda x: jnp.where(x > 40, 0, jnp.tanh(x)),
        "sigmoid_by_hand": lambda x: 1 / (1 + jnp.exp(-jnp.clip(x, -12, 60))),
        "soft_cap": lambda x: 30 * jnp.tanh(x / 30),
        # Its value is SiLU's, so it has SiLU's stated error.
        "gate_without_gradient": whole(lambda x: nn.sigmoid(x) * lax.stop_gradient(x), **ACTIVATION),
        "straight_through": lambda x: x + lax.stop_gradient(jnp.round(x) - x),
        # Plain arithmetic.
        "relu": nn.relu,
        "leaky_relu": nn.leaky_relu,
        "hard_swish": nn.hard_swish,
        "soft_sign": nn.soft_sign,
        "square": jnp.square,
        "cube": lambda x: x**3,
        "sqrt": lambda x: jnp.sqrt(jnp.abs(x) + 1e-3),
        "rsqrt": lambda x: lax.rsqrt(jnp.abs(x) + 1e-3),
        "reciprocal": lambda x: 1 / jnp.where(x < 0, x - 1e-3, x + 1e-3),
        "inverse_square": lambda x: (jnp.abs(x) + 0.1) ** -2,
        "log": lambda x: jnp.log(jnp.abs(x) + 1e-3),
        "log2": lambda x: jnp.log2(jnp.abs(x) + 0.5),
        "log1p": lambda x: jnp.log1p(jnp.abs(x)),
        "exp": lambda x: jnp.exp(jnp.minimum(x, 12)),
        "exp_of_negative": lambda x: jnp.exp(-jnp.abs(x)),
        "exp2": lambda x: jnp.exp2(jnp.minimum(x, 20)),
        "expm1": lambda x: jnp.expm1(jnp.minimum(x, 10)),
        "logaddexp": lambda x: jnp.logaddexp(x, x[::-1]),
        "sine": lambda x: jnp.sin(x) + jnp.cos(x[::-1]),
        "floor": jnp.floor,
        "round": jnp.round,
        "sign": lambda x: jnp.sign(x) + jnp.ceil(x),
        "cumsum": lambda x: jnp.cumsum(x, -1),
        "sort": lambda x: jnp.sort(x, -1),
        "centre": lambda x: x - last(jnp.mean, x),
        "share_of_sum": lambda x: jnp.abs(x) / (last(jnp.sum, jnp.abs(x)) + 1e-2),
        "min_max_scale": lambda x: (x - last(jnp.min, x)) / (last(jnp.max, x) - last(jnp.min, x) + 1e-2),
        "max_pool": lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3), (1, 1), "SAME"),
        "mean_pool": lambda x: flax.linen.avg_pool(x[..., None], (3,), padding="SAME")[..., 0],
        "roll_and_pad": lambda x: jnp.pad(jnp.roll(x, 1, 0)[:, 1:], ((0, 0), (0, 1)), constant_values=0.5),
    }
)
elementwise(
    {
        "log_where_positive": lambda x: jnp.where(x > 0.01, jnp.log(x), 0),
        "is_masked": lambda x: jnp.isinf(jnp.where(x > 0, x, -np.inf)) * 1.0,
        "finite_part": lambda x: jnp.where(jnp.isfinite(y := jnp.where(x > 0, x, -np.inf)), y, 1),
    },
    lambda function: whole(function, absolute=1e-3),
)


@step
def scale(draw):
    factor = draw.choice(1e-6, 1e-3, 1 / 768, 0.1, 1 / 3, -0.7, 2.0, 3.3, 1000.0)
    return lambda x, _: x * factor


@step
def divide_by_constant(draw):
    divisor = draw.choice(0.07, 3.0, 255.0, 50257.0, 1e6, np.resize(np.float32([3, 5000]), draw.columns))
    return lambda x, _: x / divisor


@step
def divide_by_secret(draw):
    divisor = draw.secret(draw.floats(draw.shape, draw.magnitude()))
    return lambda x, a: x / a[divisor]


@step
def power(draw):
    exponent = draw.choice(0.3, 1.5, -0.5, -1.0, 2.0, 2.5, 0.0)
    return lambda x, _: (jnp.abs(x) + 0.01) ** exponent


@step
def secret_power(draw):
    exponent = draw.secret(draw.floats(draw.shape, 0.6))
    return lambda x, a: (jnp.abs(x) + 0.01) ** a[exponent]


@step
def float_remainder(draw):
    divisor = draw.choice(1.0, 2.5, 360.0)
    return lambda x, _: x % divisor


@step
def custom_gradient(draw):
    @jax.custom_vjp
    def reversed_gradient(x):
        return jnp.tanh(x)

    reversed_gradient.defvjp(lambda x: (jnp.tanh(x), None), lambda _, change: (-2 * change,))
    return lambda x, _: reversed_gradient(x)


# Weights.


@step
def dense(draw):
    w, b = draw.matrix(), draw.weight(draw.floats(draw.columns, 1))
    return lambda x, a: x @ a[w] + a[b]


@step
def dense_activation(draw):
    w, activation = draw.matrix(), whole(draw.choice(lambda x: nn.gelu(x), nn.silu, jnp.tanh), **ACTIVATION)
    return lambda x, a: activation(x @ a[w])


@step
def integer_weights(draw):
    dtype = draw.choice(np.int8, np.uint8, np.int32, np.bool_)
    w = draw.weight(draw.integers(0 if dtype in (np.uint8, np.bool_) else -3, 4, draw.square).astype(dtype))
    activation = draw.choice(whole(lambda x: nn.gelu(x), **ACTIVATION), lambda x: x)
    return lambda x, a: activation(x @ a[w])


@step
def quantized_dense(draw):
    w = draw.weight(draw.integers(-127, 128, draw.square).astype(np.int8))
    scales = draw.weight(draw.floats(draw.columns, 0.01))
    return lambda x, a: x @ (a[w] * a[scales])


@step
def half_weights(draw):
    w = draw.weight(draw.floats(draw.square, 0.5).astype(draw.choice(np.float16, jnp.bfloat16)))
    return lambda x, a: x @ a[w].astype(np.float32)


@step
def number_as_weight(draw):
    gain = draw.weight(float(np.float32(draw.random.uniform(0.1, 3))))
    return lambda x, a: x * a[gain] + a[gain]


@step
def function_of_weights(draw):
    w = draw.weight(draw.floats(draw.columns, 2))
    function = draw.choice(jnp.exp, whole(nn.softplus, **ACTIVATION), whole(lambda w: nn.softmax(w), **SOFTMAX))
    return lambda x, a: x * function(a[w])


@step
def loops_over_weights(draw):
    w = draw.weight(draw.floats(draw.columns, 1))

    def smoothed(w, rate):
        return lax.scan(lambda mean, _: (mean * rate + w * (1 - rate), None), 0 * w, None, length=50)[0]

    return lambda x, a: x * smoothed(a[w], 0.5) + smoothed(a[w], 0.99)


@step
def stacked_layers(draw):
    w = draw.weight(draw.floats((4, *draw.square), 0.3))
    activation = whole(lambda x: nn.gelu(x), **ACTIVATION)
    return lambda x, a: lax.scan(lambda h, w: (h + activation(h @ w), None), x, a[w])[0]


@step
def convolution(draw):
    w = draw.weight(draw.floats((1, 1, 3, 3), 0.5))
    return lambda x, a: lax.conv(x[None, None], a[w], (1, 1), "SAME")[0, 0]


@step
def batch_norm(draw):
    mean, gain = (draw.weight(draw.floats(draw.columns, 1)) for _ in range(2))
    variance = draw.weight(np.abs(draw.floats(draw.columns, draw.choice(1e-3, 1, 1e3, 1e6))))
    return lambda x, a: (x - a[mean]) * (lax.rsqrt(a[variance] + 1e-5) * a[gain])


# Norms, and near-misses of them.


@step
def flax_norm(draw):
    layer = draw.choice(flax.linen.LayerNorm, flax.linen.RMSNorm)(epsilon=draw.choice(1e-6, 1e-5, 1e-2))
    gain, bias, w = draw.weight(draw.floats(draw.columns, 1)), draw.weight(draw.floats(draw.columns, 1)), draw.matrix()
    projects = draw.choice(False, True)

    def function(x, a):
        y = whole(lambda x: layer.apply({"params": {"scale": a[gain], "bias": a[bias]}}, x), 2e-3, **NORM)(x)
        return y @ a[w] if projects else y

    return function


def _rms(x):
    return jnp.sqrt(last(jnp.mean, x * x) + 1e-5)


elementwise(
    {
        "layer_norm_by_hand": lambda x: (x - last(jnp.mean, x)) / jnp.sqrt(last(jnp.var, x) + 1e-5),
        "rms_norm_by_hand": lambda x: x * lax.rsqrt(last(jnp.mean, x**2) + 1e-6),
        "unit_rows": lambda x: x / jnp.maximum(last(jnp.linalg.norm, x), 1e-12),
        "row_lengths": lambda x: jnp.broadcast_to(last(jnp.linalg.norm, x), x.shape),
    },
    lambda function: whole(function, **NORM),
)
elementwise(
    {
        "norm_unbiased": lambda x: (x - last(jnp.mean, x)) / (jnp.std(x, -1, keepdims=True, ddof=1) + 0.01),
        "norm_uncentred": lambda x: x / jnp.sqrt(last(jnp.var, x) + 1e-2),
        "norm_of_other_rows": lambda x: x / _rms(x[::-1]),
        "norm_of_columns": lambda x: x / _rms(x.T).T,
        "norm_by_sum": lambda x: x * lax.rsqrt(last(jnp.sum, x * x) + 0.5),
        "standardize": lambda x: nn.standardize(x, epsilon=1e-2),
    }
)


# Softmax and masks.


@step
def softmax(draw):
    axis, temperature = draw.choice(-1, -1, 0, None), draw.choice(1.0, 1.0, 0.07, 0.7, 8.0, 100.0, -1.0)
    return lambda x, _: whole(lambda x: nn.softmax(x / temperature, axis), **SOFTMAX)(x)


@step
def log_softmax(draw):
    function = draw.choice(
        nn.log_softmax,
        lambda x: x - last(nn.logsumexp, x),
        lambda x: jnp.log(nn.softmax(jnp.clip(x, -5, 5))),
        lambda x: nn.log_softmax(x / 0.7, 0),
    )
    return lambda x, _: whole(function, absolute=3e-3)(x)


@step
def softmax_by_hand(draw):
    near_miss = draw.choice("none", "extra term", "other axis", "other maximum", "squared")

    def function(x):
        exps = jnp.exp(x - (jnp.max(x) if near_miss == "other maximum" else last(jnp.max, x)))
        if near_miss == "other axis":
            return exps / (exps.sum(0, keepdims=True) + 0.1)
        total = last(jnp.sum, exps * exps if near_miss == "squared" else exps)
        return exps / (total + 1 if near_miss in ("extra term", "other maximum") else total)

    return lambda x, _: whole(function, **SOFTMAX)(x)


def _masking(draw):
    """One of the ways in which people mask scores, as `function(x, arrays)`. Each row keeps its first entry."""
    shown = draw.random.random(draw.shape) < 0.6
    shown[:, 0] = True
    fill, form = draw.choice(*MASKS), draw.choice("where", "add", "multiply", "set", "twice", "input")
    finite = fill if np.isfinite(fill) else -1e9
    secret = draw.choice(None, draw.secret(shown), draw.secret(shown.astype(np.int32)))
    given = draw.secret(np.where(shown, 0, fill).astype(np.float32)) if form == "input" else None

    def masked(x, a):
        mask = shown if secret is None else a[secret]
        if form == "input":
            return x + a[given]
        if form == "where":
            return jnp.where(mask, x, fill)
        if form == "multiply":
            return x + (1.0 - mask) * finite
        if form == "set":
            return x.at[:, 3].set(fill)
        causal = jnp.where(jnp.tri(*x.shape, dtype=bool), 0, fill) if form == "twice" else 0
        return x + jnp.where(mask, 0, fill) + causal

    return masked


@step
def masked_softmax(draw):
    masked, temperature = _masking(draw), draw.choice(1.0, 1.0, 0.7, 0.05, 8.0)
    return lambda x, a: whole(lambda x: nn.softmax(masked(x, a) / temperature), **SOFTMAX)(x)


@step
def masked_reduction(draw):
    masked = _masking(draw)
    reduce = draw.choice(
        lambda x: last(jnp.max, x),
        lambda x: last(nn.logsumexp, x),
        lambda x: last(nn.logsumexp, x / 0.7),
        lambda x: nn.log_softmax(x * 2)[:, :1],
        lambda x: last(jnp.argmax, x / 0.7) * 1.0,
        lambda x: lax.top_k(x * 1.5, 1)[0],
        lambda x: last(jnp.sum, x > -5e3) * 1.0,
    )
    return lambda x, a: x - whole(lambda x: reduce(masked(x, a)), absolute=3e-3)(x)


@step
def softmax_where(draw):
    shown = draw.secret((draw.random.random(draw.shape) < 0.6) | (np.arange(draw.columns) == 1))
    return lambda x, a: whole(lambda x: nn.softmax(x, where=a[shown], **draw.initial), **SOFTMAX)(x)


@step
def large_bias(draw):
    bias = np.resize(np.float32(draw.choice([-9999, -10000], [-20000, -20001], [0, -10000], [3e4, 30001])), draw.shape)
    return lambda x, _: whole(lambda x: nn.softmax(x + bias), **SOFTMAX)(x)


@step
def attention(draw):
    query, value, fill = draw.matrix(), draw.matrix(), draw.choice(*MASKS)
    weigh = whole(lambda s: nn.softmax(jnp.where(jnp.tri(draw.rows, dtype=bool), s, fill)), **SOFTMAX)
    return lambda x, a: weigh((x @ a[query]) @ x.T / np.sqrt(draw.columns)) @ (x @ a[value])


# Indices.


def _indices(draw, size, shape):
    """Secret or constant indices, some of them negative or out of range, as `function(arrays)`."""
    values = draw.integers(-size - 2, size + 2, shape)
    if draw.choice(True, False, False):
        return lambda _: jnp.clip(jnp.arange(values.size).reshape(shape) * 3 - 4, -size - 2, size + 1)
    name = draw.secret(values)
    return lambda a: a[name]


@step
def embed(draw):
    size = draw.choice(2, 7, 40)
    table, ids = draw.weight(draw.floats((size, draw.columns), 1)), _indices(draw, size, (draw.rows,))
    read = draw.choice(
        lambda t, i: t[i],
        lambda t, i: jnp.take(t, i, 0, mode="clip"),
        lambda t, i: jnp.take(t, i, 0, mode="wrap"),
        lambda t, i: jnp.take(t, i, 0, mode="fill", fill_value=0),
        lambda t, i: t.at[i].get(mode="fill", fill_value=-2.5),
        lambda t, i: nn.one_hot(i, len(t)) @ t,
    )
    return lambda x, a: x + read(jnp.asarray(a[table]), ids(a))


@step
def take_along(draw):
    axis = draw.choice(0, 1)
    indices, mode = _indices(draw, draw.shape[axis], draw.shape), draw.choice("clip", "fill", None)

    def function(x, a):
        if mode == "fill":  # Older versions of JAX have no `fill_value` here.
            return x.at[jnp.arange(draw.rows)[:, None], indices(a)].get(mode="fill", fill_value=0)
        return jnp.take_along_axis(x, indices(a) if mode else indices(a) % draw.shape[axis], axis, mode)

    return function


@step
def scatter(draw):
    indices, mode = _indices(draw, draw.columns, (3,)), draw.choice(None, "drop", "clip")
    method = draw.choice("add", "add", "max", "min", "set")

    def function(x, a):
        places = indices(a)[:1] if method == "set" else indices(a)  # JAX leaves open which of two writes wins.
        return getattr(x.at[:, places], method)(x[:, : len(places)] * 2, mode=mode)

    return function


@step
def dynamic_slices(draw):
    source, target = (_indices(draw, draw.columns, ()) for _ in range(2))
    return lambda x, a: lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(x, source(a), 2, 1), target(a), 1)


@step
def read_at_maximum(draw):
    return lambda x, _: x - jnp.take_along_axis(x[::-1], last(jnp.argmax, x), -1)


@step
def keep_top(draw):
    k = draw.choice(1, 2, 4)
    return lambda x, _: jnp.where(x >= lax.top_k(x, k)[0][:, -1:], x, 0)


# Integers and random numbers.


@step
def through_integers(draw):
    dtype = draw.choice(np.int32, np.int8, np.uint8)
    low, high = max(np.iinfo(dtype).min, -(10**6)), min(np.iinfo(dtype).max, 10**6)
    return lambda x, _: jnp.clip(x, low, high).astype(dtype).astype(np.float32)


@step
def narrow_sum(draw):
    dtype = draw.choice(np.int8, np.uint8)
    pixels = draw.secret(draw.integers(0, 128, draw.shape).astype(dtype))
    combine = draw.choice(lambda a, b: a + b, lambda a, b: a - b, jnp.maximum)
    return lambda x, a: x + combine(a[pixels], a[pixels][::-1]) / 255


@step
def noise(draw):
    seed = int(draw.integers(0, 100, ()))
    sample = draw.choice(jax.random.normal, jax.random.uniform, jax.random.gumbel)
    return lambda x, _: x + sample(jax.random.key(seed), x.shape)


@step
def dropout(draw):
    layer = flax.linen.Dropout(0.25, deterministic=False)
    return lambda x, _: layer.apply({}, x, rngs={"dropout": jax.random.PRNGKey(3)})


# Endings.


@ending
def identity(draw):
    return lambda x, _: x


@ending
def several(draw):
    return lambda x, _: {"last": x[-1], "mean": x.mean(), "positive": x > 0}


@ending
def ranking(draw):
    rank = draw.choice(
        lambda x: x.argmax(-1), lambda x: x.argmin(0), lambda x: lax.top_k(x, 3), lambda x: jnp.argsort(x, -1)
    )
    return lambda x, _: rank(x)


@ending
def ranking_of_probabilities(draw):
    function = draw.choice(lambda x: nn.softmax(x), nn.log_softmax, nn.sigmoid, jnp.tanh)
    return lambda x, _: whole(function)(x).argmax(-1)


@ending
def masked_scores(draw):
    masked, function = _masking(draw), draw.choice(lambda x: x / 0.7, nn.log_softmax)
    return lambda x, a: whole(lambda x: jnp.maximum(function(masked(x, a)), -50), absolute=3e-3)(x)


@ending
def cross_entropy(draw):
    labels = draw.secret(draw.integers(0, draw.columns, (draw.rows, 1)))
    return lambda x, a: -jnp.take_along_axis(whole(nn.log_softmax, absolute=3e-3)(x), a[labels], -1).mean()


@ending
def binary_cross_entropy(draw):
    labels = draw.secret(draw.random.random(draw.shape) < 0.5)
    log_sigmoid = whole(nn.log_sigmoid, **ACTIVATION)
    return lambda x, a: -jnp.where(a[labels], log_sigmoid(x), log_sigmoid(-x)).mean(-1)


@ending
def cosine(draw):
    def function(x):
        unit = x / last(jnp.linalg.norm, x)
        return unit @ unit.T

    return lambda x, _: whole(function, 2e-3, **NORM)(x)


@ending
def transformer_layer(draw):
    """It is large enough for the narrow circuits, which rest on ranges that follow from the weights."""
    length, fill, attends = 60, draw.choice(*MASKS), draw.choice(False, True)
    positions = draw.weight(draw.floats((length, draw.columns), 1))
    query, key, value = (draw.weight(draw.floats(draw.square, draw.choice(0.3, 1))) for _ in range(3))
    normalize = whole(lambda x: flax.linen.LayerNorm(use_bias=False, use_scale=False).apply({}, x), 2e-3, **NORM)
    activation = whole(draw.choice(lambda x: nn.gelu(x), nn.silu), **ACTIVATION)
    weigh = whole(lambda s: nn.softmax(jnp.where(jnp.tri(length, dtype=bool), s, fill)), **SOFTMAX)

    def function(x, a):
        h = normalize(jnp.tile(x, (length // draw.rows, 1)) + a[positions])
        if attends:
            return h + weigh((h @ a[query]) @ (h @ a[key]).T / 2) @ (h @ a[value])
        return h + activation(h @ a[query]) @ a[value]

    return function


@ending
def optimizer_step(draw):
    history = draw.secret(np.abs(draw.floats(draw.shape, draw.choice(1e-3, 1))))
    return lambda x, a: -1e-2 * x / (jnp.sqrt(0.9 * a[history] + 0.1 * x * x) + 1e-8)


@ending
def integer_arithmetic(draw):
    size = draw.choice(10, 1000, 10**6)
    dividend = draw.secret(draw.integers(-size, size, draw.shape))
    secret = draw.secret(draw.integers(1, draw.choice(4, size), draw.shape) * draw.choice(1, -1))
    constant = draw.choice(None, None, 2, 3, 1000, -7)
    combine = draw.choice(jnp.floor_divide, jnp.remainder, lax.div, lambda a, b: (a >> 2) + (a & 7) * b)
    return lambda x, a: (x, combine(a[dividend], a[secret] if constant is None else np.int32(constant)))
