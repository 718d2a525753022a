"""Each kernel beside stock SPU and the published approximations, on secret inputs.

python -m benchmarks.kernels [layers | numerics]
"""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import mpc_approx
from benchmarks import peers, stock
from mpc_approx import activations, layers
from mpc_approx.policy import published

RANDOM = np.random.default_rng(0)


def layer_cases():
    """A name, the operands, the exact function, and the versions. Cost is per element of the last operand."""
    x = np.linspace(-12, 12, 50_000, dtype=np.float32)
    for name in "gelu", "silu", "sigmoid", "tanh", "softplus", "mish", "elu", "log_sigmoid":
        yield (
            name,
            [x],
            getattr(jax.nn, name),
            {"ours": getattr(activations, name), **peers.APPROXIMATIONS.get(name, {})},
        )
    yield "gelu, erf form", [x], lambda x: jax.nn.gelu(x, False), {"ours": lambda x: activations.gelu(x, False)}
    yield "erf", [x], jax.lax.erf, {"ours": activations.erf}

    scores, causal = 3 * RANDOM.normal(size=(12, 128, 128)).astype(np.float32), np.tri(128, dtype=bool)
    yield (
        "softmax, rows of 128",
        [scores],
        jax.nn.softmax,
        {"ours": activations.softmax, "PUMA": published.puma_softmax},
    )
    versions = {
        "ours": lambda x: activations.softmax(x, where=causal),
        "PUMA": lambda x: published.puma_softmax(x, causal),
    }
    yield "softmax, causal", [scores], lambda x: jax.nn.softmax(x + np.where(causal, 0, -1e9)), versions

    def layer_norm(scale, x):
        return nn.LayerNorm(1e-5, use_bias=False).apply({"params": {"scale": scale}}, x)

    for label, deviations in ("deviation 1", 1), ("deviations 0.03 to 1,000", np.geomspace(0.03, 1000, 128)[:, None]):
        rows = (RANDOM.normal(size=(128, 768)) * deviations).astype(np.float32)
        yield (
            f"layer_norm, {label}",
            [np.ones(768, np.float32), rows],
            layer_norm,
            {"ours": lambda s, x: layers.layer_norm(x, s)},
        )

    logits = RANDOM.normal(size=50257).astype(np.float32)
    yield "argmax of 50,257", [logits], lambda x: x.argmax(), {"ours": layers.argmax}
    yield "top 5 of 50,257", [logits], lambda x: jax.lax.top_k(x, 5)[0], {"ours": lambda x: layers.top_k(x, 5)[0]}
    yield (
        "top 100 of 1,000",
        [logits[:1000]],
        lambda x: jax.lax.top_k(x, 100)[0],
        {"ours": lambda x: layers.top_k(x, 100)[0]},
    )
    table, ids = RANDOM.normal(size=(50257, 768)).astype(np.float32), np.arange(32, dtype=np.int32) * 999
    versions = {"ours": layers.embed, "one-hot": lambda table, ids: jax.nn.one_hot(ids, len(table)) @ table}
    yield "embed, for each of 32 ids", [table, ids], lambda table, ids: table[ids], versions


def numerical_cases():
    """A name, the operands, and a function that `approximate()` rewrites. Cost is per element of the first operand."""

    def spread(low, high, shape=2000):
        """Magnitudes from 2^low to 2^high, which the format holds exactly."""
        return (np.ceil(2.0 ** RANDOM.uniform(low + 18, high + 18, shape)) / 2**18).astype(np.float32)

    def grid(low, high, shape=2000):
        return (np.round(RANDOM.uniform(low, high, shape) * 2**12) / 2**12).astype(np.float32)

    positive, signed = spread(-18, 44), spread(-18, 44) * RANDOM.choice([-1, 1], 2000).astype(np.float32)
    yield "a / b", [signed, positive], jnp.divide
    yield "1 / x", [signed], lambda x: 1 / x
    for function in jnp.sqrt, jax.lax.rsqrt, jnp.log, jnp.log1p:
        yield function.__name__, [positive], function
    for function in jnp.exp, jnp.exp2, jnp.expm1:
        yield function.__name__, [grid(-20, 30)], function
    yield "sin", [spread(-4, 20)], jnp.sin
    yield "x ** y", [spread(-10, 10), grid(-4, 4)], jnp.power
    yield "x ** -2", [signed], lambda x: x**-2
    for width in 2, 384:
        rows = spread(-10, 30, (100, 1)) * grid(-1, 1, (100, width))
        yield f"norm, rows of {width}", [np.round(rows * 2**18) / 2**18], lambda x: jnp.linalg.norm(x, axis=-1)
    yield "x / norm(x), rows of 384", [np.round(rows * 2**6)], lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True)
    yield "logsumexp, rows of 128", [grid(-9, 9, (16, 128))], lambda x: jax.nn.logsumexp(x, -1)
    yield "integer a // b", [spread(0, 30).astype(np.int32) for _ in "ab"], jnp.floor_divide
    yield "float a % b", [signed, spread(-18, 26)], jax.lax.rem


def compare_numerics():
    """Errors are relative, but to no less than 0.02, where 1e-3 is five units of resolution."""
    print("| Function | Bytes per element | Stock | Messages | Stock | Max error | Stock |\n|---|" + "--:|" * 6)
    for name, operands, function in numerical_cases():
        with jax.experimental.enable_x64():
            exact = np.asarray(function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in operands)))
        fits, columns = np.abs(exact) < 0.9 * 2**44, []
        for version in mpc_approx.approximate()(function), function:
            y, figures = stock.run(lambda *given, version=version: version(*given), *operands)
            error = (np.abs(y - exact) / np.maximum(np.abs(exact), 0.02))[fits].max()
            columns.append([f"{figures['bytes'] / operands[0].size:,.0f}", f"{figures['messages']:,}", f"{error:.1e}"])
        print(f"| {name} |", *(f"{ours} | {theirs} |" for ours, theirs in zip(*columns, strict=True)), flush=True)


def compare_layers():
    print("| Kernel | Version | Bytes per element | Messages | Max error |\n|---|---|--:|--:|--:|")
    for name, operands, exact, versions in layer_cases():
        for label, version in (versions | {"stock": exact}).items():
            y, figures = stock.run(
                lambda *given, version=version: version(*given), *operands, invert_before_broadcast=label != "stock"
            )
            error = np.abs(y - exact(*operands)).max()
            print(
                f"| {name} | {label} | {figures['bytes'] / operands[-1].size:,.0f} | "
                f"{figures['messages']:,} | {error:.1e} |",
                flush=True,
            )


if __name__ == "__main__":
    for table in sys.argv[1:] or ["layers", "numerics"]:
        {"layers": compare_layers, "numerics": compare_numerics}[table]()
