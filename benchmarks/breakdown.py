"""GPT-2's traffic by operation, from the cost model, beside the floor for each.

    python -m benchmarks.breakdown 7 10

A floor counts only the steps that our method cannot do without on stock SPU, at the same error.
"""

import collections
import sys

import numpy as np

import mpc_approx
from mpc_approx.circuit.cost import Cost
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler.estimate import node_costs
from mpc_approx.inference.decoding import Decoder
from mpc_approx.inference.request import Job


def floors(config, length, tokens):
    """The last layer is needed only at the positions that yield a token, but for its keys and values."""
    width, layers, seen = config.n_embd, config.n_layer, length + tokens - 1
    rows = (layers - 1) * seen + tokens
    scores = config.n_head * ((layers - 1) * sum(range(seen + 1)) + sum(range(length, seen + 1)))
    return {
        "gelu": rows * 4 * width * 408,
        "matmul": 52 * (rows * 10 * width + (seen - tokens) * 2 * width + scores) + 24 * tokens * config.vocab_size,
        "argmax": tokens * config.vocab_size * 164,
        "layer_norm": (2 * rows + seen) * width * 52,
        "softmax": scores * (616 if seen <= 16 else 668),
        "embed": seen * (10_720 + 24 * width),
    }


def main(length, tokens):
    model = mpc_approx.load(mpc_approx.DEFAULT_MODEL)
    decoder = Decoder(model, Job(1, length, tokens))
    programs = [(mpc_approx.prepare(decoder.first, model.shapes, np.zeros((1, length), np.int32), None, None), 1)]
    if tokens > 1:
        inputs = programs[0][0].result, decoder.place(np.array([length]), 1), None
        programs.append((mpc_approx.prepare(decoder.step, model.shapes, *inputs, public=[1]), tokens - 1))
    least, costs = floors(model.config, length, tokens), collections.defaultdict(Cost)
    for prepared, runs in programs:
        for node, cost in node_costs(prepared.program.graph, SpuSettings()).items():
            costs[node.kind if node.kind in least else "other"] += cost.repeated(runs)
    costs["all"], least = sum(costs.values(), Cost()), least | {"other": 0, "all": sum(least.values())}
    print("| Operation | MB | Floor | Messages |\n|---|--:|--:|--:|")
    for name, floor in least.items():
        print(f"| {name} | {costs[name].bytes / 1e6:,.1f} | {floor / 1e6:,.1f} | {costs[name].messages:,.0f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
