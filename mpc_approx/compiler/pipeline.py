"""Runs the rewrites over a graph, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mpc_approx.compiler.audit import audit
from mpc_approx.compiler.graph import Graph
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
from mpc_approx.compiler.recognize.identities import apply_identities
from mpc_approx.compiler.recognize.indexing import recognize_indexing
from mpc_approx.compiler.recognize.numerics import recognize_numerics
from mpc_approx.compiler.recognize.rows import recognize_rows
from mpc_approx.compiler.secrecy import remove_leaks
from mpc_approx.compiler.tracing import control_flow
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


# Each of these must see some primitives before a later one takes them, as a softmax holds an exp and a division.
_RECOGNIZERS: tuple[Rewrite, ...] = (
    apply_identities,
    simplify,
    recognize_rows,
    recognize_activations,
    recognize_numerics,
    recognize_indexing,
)


def recognize(graph: Graph) -> Graph:
    """Every function that a policy can choose for, as a pending kernel."""
    for step in _RECOGNIZERS:
        graph = step(graph)
    return graph


def optimize(graph: Graph, ledger: Ledger, rewrites: Sequence[Rewrite] = REWRITES) -> Graph:
    graph = control_flow.rewrite_bodies(graph, lambda body: optimize(body, ledger, rewrites))
    if ledger.baseline:  # Hand-written code stays as it is, to cost and to fail as it really would.
        graph = choose(simplify(graph), ledger)
    else:
        graph = remove_leaks(choose(recognize(graph), ledger))
    for rewrite in rewrites if ledger.policy.rewrites else ():
        graph = rewrite(graph)
    audit(graph, ledger)
    return graph
