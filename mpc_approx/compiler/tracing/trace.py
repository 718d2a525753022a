"""Traces a JAX function into a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from mpc_approx import _compat
from mpc_approx.compiler.graph import SECRET, Graph
from mpc_approx.compiler.tracing import capture, redirect
from mpc_approx.compiler.tracing.secrecy import is_from_torch
from mpc_approx.errors import UsageError
from mpc_approx.support.arrays import is_array


@dataclass(frozen=True)
class Trace:
    """A function, traced for arrays of one shape.

    Attributes:
      jaxpr: takes the arrays that were traced, and then `outer_tracers`.
      graph: the same, ready to rewrite.
      outer_tracers: the values of an outer trace that the function closed over.
      result: the shapes and dtypes that the function returns, in its own structure.
    """

    jaxpr: jax.core.ClosedJaxpr
    graph: Graph
    outer_tracers: list[jax.Array]
    result: Any

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.result), outputs)

    def graph_for_derivatives(self) -> Graph:
        """As `graph`, with the same inputs, but with `stop_gradient` and custom rules kept."""
        return capture.with_derivative_rules(self.jaxpr, self.graph.inputs)


@dataclass(frozen=True)
class Arguments:
    """The arguments of a call, and which of their leaves are the arrays to trace."""

    leaves: list[Any]
    structure: Any
    places: list[int]

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: dict[str, Any], is_traced: Callable[[Any], bool] = is_array) -> Arguments:
        leaves, structure = jax.tree.flatten((tuple(args), kwargs))
        return cls(leaves, structure, [place for place, leaf in enumerate(leaves) if is_traced(leaf)])

    @property
    def arrays(self) -> list[Any]:
        return [self.leaves[place] for place in self.places]

    @property
    def static(self) -> dict[int, Any]:
        """The other leaves, by their places."""
        traced = set(self.places)
        return {place: leaf for place, leaf in enumerate(self.leaves) if place not in traced}

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The call as a function of the arrays alone. It closes over the other leaves, and not over `self.arrays`."""
        structure, places, arguments = self.structure, self.places, self.static

        def call(*arrays: Any) -> Any:
            leaves = arguments | dict(zip(places, arrays, strict=True))
            args, kwargs = structure.unflatten([leaves[place] for place in sorted(leaves)])
            return function(*args, **kwargs)

        return call


def require_jax_function(function: Any) -> None:
    if is_from_torch(getattr(function, "__self__", function)):
        raise UsageError(
            "This is a PyTorch module, and mpc-approx rewrites JAX programs. Convert it first: "
            "function, weights = mpc_approx.from_torch(module, *example_inputs)."
        )
    if not callable(function):
        raise UsageError(f"Expected a function, not {type(function).__name__}.")


def trace_function(
    function: Callable[..., Any],
    arrays: Sequence[Any],
    roles: Sequence[str],
    *,
    names: Sequence[int | str] = (),
    reuse_traces: bool = True,
) -> Trace:
    """Traces `function(*arrays)`, with all calls that a policy can choose for left pending.

    Args:
      function: takes and returns any trees of arrays.
      arrays: of which only shapes and dtypes are read.
      roles: for each array.
      names: for each array, if not its position.
      reuse_traces: whether JAX may take the trace of an inner `jit` from its cache, and leave one there.
    """
    shapes = [
        _compat.abstract_value(x) if isinstance(x, jax.Array) else jax.ShapeDtypeStruct(x.shape, x.dtype)
        for x in arrays
    ]
    with redirect.marking(reuse_traces=reuse_traces):
        closed, result = jax.make_jaxpr(lambda *each: function(*each), return_shape=True)(*shapes)
    closed, outer_tracers = _with_outer_tracers_as_inputs(closed)
    graph = capture.from_jaxpr(closed, [*roles, *[SECRET] * len(outer_tracers)], names=names)
    return Trace(closed, graph, outer_tracers, result)


def _with_outer_tracers_as_inputs(closed: jax.core.ClosedJaxpr) -> tuple[jax.core.ClosedJaxpr, list[jax.Array]]:
    constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    tracers = {var: constants.pop(var) for var in list(constants) if isinstance(constants[var], jax.core.Tracer)}
    jaxpr = closed.jaxpr.replace(constvars=list(constants), invars=[*closed.jaxpr.invars, *tracers], debug_info=None)
    return jax.core.ClosedJaxpr(jaxpr, list(constants.values())), list(tracers.values())
