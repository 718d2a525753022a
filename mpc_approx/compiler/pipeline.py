"""Runs the passes over a graph, in order. docs/rewrites.md has what each of them assumes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from mpc_approx.compiler.audit import audit
from mpc_approx.compiler.graph import Graph
from mpc_approx.compiler.passes.batch_norm import fold_batch_norms
from mpc_approx.compiler.passes.bits import convert_bits_safely, keep_booleans
from mpc_approx.compiler.passes.centre import centre_residual_streams
from mpc_approx.compiler.passes.choose import choose, stays_a_kernel
from mpc_approx.compiler.passes.constants import exact_constants, invert_known_divisors
from mpc_approx.compiler.passes.fold_weights import fold_activation_gains, fold_norm_scales
from mpc_approx.compiler.passes.fuse import fuse_activations
from mpc_approx.compiler.passes.hidden_scores import skip_hidden_scores
from mpc_approx.compiler.passes.masks import carry_masks, spell_out_nan_tests
from mpc_approx.compiler.passes.network import adapt_to_network
from mpc_approx.compiler.passes.products import lay_out_products
from mpc_approx.compiler.passes.prune import prune
from mpc_approx.compiler.passes.scales import absorb_scales
from mpc_approx.compiler.passes.simplify import simplify
from mpc_approx.compiler.recognize.activations import recognize_activations, recognize_own_functions
from mpc_approx.compiler.recognize.identities import apply_identities
from mpc_approx.compiler.recognize.indexing import recognize_indexing
from mpc_approx.compiler.recognize.numerics import recognize_compositions, recognize_numerics
from mpc_approx.compiler.recognize.rows import recognize_rows
from mpc_approx.compiler.secrecy import remove_leaks
from mpc_approx.compiler.tracing import control_flow
from mpc_approx.policy.ledger import Ledger

Rewrite = Callable[[Graph], Graph]

# Functions of several steps come first, while the exponentials and divisions in them are still primitives.
_FUNCTIONS: tuple[Rewrite, ...] = (
    apply_identities,
    simplify,
    recognize_rows,
    recognize_activations,
    recognize_compositions,
)
# Masks are followed through primitives, so before those become kernels.
_PRIMITIVES: tuple[Rewrite, ...] = (
    spell_out_nan_tests,
    carry_masks,
    invert_known_divisors,
    recognize_numerics,
    recognize_indexing,
)
# These follow the policy's choices, and `Policy(rewrites=False)` leaves them out. Folding and constants
# come before pruning, which depends on shapes, so that all shapes are treated alike and can share their weights.
REWRITES: tuple[Rewrite, ...] = (
    centre_residual_streams,
    fold_batch_norms,
    fold_norm_scales,
    fold_activation_gains,
    fuse_activations,
    exact_constants,
    keep_booleans,
    prune,
    skip_hidden_scores,
    lay_out_products,
    convert_bits_safely,
)


def recognize(graph: Graph, ledger: Ledger | None = None) -> Graph:
    """Every function that a policy can choose for, as a pending kernel. A ledger adds what depends on its policy."""
    if ledger is not None:
        graph = recognize_own_functions(graph, ledger)
    graph = _run(_FUNCTIONS, graph)
    if ledger is not None and ledger.policy.rewrites:
        graph = absorb_scales(graph, functools.partial(stays_a_kernel, outer=ledger))
    return _run(_PRIMITIVES, graph)


def optimize(graph: Graph, ledger: Ledger, rewrites: Sequence[Rewrite] = REWRITES) -> Graph:
    """The graph that SPU runs. What would leak, fail or be wrong there raises `UnsupportedError`."""
    graph = control_flow.rewrite_bodies(graph, lambda body: optimize(body, ledger, rewrites))
    if ledger.baseline:  # Hand-written code stays as it is, to cost and to fail as it really would.
        graph = choose(simplify(graph), ledger)
    else:
        graph = choose(recognize(graph, ledger), ledger)
        graph = remove_leaks(graph)
    if ledger.policy.rewrites:
        graph = _run(rewrites, graph)
    graph = adapt_to_network(graph, ledger.policy.network)
    audit(graph, ledger)
    return graph


def _run(passes: Sequence[Rewrite], graph: Graph) -> Graph:
    for step in passes:
        graph = step(graph)
    return graph
