"""What a module computes for inputs of one shape, as a list of PyTorch's operations that JAX can replay."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx.compiler.tracing.pytorch.operations import OPERATIONS
from mpc_approx.compiler.tracing.pytorch.operations.table import cast
from mpc_approx.errors import UsageError


@dataclass(frozen=True, eq=False)
class Variable:
    """A weight, an input, or a step's result."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def in_jax(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jax.dtypes.canonicalize_dtype(self.dtype))


@dataclass(frozen=True)
class Step:
    """One call of an entry of the table. Among its arguments, a NumPy array is a public constant."""

    operation: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    results: Variable | Sequence[Variable]
    path: str

    @property
    def operands(self) -> list[Variable]:
        return variables_in([self.args, self.kwargs])


@dataclass(frozen=True)
class Recording:
    weights: Mapping[str, Variable]
    inputs: Sequence[Variable]
    steps: Sequence[Step]
    output: Any  # In the structure that the function returns.

    def replay(self, weights: Mapping[str, Any], inputs: Sequence[Any]) -> Any:
        given = [(variable, weights[name]) for name, variable in self.weights.items()]
        given += zip(self.inputs, inputs, strict=True)
        values = {variable: jnp.asarray(cast(x, variable.in_jax.dtype)) for variable, x in given}
        last_reader = {variable: step for step in self.steps for variable in step.operands}
        returned = set(jax.tree.leaves(jax.tree.map(lambda x: x if isinstance(x, Variable) else None, self.output)))

        def read(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return cast(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
            return values[leaf] if isinstance(leaf, Variable) else leaf

        for step in self.steps:
            values.update(zip(variables_in(step.results), _apply(step, read), strict=True))
            for variable in set(step.operands) - returned:
                if last_reader[variable] is step:
                    del values[variable]
        return jax.tree.map(lambda x: jnp.asarray(read(x)) if isinstance(x, Variable | np.ndarray) else x, self.output)


def pruned(
    weights: Mapping[str, Variable], inputs: Sequence[Variable], steps: Sequence[Step], output: Any
) -> Recording:
    """A recording of only the steps and weights that the output needs."""
    needed, kept = set(variables_in(jax.tree.leaves(output))), []
    for step in reversed(steps):
        if not needed.isdisjoint(variables_in(step.results)):
            needed.update(step.operands)
            kept.append(step)
    return Recording({name: x for name, x in weights.items() if x in needed}, inputs, kept[::-1], output)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Maps over an operation's arguments or results."""
    if isinstance(tree, list):
        return [map_leaves(function, each) for each in tree]
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, each) for each in tree)
    if isinstance(tree, dict):
        return {name: map_leaves(function, each) for name, each in tree.items()}
    return function(tree)


def leaves_of(tree: Any, kind: type) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def variables_in(tree: Any) -> list[Variable]:
    return leaves_of(tree, Variable)


def place(path: str) -> str:
    return f"module {path!r}" if path else "the top module"


def _apply(step: Step, read: Callable[[Any], Any]) -> list[jax.Array]:
    expected = [variable.in_jax for variable in variables_in(step.results)]
    is_single = isinstance(step.results, Variable)
    with jax.named_scope(step.path) if step.path else contextlib.nullcontext():
        try:
            args, kwargs = map_leaves(read, (step.args, step.kwargs))
            results = OPERATIONS[step.operation](expected[0] if is_single else expected, *args, **kwargs)
        except UsageError as error:
            raise UsageError(f"PyTorch's {step.operation}, in {place(step.path)}: {error}") from None
        pairs = zip([results] if is_single else results, expected, strict=True)
        arrays = [jnp.asarray(cast(result, out.dtype)) for result, out in pairs]
    assert [x.shape for x in arrays] == [out.shape for out in expected], f"{step.operation} gave a wrong shape"
    return arrays
