"""What a model needs of the framework that defines it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array
from jax.typing import ArrayLike

from mpc_approx.models.checkpoint import Expected
from mpc_approx.models.tensors import Tensors
from mpc_approx.support.arrays import AnyArray

# A tree of arrays, or of their shapes. Its structure is the backend's own.
Weights = Any


class Encoded(NamedTuple):
    """What an encoder-decoder keeps of its prompt."""

    hidden: Array
    # None if no prompt is padded.
    mask: ArrayLike | None
    # Cross-attention's keys and values. The first call to the decoder computes them, and later calls reuse them.
    projections: dict[str, Array]


class Cache(NamedTuple):
    """What the decoder keeps between calls."""

    # Every layer's keys and values, each of the shape (batch, slots, ...), or nothing before the first call.
    past: list[Array]
    encoded: Encoded | None


class Backend(Protocol):
    route: str

    @property
    def input_names(self) -> Sequence[str]:
        """The names of the model's arguments, in the order in which `call` takes them."""

    @property
    def can_generate(self) -> bool: ...

    @property
    def max_length(self) -> int | None:
        """How many positions the model has, if it states a limit."""

    @property
    def shapes(self) -> Weights:
        """From the configuration alone."""

    @property
    def expected(self) -> Expected: ...

    def arrange(self, tensors: Tensors) -> Weights:
        """Puts the expected tensors into the structure of `shapes`."""

    def call(self, weights: Weights, args: Sequence[Any], kwargs: Mapping[str, Any], positions: int) -> Any:
        """The model's outputs, by name or by index. All positions are below `positions`."""

    def encode(self, weights: Weights, ids: ArrayLike, mask: ArrayLike) -> Array:
        """The encoder's last hidden state."""

    def decode(
        self, weights: Weights, ids: AnyArray, mask: AnyArray, positions: AnyArray, cache: Cache
    ) -> tuple[Array, Cache]:
        """The logits after each of `ids`, and the cache with their keys and values appended.

        Args:
          ids, positions: of the shape (batch, new tokens). Positions count from 0, and skip padding.
          mask: which of the cache's slots, and then of the new tokens, are not padding.
        """


@jax.tree_util.register_pytree_node_class
class Outputs(dict[str, Any]):
    """A model's outputs by name, attribute or index, as transformers gives them."""

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The model has no output {name!r}, only {', '.join(self)}.")
        return self[name]

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[str, ...]]:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Sequence[Any]) -> Outputs:
        return cls(zip(names, values, strict=True))
