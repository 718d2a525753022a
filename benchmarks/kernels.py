"""Each kernel beside stock SPU and the published designs, on secret inputs.

python -m benchmarks.kernels
"""

import flax.linen as nn
import jax
import numpy as np

from benchmarks import peers, stock
from mpc_approx import activations, layers
from mpc_approx.policy import published

RANDOM = np.random.default_rng(0)


def cases():
    """A name, the operands, the exact function, and the designs. Cost is per element of the last operand."""
    x = np.linspace(-12, 12, 50_000, dtype=np.float32)
    for name in "gelu", "silu", "sigmoid", "tanh", "softplus", "mish":
        yield name, [x], getattr(jax.nn, name), {"ours": getattr(activations, name), **peers.DESIGNS.get(name, {})}
    yield "gelu, erf form", [x], lambda x: jax.nn.gelu(x, False), {"ours": lambda x: activations.gelu(x, False)}
    yield "erf", [x], jax.lax.erf, {"ours": activations.erf}

    scores, causal = 3 * RANDOM.normal(size=(12, 128, 128)).astype(np.float32), np.tri(128, dtype=bool)
    yield (
        "softmax, rows of 128",
        [scores],
        jax.nn.softmax,
        {"ours": activations.softmax, "PUMA": published.puma_softmax},
    )
    designs = {
        "ours": lambda x: activations.softmax(x, where=causal),
        "PUMA": lambda x: published.puma_softmax(x, causal),
    }
    yield "softmax, causal", [scores], lambda x: jax.nn.softmax(x + np.where(causal, 0, -1e9)), designs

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
    table, ids = RANDOM.normal(size=(50257, 768)).astype(np.float32), np.arange(32, dtype=np.int32) * 999
    designs = {"ours": layers.embed, "one-hot": lambda table, ids: jax.nn.one_hot(ids, len(table)) @ table}
    yield "embed, for each of 32 ids", [table, ids], lambda table, ids: table[ids], designs


def main():
    print("| Kernel | Design | Bytes per element | Messages | Max error |\n|---|---|--:|--:|--:|")
    for name, operands, exact, designs in cases():
        for label, design in (designs | {"stock": exact}).items():
            y, figures = stock.run(
                lambda *given, design=design: design(*given), *operands, invert_before_broadcast=label != "stock"
            )
            error = np.abs(y - exact(*operands)).max()
            print(
                f"| {name} | {label} | {figures['bytes'] / operands[-1].size:,.0f} | "
                f"{figures['messages']:,} | {error:.1e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
