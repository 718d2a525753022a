"""Splits off what the weights' owner computes in the clear."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import WEIGHT, Graph, Node, in_order
from mpc_approx.kernels.matmul import Matmul

# These cost nothing on SPU, and often depend on the input's length. Left there, one set of shares serves any length.
_FREE = {*clear.MOVES, "add", "sub", "neg", "concatenate", "gather", "pad", "select_n"}


def hoist(graph: Graph) -> tuple[dict[str, Node], Graph]:
    """The arrays to share, each named after how it is computed, and the graph that takes them first."""
    shared: dict[Node, str] = {}
    stack = [x for node in graph.nodes if not node.is_weight for x in node.inputs] + list(graph.outputs)
    # A transpose that sets a product's layout must really be carried out, and not just noted in the strides.
    laid_out = {_before_views(x) for node in graph.nodes if isinstance(node.kernel, Matmul) for x in node.inputs}
    seen = set()
    while stack:
        node = stack.pop()
        if node.is_weight and node not in seen:
            seen.add(node)
            if node.op in _FREE and node not in laid_out:
                stack += node.inputs
            else:
                shared[node] = _name(node)
    names = {name: node for node, name in sorted(shared.items(), key=lambda item: item[1])}
    inputs = {name: graph.builder.input(name, node.shape, node.dtype, WEIGHT) for name, node in names.items()}
    outputs = graph.rewritten_knowing(lambda _, node, old: inputs[shared[old]] if old in shared else None).outputs
    return names, Graph(graph.builder, (*inputs.values(), *(x for x in graph.inputs if not x.is_weight)), outputs)


def compute(node: Node, weights: Sequence[Any]) -> np.ndarray:
    """The value of a shared array, from the flat list of the original weights."""
    values: dict[Node, np.ndarray] = {}
    for step in in_order([node], skip=lambda each: each.is_constant):
        if step.op == "input":
            values[step] = np.asarray(weights[step.params["name"]], step.dtype)
        else:
            values[step] = step.apply_on_host([x.value if x.is_constant else values[x] for x in step.inputs])
    return np.array(values[node], order="C", copy=False)


def _before_views(node: Node) -> Node:
    return _before_views(node.inputs[0]) if node.op in ("reshape", "slice") else node


def _name(root: Node) -> str:
    digests: dict[Node, str] = {}
    for node in in_order([root]):
        params = node.params["key"] if node.op == "literal" else sorted(node.params.items())
        description = node.op, params, node.result, node.shape, [digests[x] for x in node.inputs]
        digests[node] = hashlib.sha256(repr(description).encode()).hexdigest()[:20]
    return "w" + digests[root]
