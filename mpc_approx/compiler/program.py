"""From a function to the program that SPU runs: trace it, optimise it, and split off the part of the weights' owner."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from mpc_approx.compiler import hoist, pipeline
from mpc_approx.compiler.emit import emit
from mpc_approx.compiler.graph import PUBLIC, SECRET, WEIGHT, Graph, Node
from mpc_approx.compiler.ranges.narrow import Premise, narrow
from mpc_approx.compiler.tracing import capture, stand_ins
from mpc_approx.compiler.tracing.closures import Sealed
from mpc_approx.compiler.tracing.secrecy import ClosedOver, Withheld
from mpc_approx.compiler.tracing.trace import Arguments, Trace, require_jax_function
from mpc_approx.errors import UsageError, require_choice
from mpc_approx.policy.ledger import Ledger
from mpc_approx.support.arrays import arrays_of, numbers_as_arrays

# How the user runs the function. `approximate()` does not know weights from inputs, so to it all are plain secrets.
Under = Literal["prepare", "approximate"]


@dataclass(frozen=True)
class TracedModel:
    """`function(weights, *inputs)`, traced for inputs of one shape. Its graph takes the weights first.

    Attributes:
      closed_over: the secret arrays that the function closes over and uses. They are the last of `weight_nodes`.
    """

    trace: Trace
    graph: Graph
    weight_nodes: tuple[Node, ...]
    input_nodes: tuple[Node, ...]
    closed_over: tuple[ClosedOver, ...]

    def for_derivatives(self) -> TracedModel:
        """The same model, with `stop_gradient` and custom rules kept in its graph."""
        graph = dataclasses.replace(self.trace.graph_for_derivatives(), inputs=self.graph.inputs)
        return dataclasses.replace(self, graph=graph)

    def weight_values(self, weights: Any) -> list[Any]:
        """The array for each of `weight_nodes`: the leaves of `weights`, then what the function closes over."""
        for array in self.closed_over:
            if isinstance(array.value, Withheld):
                raise UsageError(
                    f"The function closes over the array {array}, which is secret and so was left out of the pickle. "
                    "Pass it among the weights, or take `prepared.weights` in the process that called prepare()."
                )
        return arrays_of([weights, *(array.value for array in self.closed_over)])

    def operands(self, weights: Any, inputs: Any) -> list[Any]:
        """The array for each input of `graph`."""
        return [*self.weight_values(weights), *arrays_of(inputs)]


@dataclass(frozen=True)
class OptimizedProgram(Sealed):
    """What SPU runs for inputs of one shape, and how the weights' owner computes the arrays that it shares.

    Attributes:
      shared: for each array to share, by name, the node that computes it from the model's weights.
      graph: takes the shared arrays, in that order, and then the model's inputs.
      premises: the bounds on the weights that its narrow circuits rest on.
    """

    model: TracedModel
    shared: dict[str, Node]
    graph: Graph
    ledger: Ledger
    premises: Sequence[Premise] = ()

    def derive(self, weights: Any, names: Collection[str] | None = None) -> Iterator[tuple[str, np.ndarray]]:
        """Computes the shared arrays, or the named ones, one at a time. It proves all premises first."""
        self.prove(weights)
        values = self._values_by_name(weights)
        for name in self.shared if names is None else names:
            value = hoist.compute(self.shared[name], values)
            if not np.all(value < np.inf):  # Minus infinity is a mask.
                raise UsageError(
                    "The weights hold NaN or infinity, which SPU would turn into other numbers. "
                    "`mpc-approx check` names the layer."
                )
            yield name, value

    def prove(self, weights: Any) -> None:
        """Raises `RangeError` unless these weights keep every narrow circuit within its range, on every input."""
        values = self._values_by_name(weights)

        @functools.lru_cache(maxsize=8)  # Queries, keys and values often come from one matrix.
        def value_of(node: Node) -> np.ndarray:
            return node.value if node.is_constant else hoist.compute(node, values)

        for premise in self.premises:
            premise.prove(value_of)

    def shared_values(self, weights: Any) -> list[np.ndarray]:
        """The first operands of `graph`. Unlike `derive`, this lets NaN pass, so that its cause can be sought."""
        values = self._values_by_name(weights)
        return [hoist.compute(node, values) for node in self.shared.values()]

    def _values_by_name(self, weights: Any) -> dict[int | str, Any]:
        names = (node.params["name"] for node in self.model.weight_nodes)
        return dict(zip(names, self.model.weight_values(weights), strict=True))

    def emit(self, operands: Sequence[Any]) -> Any:
        """Runs `graph` in JAX, and gives the results the structure that the function gave them."""
        return self.model.trace.unflatten(emit(self.graph, operands))

    @functools.cached_property
    def for_derivatives(self) -> OptimizedProgram:
        """A program with the same values, whose derivatives follow `stop_gradient` and custom rules."""
        if not capture.has_derivative_rules(self.model.trace.jaxpr):
            return self
        return optimize_model(self.model.for_derivatives(), Ledger(self.ledger.policy), proven=())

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
    arguments = Arguments.of(numbers_as_arrays((weights, *inputs)), {})
    weight_count = len(arrays_of(weights))
    roles = [WEIGHT] * weight_count
    for position, argument in enumerate(inputs):
        roles += [PUBLIC if position in public else SECRET] * len(arrays_of(argument))
    try:
        if under == "prepare":
            guarded = stand_ins.trace_with_secrets_as_weights(function, arguments, roles)
        else:
            guarded = stand_ins.trace_refusing_secrets(function, arguments)
    except TypeError as error:
        if _needs_a_value(error) and any(not array.shape for array in arguments.arrays):
            raise UsageError(
                "The function needs the value of a weight or an input while it is traced, as for a shape or an `if`. "
                "Python numbers among them are secret too: if one is a setting, close over it instead. "
                f"JAX says: {str(error).splitlines()[0]}"
            ) from error
        raise

    graph, closed_over = guarded.trace.graph, guarded.used
    weight_nodes, input_nodes = (*graph.inputs[:weight_count], *closed_over), graph.inputs[weight_count : len(roles)]
    graph = dataclasses.replace(graph, inputs=(*weight_nodes, *input_nodes))
    return TracedModel(guarded.trace, graph, weight_nodes, input_nodes, tuple(closed_over.values()))


def _needs_a_value(error: TypeError) -> bool:
    """JAX has classes of its own for this, but reports a traced shape as a plain `TypeError`."""
    return isinstance(error, jax.errors.JAXTypeError) or "concrete values" in str(error)


def optimize_model(model: TracedModel, ledger: Ledger, proven: Collection[str] | None = None) -> OptimizedProgram:
    """The program that runs. A baseline, like a model traced under `approximate()`, shares its weights as they are.

    `proven` limits the narrow circuits to those whose premises have these names.
    """
    graph = pipeline.optimize(model.graph, ledger)
    if ledger.baseline or not any(node.is_weight for node in model.weight_nodes):
        shared = {f"w{place}": node for place, node in enumerate(model.weight_nodes)}
        return OptimizedProgram(model, shared, graph, ledger)
    premises: list[Premise] = []
    if ledger.policy.rewrites and not ledger.policy.wide:
        graph, premises = narrow(graph, proven)
    return OptimizedProgram(model, *hoist.hoist(graph), ledger, premises)
