"""Runs the rewrites over a graph, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mpc_approx.compiler.audit import note_remaining
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.passes.bits import convert_bits_safely
from mpc_approx.compiler.passes.choose import choose
from mpc_approx.compiler.passes.constants import exact_constants
from mpc_approx.compiler.passes.fold_weights import fold_activation_gains, fold_norm_scales
from mpc_approx.compiler.passes.fuse import fuse_activations
from mpc_approx.compiler.passes.masks import skip_hidden_scores, tame_masks
from mpc_approx.compiler.passes.products import lay_out_products
from mpc_approx.compiler.passes.prune import prune
from mpc_approx.compiler.passes.simplify import simplify
from mpc_approx.compiler.recognize.activations import recognize_activations
from mpc_approx.compiler.recognize.indexing import recognize_indexing
from mpc_approx.compiler.recognize.numerics import recognize_numerics
from mpc_approx.compiler.recognize.rows import recognize_rows
from mpc_approx.compiler.tracing import capture
from mpc_approx.policy.ledger import Ledger

Rewrite = Callable[[Graph], Graph]

# Folding comes before pruning, which depends on shapes, so that all shapes fold alike and can share their weights.
REWRITES: tuple[Rewrite, ...] = (
    fold_norm_scales,
    fold_activation_gains,
    fuse_activations,
    prune,
    tame_masks,
    skip_hidden_scores,
    exact_constants,
    lay_out_products,
    convert_bits_safely,
)


def recognize(graph: Graph) -> Graph:
    """Every function that a policy can choose for, as a pending kernel."""
    for step in simplify, recognize_rows, recognize_numerics, recognize_indexing, recognize_activations:
        graph = step(graph)
    return graph


def optimize(graph: Graph, ledger: Ledger, rewrites: Sequence[Rewrite] = REWRITES) -> Graph:
    bodies: dict[int, dict[str, Any]] = {}

    def optimize_bodies(builder: Builder, node: Node) -> Node | None:
        if node.op not in capture.CONTROL_FLOW:
            return None
        if id(node.params) not in bodies:  # The results of one loop share their parameters.
            bodies[id(node.params)] = capture.map_bodies(node.params, lambda body: optimize(body, ledger, rewrites))
        return builder.make(node.primitive, node.inputs, bodies[id(node.params)], node.aval, node.result)

    # A baseline must leave hand-written code as it is, to cost and to fail as it really would.
    read = simplify if ledger.baseline else recognize
    graph = choose(read(graph.rewritten(optimize_bodies)), ledger)
    for rewrite in rewrites if ledger.policy.rewrites else ():
        graph = rewrite(graph)
    note_remaining(graph, ledger)
    return graph
