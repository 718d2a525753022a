"""`prepare`: the weights' owner does its part in the clear, and SPU runs the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from mpc_approx.compiler.passes.choose import scope_name
from mpc_approx.compiler.program import OptimizedProgram, optimize_model, trace_model
from mpc_approx.compiler.tracing.trace import warn_of_public_weights
from mpc_approx.errors import UsageError
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.rules import Policy, as_policy
from mpc_approx.support.arrays import arrays_of, is_array, shapes_of

# What `run` emits is final. If an outer `approximate()` sees it, this keeps that from choosing again.
_FINAL = Ledger(Policy("exact"))


class PreparedFunction:
    """The half that runs on SPU, called as `run(shared, *inputs)`. It holds the weights' shapes, but no weight."""

    def __init__(self, function: Callable[..., Any], weights: Any, policy: Policy, public: Collection[int]) -> None:
        self.function, self.weights, self.policy, self.public = function, shapes_of(weights), policy, tuple(public)
        self.__name__ = "prepared"
        self._plans: dict[Any, OptimizedProgram] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def program(self, *inputs: Any) -> OptimizedProgram:
        inputs = shapes_of(inputs)
        leaves, tree = jax.tree.flatten(inputs)
        key = tree, *((x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) if is_array(x) else x for x in leaves)
        if key not in self._plans:
            model = trace_model(self.function, self.weights, inputs, self.public)
            warn_of_public_weights(model.graph)
            self._plans[key] = optimize_model(model, Ledger(self.policy))
        return self._plans[key]

    def __call__(self, shared: Mapping[str, Any], *inputs: Any) -> Any:
        plan = self.program(*inputs)
        if not isinstance(shared, Mapping) or not plan.shared.keys() <= shared.keys():
            raise UsageError(
                "These are not the prepared weights for inputs of this shape. Pass `prepared.weights`, not the "
                "model's own; if you did, call prepare() again with inputs like these."
            )
        arrays = [
            *(shared[name] for name in plan.shared),
            *arrays_of(inputs),
        ]
        with jax.named_scope(scope_name(_FINAL)):
            return plan.emit(arrays)


def _derive(program: PreparedFunction, inputs: tuple[Any, ...], weights: Any) -> dict[str, np.ndarray]:
    if jax.tree.leaves(shapes_of(weights)) != jax.tree.leaves(program.weights):
        raise UsageError(
            "These weights differ in shape or dtype from those given to prepare(). Prepare again with these."
        )
    return dict(program.program(*inputs).derive(weights))


class Prepared:
    """What `prepare` returns. It unpacks as `weights, run`.

    Attributes:
      run: the function for SPU, called as `run(shared_weights, *inputs)`.
      derive: maps the original weights to `weights`, for an owner in another process.
      result: the shapes and dtypes that `run` returns for the example inputs.
      counts, remaining: as on `approximate()`.
    """

    def __init__(self, run: PreparedFunction, weights: Any, inputs: tuple[Any, ...]) -> None:
        self.run, self.program, self._original = run, run.program(*inputs), weights
        self.plan = self.program
        self.derive = functools.partial(_derive, run, shapes_of(inputs))
        self.result = self.program.result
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
    prepared = Prepared(PreparedFunction(function, weights, as_policy(policy), public), weights, inputs)
    prepared.plan.ledger.warn_if_idle()
    return prepared
