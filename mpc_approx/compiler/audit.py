"""Looks over what is left to stock SPU once the rewrites are done."""

from __future__ import annotations

from mpc_approx.compiler.graph import Graph
from mpc_approx.compiler.passes.choose import ledger_at
from mpc_approx.policy.ledger import Ledger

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


def note_remaining(graph: Graph, ledger: Ledger) -> None:
    for node in graph.nodes:
        operands = node.inputs[_INDEXING.get(node.op, slice(None))]
        if node.op == "div" and node.is_float:
            operands = node.inputs[1:]
        risky = any(x.is_secret for x in operands) or node.op in ("random_bits", "threefry2x32")
        if node.op in HAZARDS and risky and not node.is_weight:
            remaining = ledger_at(node, ledger).remaining
            remaining[node.op] = remaining.get(node.op, 0) + 1
