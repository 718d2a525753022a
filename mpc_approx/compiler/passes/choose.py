"""Lets the policy decide each pending kernel, and notes what is left to stock SPU."""

from __future__ import annotations

import dataclasses
from typing import Any

from mpc_approx.circuit.primitive import Kernel
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.tracing.capture import inline_function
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


def choose(graph: Graph, ledger: Ledger) -> Graph:
    decided: dict[Any, Any] = {}

    def decide(builder: Builder, node: Node) -> Node | None:
        kernel = node.kernel
        if not getattr(kernel, "pending", False):
            return None
        if node.is_constant or node.is_weight or (kernel.is_exact and not node.is_secret):
            function = kernel.exact
        else:
            call = (kernel, node.inputs) if isinstance(kernel, TopK) else node  # Two results count as one call.
            function = decided[call] = decided.get(call) or ledger_at(node, ledger).choose(kernel, node.path)
        if isinstance(function, Kernel):
            return builder.kernel(function, *node.inputs, result=node.result)
        builder.like = dataclasses.replace(node, part_of=kernel.name)
        return inline_function(builder, function, *node.inputs)[node.result]

    return graph.rewritten(decide)
