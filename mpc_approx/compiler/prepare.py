"""`prepare`: the weights' owner does its part in the clear, and SPU runs the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from mpc_approx.compiler import whole_program
from mpc_approx.compiler.program import OptimizedProgram, optimize_model, trace_model
from mpc_approx.compiler.tracing import pickling, secrecy
from mpc_approx.compiler.tracing.closures import Sealed
from mpc_approx.compiler.tracing.derivatives import jvp_for_rule
from mpc_approx.errors import UsageError
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.rules import Policy, as_policy
from mpc_approx.support.arrays import arrays_of, dtype_on_spu, is_array, shapes_of

# How many shapes of input a `run` keeps its program for.
MAX_PROGRAMS = 8


class PreparedFunction(Sealed):
    """The half that runs on SPU, called as `run(shared, *inputs)`. Its pickle holds shapes, but no weight."""

    def __init__(
        self,
        function: Callable[..., Any],
        weights: Any,
        policy: Policy,
        public: Collection[int],
        proven: frozenset[str] | None = None,
    ) -> None:
        self._function, self._policy, self._public = function, policy, tuple(public)
        self.weight_shapes = shapes_of(weights)
        self.__name__ = "prepared"
        self._closes_over_weights = False
        # The premises of the first program, which the owner proves. Programs for other shapes may rest on no others.
        self._proven = proven
        self._cached_program = functools.lru_cache(MAX_PROGRAMS)(self._new_program)

    def __reduce__(self) -> tuple[Any, ...]:
        function = pickling.dumps_without_secrets(self._function, small_too=self._closes_over_weights)
        return _unpickled, (function, self.weight_shapes, self._policy, self._public, self._proven)

    def program(self, *inputs: Any) -> OptimizedProgram:
        """The program for inputs of these shapes."""
        leaves, structure = jax.tree.flatten(shapes_of(inputs))
        return self._cached_program(structure, *map(_as_traced, leaves))

    def _new_program(self, structure: Any, *leaves: Any) -> OptimizedProgram:
        model = trace_model(self._function, self.weight_shapes, structure.unflatten(leaves), self._public)
        self._closes_over_weights |= bool(model.closed_over)
        program = optimize_model(model, Ledger(self._policy), self._proven)
        if self._proven is None:
            self._proven = frozenset(premise.name for premise in program.premises)
        return program

    def __call__(self, shared: Mapping[str, Any], *inputs: Any) -> Any:
        program = self.program(*inputs)

        @jax.custom_jvp
        def run(shared: Mapping[str, Any], arrays: Sequence[Any]) -> Any:
            with whole_program.finished():
                return _emit(program, shared, arrays)

        def derivative(operands: Any, tangents: Any) -> Any:
            (shared, arrays), (shared_tangents, array_tangents) = operands, tangents
            if not all(isinstance(tangent, SymbolicZero) for tangent in shared_tangents.values()):
                raise UsageError(
                    "The shared arrays are computed from the weights, so their gradients are not the weights' own. "
                    "Take the gradient inside: prepare(jax.grad(function), weights, ...)."
                )
            with whole_program.differentiating(self._policy):
                return jvp_for_rule(lambda *each: _emit(program.for_derivatives, shared, each), arrays, array_tangents)

        run.defjvp(derivative, symbolic_zeros=True)
        _require_shared(program, shared)
        return run(dict(shared), arrays_of(inputs))

    def derive(self, input_shapes: Sequence[Any], weights: Any) -> dict[str, np.ndarray]:
        """The arrays to share, for the program that takes such inputs and for its derivative."""
        given, expected = (list(map(_as_traced, arrays_of(shapes_of(x)))) for x in (weights, self.weight_shapes))
        if given != expected:
            raise UsageError(
                "These weights differ in shape or dtype from those given to prepare(). Prepare again with these."
            )
        program = self.program(*input_shapes)
        shared = dict(program.derive(weights))
        for_derivatives = program.for_derivatives
        shared.update(for_derivatives.derive(weights, [name for name in for_derivatives.shared if name not in shared]))
        return shared


def _unpickled(function: bytes, *arguments: Any) -> PreparedFunction:
    return PreparedFunction(pickling.loads(function), *arguments)


def _as_traced(leaf: Any) -> Any:
    """The shape of a leaf with the dtype that JAX gives it, which for 64 bits is narrower than its own."""
    if is_array(leaf) and leaf.dtype.itemsize >= 8:
        return jax.ShapeDtypeStruct(leaf.shape, dtype_on_spu(leaf.dtype))
    return leaf


def _require_shared(program: OptimizedProgram, shared: object) -> None:
    if not isinstance(shared, Mapping) or not program.shared.keys() <= shared.keys():
        raise UsageError(
            "These are not the prepared weights for inputs of this shape. Pass `prepared.weights`, not the "
            "model's own; if you did, call prepare() again with inputs like these."
        )


def _emit(program: OptimizedProgram, shared: Mapping[str, Any], arrays: Sequence[Any]) -> Any:
    _require_shared(program, shared)
    return program.emit([*(shared[name] for name in program.shared), *arrays])


class Prepared:
    """What `prepare` returns. It unpacks as `weights, run`.

    Attributes:
      run: the function for SPU, called as `run(shared_weights, *inputs)`.
      derive: maps the original weights to `weights`, for an owner in another process.
      program: what `run` runs for the example inputs.
      result: the shapes and dtypes that `run` returns for the example inputs.
      counts, remaining: as on `approximate()`.
    """

    def __init__(self, run: PreparedFunction, weights: Any, inputs: tuple[Any, ...]) -> None:
        self.run, self.program, self._original = run, run.program(*inputs), weights
        self.derive = functools.partial(run.derive, shapes_of(inputs))
        self.result = self.program.result
        self.counts, self.remaining = self.program.ledger.counts, self.program.ledger.remaining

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

    Arrays that the function closes over are shared with the weights, unless they are marked with `mpc_approx.public`.

    Args:
      function: a JAX function whose first argument is the weights.
      weights: a tree of arrays and numbers, or of `jax.ShapeDtypeStruct` where the caller is not their owner.
      *inputs: examples, of which only shapes and dtypes are read. `run` takes other lengths too.
      policy: a `Policy` or a preset's name.
      public: the positions among `inputs` of those that all parties may know.
    """
    secrecy.secret(weights)  # However few their values, if a function closes over them too.
    prepared = Prepared(PreparedFunction(function, weights, as_policy(policy), public), weights, inputs)
    prepared.program.ledger.warn_of_unused_rules()
    return prepared
