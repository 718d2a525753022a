"""Replaces the stock operations that give secrets away. No policy can turn this off."""

from __future__ import annotations

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.patterns import op, rewrite, rule, var
from mpc_approx.compiler.recognize.indexing import has_secret_index, indexing_rules
from mpc_approx.kernels.elementwise import Cast
from mpc_approx.kernels.selection import TopK


def remove_leaks(graph: Graph) -> Graph:
    """Runs once the policy has chosen, because the choice "exact" puts stock operations back."""
    if not any(has_secret_index(node) or node.op in ("top_k", "sort") for node in graph.nodes):
        return graph
    return rewrite(graph, *indexing_rules("default"), _top_k, _sort)


@rule(op("top_k", var("x", role="secret")))
def _top_k(builder: Builder, root: Node, x: Node) -> Node:
    """SPU's top-k opens the results of its comparisons, which show the ties among the values."""
    return builder.kernel(TopK(root.params["k"], choice="default"), x, result=root.result)


@rule(op("sort", var(role="secret")))
def _sort(builder: Builder, root: Node) -> Node:
    """SPU's sort is safe, but its compiler turns one that is only read at a few places into its top-k.

    It cannot see through a kernel, even one that does nothing.
    """
    return builder.kernel(Cast(root.dtype), root)
