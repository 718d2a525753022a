"""Finds activations however they are written, by evaluating each chain of elementwise steps on a grid."""

from __future__ import annotations

import functools

import jax
import numpy as np

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node, in_order
from mpc_approx.compiler.passes.simplify import scaled
from mpc_approx.fits.functions import FUNCTIONS
from mpc_approx.kernels.activation import Activation, SoftCap

# Far points tell a function from a clipped version of it.
_GRID = np.concatenate([np.linspace(-8, 8, 65), 2.0 ** np.arange(4, 26), -(2.0 ** np.arange(4, 26))]).astype(np.float32)
# Wide enough for constants that were rounded to float16, and too narrow for one form of GELU to pass as the other.
_TOLERANCE = 3e-4
_MAX_CHAIN = 24
_SMALLEST_CAP = 4
_PRIMITIVES = {"tanh": "tanh", "logistic": "sigmoid", "erf": "erf", "exp": "exp"}


def recognize_activations(graph: Graph) -> Graph:
    return graph.rewritten(_recognize)


def _recognize(builder: Builder, node: Node) -> Node | None:
    if not node.is_float or not node.is_secret or not _is_step(node) or node.kernel:
        return None
    inner, cap = scaled(node)
    if _is_pending(inner) and inner.kernel.name == "tanh" and abs(cap) >= _SMALLEST_CAP:
        return builder.times(builder.kernel(SoftCap(), *inner.inputs), cap)
    for root, chain in _chains(node):
        if name := _identify(root, chain):
            return builder.kernel(Activation(name), root)
    return builder.kernel(Activation(_PRIMITIVES[node.op]), *node.inputs) if node.op in _PRIMITIVES else None


def _is_pending(node: Node) -> bool:
    return isinstance(node.kernel, Activation) and node.kernel.pending


def _is_step(node: Node) -> bool:
    simple = all(x.shape == node.shape or x.scalar is not None for x in node.inputs)
    return (node.op in clear.ELEMENTWISE or _is_pending(node)) and simple


def _chains(node: Node) -> list[tuple[Node, list[Node]]]:
    """Each node that alone decides this one through a curve, furthest first, and the steps between."""
    steps, frontier, found = {node}, {x for x in node.inputs if x.scalar is None}, []
    while len(steps) <= _MAX_CHAIN:
        curved = any(step.op in clear.TRANSCENDENTAL or step.kernel for step in steps)
        if len(frontier) == 1 and curved and (root := next(iter(frontier))).dtype == node.dtype:
            found.append((root, in_order([node], skip=lambda each: each not in steps)))
        # Open the node that no other one on the frontier depends on.
        latest = max(frontier, key=lambda each: each.depth, default=None)
        if latest is None or not _is_step(latest) or latest.is_constant:
            break
        steps.add(latest)
        frontier = frontier - {latest} | {x for x in latest.inputs if x.scalar is None}
    return found[::-1]


def _identify(root: Node, chain: list[Node]) -> str | None:
    values = {root: _GRID.astype(root.dtype)}
    for step in chain:
        operands = [values[x] if x in values else np.full(_GRID.shape, x.scalar, x.dtype) for x in step.inputs]
        values[step] = clear.apply(
            step.primitive, operands, step.params, jax.core.ShapedArray(_GRID.shape, step.dtype), 0
        )
    y = values[chain[-1]].astype(np.float64)
    checked = np.isfinite(y) | (np.abs(_GRID) <= 16)  # A plain formula may overflow far out.
    with np.errstate(all="ignore"):
        errors = {name: np.max((np.abs(y - exact) - 1e-6 * np.abs(exact))[checked]) for name, exact in _known().items()}
    name = min((name for name in errors if errors[name] < _TOLERANCE), key=errors.__getitem__, default=None)
    # A function plus a small epsilon is not that function.
    inner = (values[step] for step in chain if step.kernel and (step.kernel.function, *step.inputs) == (name, root))
    return name if all(np.array_equal(each, y) for each in inner) else None


@functools.cache
def _known() -> dict[str, np.ndarray]:
    return {name: function(_GRID.astype(np.float64)) for name, function in FUNCTIONS.items() if name != "exp"}
