"""Traces a JAX function into a graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mpc_approx import _compat
from mpc_approx.compiler.graph import SECRET, Graph, in_order
from mpc_approx.compiler.tracing import capture, redirect
from mpc_approx.errors import ApproximationWarning, UsageError
from mpc_approx.support.arrays import is_array


@dataclass(frozen=True)
class Trace:
    """A function's graph. Its inputs are the arrays that were traced, then the tracers that it closed over."""

    graph: Graph
    closed_over: list[Any]
    result: Any  # The shapes and dtypes that the function returns, in its own structure.

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.result), outputs)


def with_arrays(
    function: Callable[..., Any], arguments: Any, traced: Callable[[Any], bool] = is_array
) -> tuple[Callable[..., Any], list[Any]]:
    """Makes `function(*arguments)` a function of the chosen leaves alone, and returns those too."""
    leaves, tree = jax.tree.flatten(arguments)
    places = [i for i, leaf in enumerate(leaves) if traced(leaf)]

    def flat(*arrays: Any) -> Any:
        given = dict(zip(places, arrays, strict=True))
        return function(*tree.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return flat, [leaves[i] for i in places]


def require_jax_function(function: Any) -> None:
    if any(kind.__module__.startswith("torch.") for kind in type(getattr(function, "__self__", function)).__mro__):
        raise UsageError(
            "This is a PyTorch module, and mpc-approx rewrites JAX programs. Save it with save_pretrained(folder), "
            "then use mpc_approx.load(folder) or the model's Flax class; or port it to Flax."
        )
    if not callable(function):
        raise UsageError(f"Expected a function, not {type(function).__name__}.")


def trace_function(function: Callable[..., Any], arrays: Sequence[Any], roles: Sequence[str]) -> Trace:
    shapes = [
        _compat.abstract_value(x) if isinstance(x, jax.Array) else jax.ShapeDtypeStruct(x.shape, x.dtype)
        for x in arrays
    ]
    with redirect.marking():
        closed, result = jax.make_jaxpr(lambda *each: function(*each), return_shape=True)(*shapes)
    pairs = list(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    known = [pair for pair in pairs if not isinstance(pair[1], jax.core.Tracer)]
    outer = [pair for pair in pairs if isinstance(pair[1], jax.core.Tracer)]
    jaxpr = closed.jaxpr.replace(
        constvars=[var for var, _ in known], invars=[*closed.jaxpr.invars, *(var for var, _ in outer)], debug_info=None
    )
    graph = capture.from_jaxpr(
        jax.core.ClosedJaxpr(jaxpr, [value for _, value in known]), [*roles, *[SECRET] * len(outer)]
    )
    return Trace(graph, [value for _, value in outer], result)


def warn_of_public_weights(graph: Graph) -> None:
    """Closing over weights is the one way to leak them without any error."""
    for node in graph.nodes:
        for x in node.inputs if node.op in ("dot_general", "conv_general_dilated") and node.is_secret else ():
            literals = [each for each in in_order([x]) if each.op == "literal"] if x.is_constant else []
            if any(each.is_float and len(np.unique(each.value)) > 64 for each in literals):
                message = (
                    f"The matrix of shape {x.shape} at {node.path or 'the top level'!r} is a constant of the program, "
                    "so every party can read it. If it is secret, pass it as an argument instead of closing over it."
                )
                warnings.warn(message, ApproximationWarning, stacklevel=2)
                return
