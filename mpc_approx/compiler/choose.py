"""Lets the policy decide each pending kernel, and notes what is left to stock SPU."""

from __future__ import annotations

import dataclasses
from typing import Any

from mpc_approx import scopes
from mpc_approx.compiler.capture import inline_function
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.kernels.lookup import TakeAlong
from mpc_approx.kernels.selection import TopK
from mpc_approx.ledger import Ledger
from mpc_approx.primitive import Kernel

# Why each of these deserves a look when it runs on secrets.
HAZARDS = {
    "div": "costs 1,400 bytes an element, and is wrong for divisors above 2^18",
    "sqrt": "costs 1,800 bytes an element, and is wrong from 2^17 up",
    "rsqrt": "costs 1,500 bytes an element, and is wrong from 2^17 up",
    "exp": "explodes below -512",
    "logistic": "is wrong for large inputs",
    **dict.fromkeys(("log", "log1p", "expm1", "pow", "erf", "erfc", "tanh", "sin", "cos"), "is costly"),
    **dict.fromkeys(("floor", "ceil", "round", "rem"), "is costly, as it takes a number apart into bits"),
    **dict.fromkeys(("sort", "top_k", "argmax", "argmin"), "is costly"),
    **dict.fromkeys(
        ("gather", "scatter", "scatter-add", "dynamic_slice", "dynamic_update_slice"), "loops over secret indices"
    ),
    **dict.fromkeys(("random_bits", "threefry2x32"), "assumes 32-bit words; pass the randomness in as a secret input"),
}
_INDEXING = {
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
    "scatter-add": slice(1, 2),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
}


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
        deciding = node.inputs[1] if isinstance(kernel, TakeAlong) else node
        if deciding.is_constant or deciding.is_weight or (kernel.is_exact and not deciding.is_secret):
            function = kernel.exact
        else:
            call = (kernel, node.inputs) if isinstance(kernel, TopK) else node  # Two results count as one call.
            function = decided[call] = decided.get(call) or ledger_at(node, ledger).choose(kernel, node.path)
        if isinstance(function, Kernel):
            return builder.kernel(function, *node.inputs, result=node.result)
        builder.like = dataclasses.replace(node, part_of=kernel.name)
        return inline_function(builder, function, *node.inputs)[node.result]

    return graph.rewritten(decide)


def note_remaining(graph: Graph, ledger: Ledger) -> None:
    for node in graph.nodes:
        operands = node.inputs[_INDEXING.get(node.op, slice(None))]
        if node.op == "div" and node.is_float:
            operands = node.inputs[1:]
        risky = any(x.is_secret for x in operands) or node.op in ("random_bits", "threefry2x32")
        if node.op in HAZARDS and risky and not node.is_weight:
            remaining = ledger_at(node, ledger).remaining
            remaining[node.op] = remaining.get(node.op, 0) + 1
