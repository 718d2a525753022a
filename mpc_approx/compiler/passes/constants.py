"""Multiplications by public numbers that stock SPU gets wrong or pays too much for."""

from __future__ import annotations

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.passes.simplify import scaled
from mpc_approx.kernels.elementwise import Divide, Multiply

# With 18 fraction bits, a smaller factor is off by more than 0.05%: a mean over 50,000 values by 5%.
_SMALL = 2.0**-7


def exact_constants(graph: Graph) -> Graph:
    return graph.rewritten(_replace)


def _replace(builder: Builder, node: Node) -> Node | None:
    x, factor = scaled(node)
    if x is node or x.is_constant or x.is_weight:
        return None
    if abs(factor) < 2**31 and factor == round(factor):
        return builder.kernel(Multiply(factor), x)
    return builder.kernel(Divide(1 / factor), x) if 2**-26 <= abs(factor) < _SMALL else None
