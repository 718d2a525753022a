"""Finds activations however they are written.

A chain of elementwise steps from one array to another is a formula. It is replaced only if `fits.equality` proves it
equal to a shipped activation, or to a function that the policy names.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.passes.choose import ledger_at
from mpc_approx.compiler.patterns import kernel, op, rewrite, rule, scalar, var
from mpc_approx.fits import equality
from mpc_approx.fits.formula import OPERATIONS, Formula, NotElementwise, Recorder
from mpc_approx.fits.functions import FUNCTIONS
from mpc_approx.kernels.activation import LARGEST_ALPHA, SMALLEST_ALPHA, Activation, SoftCap
from mpc_approx.kernels.own_function import OwnFunction
from mpc_approx.policy.ledger import Ledger

# The longest spelling of a shipped activation, in nodes, with some to spare.
_MAX_CHAIN = 24
# Below this cap, the default tanh is accurate enough.
_SMALLEST_CAP = 4
_PRIMITIVES = {"tanh": "tanh", "logistic": "sigmoid", "erf": "erf"}
_ELEMENTWISE = {*clear.ELEMENTWISE, *OPERATIONS}
_X = var("x", dtype="float", role="secret")


class _Chain(NamedTuple):
    """The nodes, in order, that lead from `source` alone to the last of them."""

    source: Node
    steps: list[Node]


def recognize_activations(graph: Graph) -> Graph:
    """Each node comes after its inputs, so a formula takes in the kernels already found inside it."""
    return rewrite(graph, _soft_cap, _written_out, _primitive)


@rule(kernel(Activation, _X, name="inner") * scalar("cap"))
def _soft_cap(builder: Builder, x: Node, inner: Node, cap: float) -> Node | None:
    if not _is_pending(inner) or inner.kernel.name != "tanh" or abs(cap) < _SMALLEST_CAP:
        return None
    return builder.times(builder.kernel(SoftCap(), x), cap)


@rule(op(_ELEMENTWISE))
def _written_out(builder: Builder, root: Node) -> Node | None:
    for chain in _chains(root, _MAX_CHAIN):
        is_curved = any(step.op in clear.TRANSCENDENTAL or step.kernel for step in chain.steps)
        if is_curved and (formula := _as_formula(chain)) and (found := _shipped_activation(formula)):
            return builder.kernel(found, chain.source)
    return None


@rule(op(set(_PRIMITIVES), _X))
def _primitive(builder: Builder, root: Node, x: Node) -> Node:
    return builder.kernel(Activation(_PRIMITIVES[root.op]), x)


def recognize_own_functions(graph: Graph, ledger: Ledger) -> Graph:
    """Finds the functions that policies name.

    This must come before `simplify`, which would merge a function's first or last factor with one outside it.
    """
    rewritten: dict[Node, Node] = {}

    def replace(builder: Builder, node: Node, original: Node) -> Node:
        # Chains are read from the original graph, so that one named function can hold another.
        found = _own_function(original, ledger_at(original, ledger))
        rewritten[original] = builder.kernel(found[0], rewritten[found[1]]) if found else node
        return rewritten[original]

    names_any = any(ledger_at(node, ledger).policy.own_functions for node in graph.nodes)
    return graph.rewritten_knowing(replace) if names_any else graph


def _own_function(node: Node, ledger: Ledger) -> tuple[OwnFunction, Node] | None:
    """The kernel that a rule with a fit puts at this node, and its operand."""
    policy = ledger.policy
    for formula in policy.own_functions:
        # A formula has each constant and each repeated step once, and a graph may not.
        for chain in _chains(node, _MAX_CHAIN + 2 * len(formula.steps)):
            if (written := _as_formula(chain)) and equality.are_equal(written, formula):
                chosen = policy.rule_for(formula, node.path)
                if not isinstance(chosen.choice, str):
                    return OwnFunction(chosen.function, formula), chain.source
                ledger.note_used(chosen)
    return None


def _is_pending(node: Node) -> bool:
    return isinstance(node.kernel, Activation) and node.kernel.pending


def _is_step(node: Node) -> bool:
    """Whether each element of the node depends on that same element of its operands, and on scalar constants."""
    if node.is_constant or not (node.op in _ELEMENTWISE or _is_pending(node)):
        return False
    return all(x.shape == node.shape or x.scalar is not None for x in node.inputs)


def _chains(node: Node, longest: int) -> Iterator[_Chain]:
    """The chains that end in a secret float, longest first."""
    if not node.is_float or not node.is_secret:
        return
    steps: list[Node] = []
    lengths: dict[Node, int] = {}
    # What the steps read, constants aside. Where that is a single node, it is a source.
    frontier = {node}
    while frontier and len(steps) < longest:
        latest = max(frontier, key=lambda each: each.depth)  # No other node of the frontier depends on this one.
        if not _is_step(latest):
            break
        steps.append(latest)
        frontier = frontier - {latest} | {x for x in latest.inputs if x.scalar is None}
        if len(frontier) == 1:
            lengths[next(iter(frontier))] = len(steps)
    for source, length in reversed(lengths.items()):
        if source.dtype == node.dtype:
            yield _Chain(source, steps[:length][::-1])


def _as_formula(chain: _Chain) -> Formula | None:
    recorder = Recorder()
    places = {chain.source: recorder.x}
    try:
        for node in chain.steps:
            operands = [places[x] if x.scalar is None else recorder.constant(x.scalar) for x in node.inputs]
            if node.kernel:
                places[node] = recorder.inline(_formula_of(node.kernel), *operands)
            else:
                places[node] = recorder.primitive(node.op, operands, node.params, (node.inputs[0].dtype, node.dtype))
    except NotElementwise:
        return None
    return recorder.formula(places[chain.steps[-1]])


@functools.lru_cache(maxsize=256)
def _formula_of(activation: Activation) -> Formula:
    return Formula.of(activation.exact)


@functools.lru_cache(maxsize=1024)
def _shipped_activation(formula: Formula) -> Activation | None:
    # exp belongs to `recognize_numerics`, whose kernel covers the whole ring.
    candidates = [Activation(name) for name in FUNCTIONS if name != "exp"]
    # ELU and CELU level off at −alpha.
    alpha = -float(np.float32(formula(np.array([-1e4]))[0].clip(-1e4, 1e4)))
    if SMALLEST_ALPHA <= alpha <= LARGEST_ALPHA:
        candidates += [Activation("elu", alpha=alpha), Activation("celu", alpha=alpha)]
    values = equality.glance(formula)
    for candidate in candidates:
        is_alike = equality.look_alike(values, equality.glance(candidate.reference))
        if is_alike and equality.are_equal(formula, _formula_of(candidate), settles=True):
            return candidate
    return None
