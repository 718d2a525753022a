"""Lets the policy decide each pending kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from mpc_approx.circuit.primitive import Kernel, Replacement
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.patterns import kernel, rewrite, rule
from mpc_approx.compiler.tracing.capture import inline_function
from mpc_approx.fits.catalogue import PRESETS
from mpc_approx.kernels.selection import TopK
from mpc_approx.policy.ledger import Ledger
from mpc_approx.support import scopes


class _PolicyScope(str):
    ledger: Ledger


def scope_name(ledger: Ledger) -> str:
    """A name for `jax.named_scope` that puts everything inside under this ledger, whichever one governs outside."""
    name = _PolicyScope(f"{scopes.POLICY}nested")
    name.ledger = ledger  # The traced program then keeps the ledger alive.
    return name


def ledger_at(node: Node, outer: Ledger) -> Ledger:
    return next((name.ledger for name in reversed(node.scopes) if isinstance(name, _PolicyScope)), outer)


def stays_a_kernel(node: Node, outer: Ledger) -> bool:
    """Whether the policy will choose a preset for this pending kernel, and not stock or published code."""
    return ledger_at(node, outer).policy.rule_for(node.kernel.name, node.path).choice in PRESETS


def choose(graph: Graph, ledger: Ledger) -> Graph:
    """Replaces each pending kernel by what the policy chooses at its module path."""
    decided: dict[Hashable, Callable[..., Any]] = {}

    def function_for(node: Node) -> Callable[..., Any]:
        is_in_the_clear = node.is_constant or node.is_weight
        if is_in_the_clear or (node.kernel.is_exact and not node.is_secret):
            return node.kernel.exact
        call = (node.kernel, node.inputs) if isinstance(node.kernel, TopK) else node  # Its two results are one call.
        if call not in decided:
            decided[call] = ledger_at(node, ledger).choose(node.kernel, node.path)
        return decided[call]

    @rule(kernel(Replacement).where(lambda node: node.kernel.pending))
    def decide(builder: Builder, root: Node) -> Node:
        function = function_for(root)
        if isinstance(function, Kernel):
            return builder.kernel(function, *root.inputs, result=root.result)
        builder.like = dataclasses.replace(root, part_of=root.kernel.name)
        return inline_function(builder, function, *root.inputs)[root.result]

    return rewrite(graph, decide)
