"""Models as users write them, on SPU against exact float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mpc_approx

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 6, 8)).astype(np.float32)
IDS = RANDOM.integers(0, 20, (2, 6)).astype(np.int32)
SEGMENTS = np.array([[1, 1, 1, 2, 2, 2], [1, 1, 2, 2, 2, 3]], np.int32)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.RMSNorm()(x)))), None


class Stacked(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.scan(nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()(x, None)[
            0
        ]


class Packed(nn.Module):
    @nn.compact
    def __call__(self, ids, segments):
        embed = nn.Embed(20, 8)
        x = embed(ids) + jax.nn.one_hot(segments - 2, 20) @ embed.embedding
        mask = nn.combine_masks(nn.make_attention_mask(segments, segments, jnp.equal), nn.make_causal_mask(ids))
        logits = 30 * jnp.tanh(embed.attend(nn.MultiHeadDotProductAttention(2)(x, mask=mask)) * 9 / 30)
        return jnp.take_along_axis(nn.log_softmax(logits), ids[..., None], -1)


class Experts(nn.Module):
    @nn.compact
    def __call__(self, x):
        gates, chosen = jax.lax.top_k(nn.Dense(4)(x), 2)
        outputs = jnp.take_along_axis(nn.DenseGeneral((4, 8))(x), chosen[..., None], -2)
        return (nn.softmax(gates)[..., None] * outputs).sum(-2)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.LSTMCell(4))(jnp.tile(x, (1, 9, 1)))[:, -1]


class Conformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.Dense(8)(nn.swish(nn.Dense(16)(nn.LayerNorm()(x)))) / 2
        x += nn.MultiHeadDotProductAttention(2)(x)
        y = nn.Conv(8, (3,), feature_group_count=8)(nn.glu(nn.Conv(16, (1,))(x)))
        return x + nn.swish(nn.GroupNorm(2)(nn.BatchNorm(use_running_average=True)(y)))


@pytest.mark.parametrize(
    ("module", "inputs", "replaced"),
    [
        (Stacked(), (X,), {"rms_norm": 3, "gelu": 3}),
        (
            Packed(),
            (IDS, SEGMENTS),
            {"embed": 1, "one_hot": 1, "softmax": 1, "soft_cap": 1, "log_softmax": 1, "take_along_axis": 1},
        ),
        (Experts(), (X,), {"top_k": 1, "take_along_axis": 1, "softmax": 1}),
        (Recurrent(), (X,), {"sigmoid": 3, "tanh": 2}),
        (Conformer(), (X,), {"layer_norm": 1, "silu": 2, "softmax": 1, "sigmoid": 1, "rsqrt": 1}),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_linen(spu, module, inputs, replaced):
    weights = module.init(jax.random.PRNGKey(0), *inputs)
    prepared = mpc_approx.prepare(module.apply, weights, *inputs)
    np.testing.assert_allclose(spu(prepared.run, prepared.weights, *inputs), module.apply(weights, *inputs), atol=0.015)
    assert (prepared.counts, prepared.remaining) == (replaced, {})


def test_nnx(spu):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.norm, self.linear = (
                nnx.Embed(20, 8, rngs=rngs),
                nnx.LayerNorm(8, rngs=rngs),
                nnx.Linear(8, 5, rngs=rngs),
            )

        def __call__(self, ids):
            return nnx.softmax(self.linear(nnx.gelu(self.norm(self.embed(ids)))))

    model = Model(nnx.Rngs(0))
    structure, state = nnx.split(model)
    forward = mpc_approx.approximate()(lambda state, ids: nnx.merge(structure, state)(ids))
    np.testing.assert_allclose(spu(forward, state, IDS), model(IDS), atol=3e-3)
    assert forward.counts == {"embed": 1, "layer_norm": 1, "gelu": 1, "softmax": 1}


@pytest.mark.parametrize(
    ("function", "replaced"),
    [
        (lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.044715 * jnp.power(x, 3.0)))), {"gelu": 1}),
        (lambda x: x * (1 + jax.lax.erf(x / np.sqrt(2))) / 2, {"gelu": 1}),
        (lambda x: x * jax.nn.sigmoid(1.702 * x), {"quick_gelu": 1}),
        (lambda x: x / (1 + jnp.exp(-x)), {"silu": 1}),
        (lambda x: x * jnp.tanh(jax.nn.softplus(x)), {"mish": 1}),
        (lambda x: jnp.clip(jax.nn.gelu(x), -1, 1), {"gelu": 1}),
        (lambda x: x * jax.nn.sigmoid(1.6 * x), {"sigmoid": 1}),
        (lambda x: (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-6), {"layer_norm": 1}),
        (lambda x: jax.nn.standardize(x, 1), {"layer_norm": 1}),
        (lambda x: x[0] * x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6), {"rms_norm": 1}),
        (lambda x: x[0, :, :6] / jnp.sqrt(jnp.mean(x[0, :, :6] ** 2, -1) + 1e-6), {"norm": 1, "divide": 1}),
        (lambda x: (e := jnp.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True), {"softmax": 1}),
        (lambda x: x.argmin(1), {"argmax": 1}),
    ],
)
def test_hand_written_functions_are_recognised_and_lookalikes_are_not(function, replaced):
    patched = mpc_approx.approximate()(function)
    np.testing.assert_allclose(patched(X), function(X), atol=4e-3)
    assert patched.counts == replaced


def test_an_epsilon_is_not_absorbed():
    assert mpc_approx.approximate()(lambda x: jax.nn.softplus(x) + 1e-4)(X - 50).min() == pytest.approx(1e-4)


def test_what_is_left_is_reported():
    patched = mpc_approx.approximate()(lambda x: jnp.arctan(jax.nn.sigmoid(x)) / jnp.sort(x))
    patched(X)
    assert patched.remaining == {"atan": 1, "sort": 1}
