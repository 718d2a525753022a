"""`prepare`: the weights' owner does its part in the clear, and SPU runs the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mpc_approx.compiler import hoist, pipeline
from mpc_approx.compiler.emit import emit
from mpc_approx.compiler.graph import PUBLIC, SECRET, WEIGHT, Graph, Node
from mpc_approx.compiler.passes.choose import scope_name
from mpc_approx.compiler.tracing.trace import (
    Trace,
    is_array,
    require_jax_function,
    trace_function,
    warn_of_public_weights,
    with_arrays,
)
from mpc_approx.errors import UsageError
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.rules import Policy, as_policy

# What `run` emits is final. If an outer `approximate()` sees it, this keeps that from choosing again.
_FINAL = Ledger(Policy("exact"))


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if is_array(x) else x, tree)


def trace_model(
    function: Callable[..., Any], weights: Any, inputs: tuple[Any, ...], public: Collection[int] = ()
) -> Trace:
    """Traces `function(weights, *inputs)`. The weights come first among the graph's inputs."""
    require_jax_function(function)
    roles = [WEIGHT, *(PUBLIC if i in public else SECRET for i in range(len(inputs)))]
    counts = [sum(map(is_array, jax.tree.leaves(argument))) for argument in (weights, *inputs)]
    flat, arrays = with_arrays(function, (weights, *inputs))
    return trace_function(flat, arrays, np.repeat(roles, counts).tolist())


@dataclass(frozen=True)
class Plan:
    """The two halves of a function, for inputs of one shape."""

    trace: Trace
    shared: dict[str, Node]
    graph: Graph
    ledger: Ledger

    def derive(self, weights: Any, names: Collection[str] | None = None) -> Iterator[tuple[str, np.ndarray]]:
        leaves = list(filter(is_array, jax.tree.leaves(weights)))
        for name in self.shared if names is None else names:
            value = hoist.compute(self.shared[name], leaves)
            if not np.isfinite(value).all():
                raise UsageError(
                    "The weights hold NaN or infinity, which SPU would turn into other numbers. "
                    "`mpc-approx check` names the layer."
                )
            yield name, value


class Program:
    """The half that runs on SPU, called as `run(shared, *inputs)`. It holds the weights' shapes, but no weight."""

    def __init__(self, function: Callable[..., Any], weights: Any, policy: Policy, public: Collection[int]) -> None:
        self.function, self.weights, self.policy, self.public = function, shapes_of(weights), policy, tuple(public)
        self.__name__ = "prepared"
        self._plans: dict[Any, Plan] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def plan(self, *inputs: Any) -> Plan:
        # A Python number is traced as the array that it will be on SPU, so that it never becomes a constant.
        inputs = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, int | float) else x, inputs)
        leaves, tree = jax.tree.flatten(inputs)
        key = tree, *((x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) if is_array(x) else x for x in leaves)
        if key not in self._plans:
            trace, ledger = trace_model(self.function, self.weights, inputs, self.public), Ledger(self.policy)
            warn_of_public_weights(trace.graph)
            self._plans[key] = Plan(trace, *hoist.hoist(pipeline.optimize(trace.graph, ledger)), ledger)
        return self._plans[key]

    def __call__(self, shared: Mapping[str, Any], *inputs: Any) -> Any:
        plan = self.plan(*inputs)
        if not isinstance(shared, Mapping) or not plan.shared.keys() <= shared.keys():
            raise UsageError(
                "These are not the prepared weights for inputs of this shape. Pass `prepared.weights`, not the "
                "model's own; if you did, call prepare() again with inputs like these."
            )
        arrays = [
            *(shared[name] for name in plan.shared),
            *(x for x in jax.tree.leaves(inputs) if not isinstance(x, str)),
        ]
        with jax.named_scope(scope_name(_FINAL)):
            return plan.trace.unflatten(emit(plan.graph, arrays))


def _derive(program: Program, inputs: tuple[Any, ...], weights: Any) -> dict[str, np.ndarray]:
    if jax.tree.leaves(shapes_of(weights)) != jax.tree.leaves(program.weights):
        raise UsageError(
            "These weights differ in shape or dtype from those given to prepare(). Prepare again with these."
        )
    return dict(program.plan(*inputs).derive(weights))


class Prepared:
    """What `prepare` returns. It unpacks as `weights, run`.

    Attributes:
      run: the function for SPU, called as `run(shared_weights, *inputs)`.
      derive: maps the original weights to `weights`, for an owner in another process.
      result: the shapes and dtypes that `run` returns for the example inputs.
      counts, remaining: as on `approximate()`.
    """

    def __init__(self, run: Program, weights: Any, inputs: tuple[Any, ...]) -> None:
        self.run, self.plan, self._original = run, run.plan(*inputs), weights
        shapes = shapes_of(jax.tree.map(lambda x: np.asarray(x) if isinstance(x, int | float) else x, inputs))
        self.derive = functools.partial(_derive, run, shapes)
        self.result = self.plan.trace.unflatten(
            [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in self.plan.graph.outputs]
        )
        self.counts, self.remaining = self.plan.ledger.counts, self.plan.ledger.remaining

    @functools.cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """The arrays to share. They are as secret as the original weights."""
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(self._original)):
            raise UsageError("prepare() was given only the weights' shapes. Let their owner call `derive(weights)`.")
        return self.derive(self._original)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.weights, self.run))


def prepare(
    function: Callable[..., Any],
    weights: Any,
    *inputs: Any,
    policy: Policy | str | None = None,
    public: Collection[int] = (),
) -> Prepared:
    """Splits `function(weights, *inputs)` into what the weights' owner does in the clear, and what SPU runs.

        shared, run = mpc_approx.prepare(forward, params, ids)
        logits = spu_device(run)(shared, ids)

    Args:
      function: a JAX function whose first argument is the weights.
      weights: a tree of arrays, or of `jax.ShapeDtypeStruct` where the caller is not their owner.
      *inputs: examples, of which only shapes and dtypes are read. `run` takes other lengths too.
      policy: a `Policy` or a preset's name.
      public: the positions among `inputs` of those that all parties may know.
    """
    prepared = Prepared(Program(function, weights, as_policy(policy), public), weights, inputs)
    prepared.plan.ledger.warn_if_idle()
    return prepared
