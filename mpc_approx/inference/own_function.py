"""A function of the user's own, whose weights are shared once, for inputs of any shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mpc_approx.errors import UsageError
from mpc_approx.inference.shared import Kind, SharedWeights
from mpc_approx.policy.rules import Policy
from mpc_approx.runtime.session import Session
from mpc_approx.support import files
from mpc_approx.support.arrays import arrays_of, dtype_on_spu, is_array

MAX_ELEMENTS = 2**24
_MAX_ARRAYS, _MAX_AXES, _MAX_DEPTH = 256, 8, 8
_DTYPES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), "float32", "float64")


class SharedFunction(SharedWeights):
    """`function(weights, *inputs)` with its weights shared. The client calls it, and the others call `serve`.

        with mpc_approx.SharedFunction(forward, weights) as private:
            y = private(x)

    Args:
      function: a JAX function whose first argument is the weights, such as `from_torch` returns.
      weights: a tree of arrays. Parties other than the owner need only a `jax.ShapeDtypeStruct` for each.
      policy: a `Policy` or a preset's name.
      session: where to run, if not on three parties on this machine. The caller closes it.
      max_elements: this party refuses a call whose inputs hold more numbers.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        weights: Any,
        *,
        policy: Policy | str | None = None,
        session: Session | None = None,
        max_elements: int = MAX_ELEMENTS,
    ) -> None:
        is_owner = session is None or "owner" in session.roles
        if is_owner and any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in arrays_of(weights)):
            raise UsageError("The owner needs the weights' values, and got only shapes. Load the weights there.")
        super().__init__(weights, lambda: weights, policy=policy, session=session)
        self.function, self.max_elements = function, max_elements

    def __call__(self, *inputs: Any) -> Any:
        """The function's result, which only the client learns. Inputs are arrays, in any tuples, lists and dicts."""
        inputs = _as_arrays(inputs, _MAX_DEPTH)
        with self.request("call", _Call(_describe(inputs))):
            return self.run("call", self.function, *inputs)

    @property
    def kinds(self) -> Mapping[str, Kind]:
        return {"call": Kind(_Call, _take_part)}


def _take_part(shared: SharedFunction, call: _Call) -> None:
    shared.run("call", shared.function, *call.shapes())


@dataclass(frozen=True)
class _Array:
    shape: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        if self.dtype not in _DTYPES:
            raise UsageError(f"An input's dtype must be one of {', '.join(_DTYPES)}")
        if len(self.shape) > _MAX_AXES or min(self.shape, default=1) < 1:
            raise UsageError(f"An input may have up to {_MAX_AXES} axes, and none may be empty")


@dataclass(frozen=True)
class _Call:
    """All that the other parties learn of a call: the inputs' nesting, keys, shapes and dtypes."""

    inputs: dict[str, Any]

    def shapes(self) -> tuple[Any, ...]:
        shapes = _rebuild(self.inputs, _MAX_DEPTH)
        if not isinstance(shapes, tuple):
            raise UsageError("The client's request must list the inputs in a tuple.")
        return shapes

    def check(self, shared: SharedFunction) -> None:
        arrays = jax.tree.leaves(self.shapes())
        elements = sum(math.prod(array.shape) for array in arrays)
        if len(arrays) > _MAX_ARRAYS or elements > shared.max_elements:
            raise UsageError(
                f"The inputs hold {elements:,} numbers in {len(arrays)} arrays, and the most is "
                f"{shared.max_elements:,} in {_MAX_ARRAYS}. Send less at a time, or raise max_elements at every party."
            )


def _as_arrays(tree: Any, depth: int) -> Any:
    """The inputs as NumPy arrays in plain containers, which every party can rebuild from their description."""
    _require_depth(depth)
    if tree is None:
        return None
    if isinstance(tree, Mapping) and all(isinstance(key, str) for key in tree):
        return {key: _as_arrays(value, depth - 1) for key, value in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(_as_arrays(item, depth - 1) for item in tree)
    if hasattr(tree, "detach"):  # A PyTorch tensor.
        return tree.detach().cpu().numpy()
    if isinstance(tree, int | float) or (is_array(tree) and not isinstance(tree, jax.ShapeDtypeStruct)):
        return np.asarray(tree)
    raise UsageError(
        f"An input is a {type(tree).__name__}. Pass arrays and numbers, alone or in tuples, lists and dicts with "
        "strings as keys. Let the function close over a setting."
    )


def _describe(tree: Any) -> Any:
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {"dict": {key: _describe(value) for key, value in tree.items()}}
    if isinstance(tree, tuple | list):
        return {type(tree).__name__: [_describe(item) for item in tree]}
    return {"array": {"shape": tree.shape, "dtype": str(dtype_on_spu(tree.dtype))}}


def _rebuild(description: Any, depth: int) -> Any:
    _require_depth(depth)
    match description:
        case None:
            return None
        case {"dict": dict(entries)}:
            return {key: _rebuild(value, depth - 1) for key, value in entries.items()}
        case {"tuple": list(items)}:
            return tuple(_rebuild(item, depth - 1) for item in items)
        case {"list": list(items)}:
            return [_rebuild(item, depth - 1) for item in items]
        case {"array": dict(fields)}:
            array = files.validate(_Array, fields, "The client's request")
            return jax.ShapeDtypeStruct(array.shape, np.dtype(array.dtype))
    raise UsageError("The client's request does not describe arrays.")


def _require_depth(depth: int) -> None:
    if depth < 0:
        raise UsageError(f"The inputs are nested more than {_MAX_DEPTH} deep. Pass arrays in flatter containers.")
