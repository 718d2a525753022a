"""From a function to the program that SPU runs: trace it, optimise it, and split off the part of the weights' owner."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from mpc_approx.compiler import hoist, pipeline
from mpc_approx.compiler.emit import emit
from mpc_approx.compiler.graph import PUBLIC, SECRET, WEIGHT, Graph, Node
from mpc_approx.compiler.tracing.trace import Trace, require_jax_function, trace_function, with_arrays
from mpc_approx.errors import UsageError, require_choice
from mpc_approx.policy.ledger import Ledger
from mpc_approx.support.arrays import arrays_of, numbers_as_arrays

# How the user runs the function. `approximate()` does not know weights from inputs, so to it all are plain secrets.
Under = Literal["prepare", "approximate"]


@dataclass(frozen=True)
class TracedModel:
    """`function(weights, *inputs)`, traced for inputs of one shape. Its graph takes the weights first."""

    trace: Trace
    weight_nodes: tuple[Node, ...]
    input_nodes: tuple[Node, ...]

    @property
    def graph(self) -> Graph:
        return self.trace.graph

    def weight_values(self, weights: Any) -> list[Any]:
        """The array for each of `weight_nodes`: the leaves of `weights`, then what the function closes over."""
        return arrays_of(weights)

    def operands(self, weights: Any, inputs: Any) -> list[Any]:
        """The array for each input of `graph`."""
        return [*self.weight_values(weights), *arrays_of(inputs)]


@dataclass(frozen=True)
class OptimizedProgram:
    """What SPU runs for inputs of one shape, and how the weights' owner computes the arrays that it shares.

    Attributes:
      shared: for each array to share, by name, the node that computes it from the model's weights.
      graph: takes the shared arrays, in that order, and then the model's inputs.
    """

    model: TracedModel
    shared: dict[str, Node]
    graph: Graph
    ledger: Ledger

    def derive(self, weights: Any, names: Collection[str] | None = None) -> Iterator[tuple[str, np.ndarray]]:
        """Computes the shared arrays, or the named ones, one at a time."""
        values = self.model.weight_values(weights)
        for name in self.shared if names is None else names:
            value = hoist.compute(self.shared[name], values)
            if not np.isfinite(value).all():
                raise UsageError(
                    "The weights hold NaN or infinity, which SPU would turn into other numbers. "
                    "`mpc-approx check` names the layer."
                )
            yield name, value

    def shared_values(self, weights: Any) -> list[np.ndarray]:
        """The first operands of `graph`. Unlike `derive`, this refuses no value, so that its cause can be sought."""
        values = self.model.weight_values(weights)
        return [hoist.compute(node, values) for node in self.shared.values()]

    def emit(self, operands: Sequence[Any]) -> Any:
        """Runs `graph` in JAX, and gives the results the structure that the function gave them."""
        return self.model.trace.unflatten(emit(self.graph, operands))

    @property
    def result(self) -> Any:
        """The shapes and dtypes that `emit` returns."""
        return self.model.trace.unflatten([jax.ShapeDtypeStruct(y.shape, y.dtype) for y in self.graph.outputs])


def trace_model(
    function: Callable[..., Any],
    weights: Any,
    inputs: Sequence[Any],
    public: Collection[int] = (),
    *,
    under: Under = "prepare",
) -> TracedModel:
    """Traces `function(weights, *inputs)`. `public` has the positions of the inputs that all parties may know."""
    require_jax_function(function)
    require_choice("way to run", under, ("prepare", "approximate"))
    weight_count = len(arrays_of(weights))
    roles = [WEIGHT if under == "prepare" else SECRET] * weight_count
    for position, argument in enumerate(inputs):
        roles += [PUBLIC if under == "prepare" and position in public else SECRET] * len(arrays_of(argument))
    flat, arrays = with_arrays(function, numbers_as_arrays((weights, *inputs)))
    trace = trace_function(flat, arrays, roles)
    return TracedModel(trace, trace.graph.inputs[:weight_count], trace.graph.inputs[weight_count:])


def optimize_model(model: TracedModel, ledger: Ledger) -> OptimizedProgram:
    """The program that runs. A baseline, like a model traced under `approximate()`, shares its weights as they are."""
    graph = pipeline.optimize(model.graph, ledger)
    if ledger.baseline or not any(node.is_weight for node in model.weight_nodes):
        shared = {f"w{place}": node for place, node in enumerate(model.weight_nodes)}
    else:
        shared, graph = hoist.hoist(graph)
    return OptimizedProgram(model, shared, graph, ledger)
