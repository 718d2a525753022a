"""Which of the arrays that a function closes over are secret."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx.circuit.primitive import Kernel
from mpc_approx.compiler.tracing.closures import Closure, Reference
from mpc_approx.errors import UsageError
from mpc_approx.kernels.rows import compact
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.rules import Policy
from mpc_approx.support.arrays import is_random_key

T = TypeVar("T")

# An array with more distinct values than this is data, and not a setting such as a mean for each colour.
FEW_VALUES = 4
# Beyond this size, even few values are data if they follow no pattern, as in a matrix of ternary weights.
_MAX_IRREGULAR = 64
# Lists of more floats than this are arrays in all but type. Shorter ones are taken for the constants of a formula.
_MAX_LISTED_FLOATS = 32
_CHUNK = 1 << 16

# By `id`, because arrays cannot be hashed. An entry goes when its array does.
_public: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_secret: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_thread = threading.local()


def public(array: T) -> T:
    """Marks an array that a function closes over as one that all parties may read, and returns it.

        TABLE = mpc_approx.public(np.load("positions.npy"))

    The mark is on this very object, and not on copies or views of it.

    Args:
      array: a NumPy, JAX or PyTorch array, or a tree of them.
    """
    leaves, structure = jax.tree.flatten(array)
    originals = [getattr(_thread, "originals", {}).get(id(leaf), leaf) for leaf in leaves]
    if any(isinstance(leaf, Withheld) for leaf in originals):
        raise UsageError("This array was left out of a pickle as a secret. Call public() before the function is sent.")
    arrays = [leaf for leaf in originals if isinstance(leaf, np.ndarray | jax.Array) or is_from_torch(leaf)]
    if not arrays and not isinstance(array, np.generic | int | float):
        raise UsageError(f"public() marks arrays, and found none in this {type(array).__name__}. Use np.array.")
    _public.update((id(each), each) for each in arrays)
    is_unchanged = all(leaf is original for leaf, original in zip(leaves, originals, strict=True))
    return array if is_unchanged else structure.unflatten(originals)


def secret(tree: T) -> T:
    """Marks arrays as weights, so that they pass neither for settings nor, if read during a trace, for tables."""
    _secret.update((id(leaf), leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray | jax.Array))
    return tree


def is_public(array: object) -> bool:
    return array is not None and _public.get(id(array)) is array


def is_marked_secret(array: object) -> bool:
    return array is not None and _secret.get(id(array)) is array and not is_public(array)


def is_from_torch(value: object) -> bool:
    """Whether the value's class comes from PyTorch, which this does not import."""
    return any(str(kind.__module__).partition(".")[0] == "torch" for kind in type(value).__mro__)


def is_concrete_array(value: Any) -> bool:
    """Whether this is an array of numbers whose values are at hand."""
    if issubclass(type(value), np.ndarray):
        return jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool
    return issubclass(type(value), jax.Array) and not isinstance(value, jax.core.Tracer) and not value.is_deleted()


def looks_secret(array: np.ndarray | jax.Array) -> bool:
    """Whether an array holds more than a mask, a simple pattern or a few settings."""
    values = _numbers(array)
    distinct = _few_distinct(values)
    if distinct is None:
        return True
    if _is_mask(distinct) or values.size <= _MAX_IRREGULAR:
        return False
    in_order = values.ravel()
    return np.count_nonzero(in_order[1:] != in_order[:-1]) > values.size / 4


def _numbers(array: np.ndarray | jax.Array) -> np.ndarray:
    with jax.core.eval_context():
        return np.asarray(jax.random.key_data(array) if is_random_key(array.dtype) else array)


def _few_distinct(values: np.ndarray) -> np.ndarray | None:
    """The distinct values, or None if they are more than a few. For weights, the first few elements settle that."""
    values = compact(values)
    distinct, start, count = np.empty(0, values.dtype), 0, 4 * FEW_VALUES
    while start < values.size and len(distinct) <= FEW_VALUES:
        distinct = np.union1d(distinct, values.flat[start : start + count])
        start, count = start + count, _CHUNK
    return distinct if len(distinct) <= FEW_VALUES else None


def _is_mask(distinct: np.ndarray) -> bool:
    """Zeros and at most one other value, or all ones."""
    if 0 in distinct:
        return len(distinct) <= 2
    return bool(np.all(distinct == 1))


def _could_be_a_weight(array: np.ndarray | jax.Array) -> bool:
    """For an array that does not look secret by itself: a bias of two classes could be, and a mask or a key not."""
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return False
    distinct = _few_distinct(_numbers(array))
    return distinct is None or not _is_mask(distinct)


@dataclass(frozen=True, eq=False)
class Withheld:
    """What a pickle holds in the place of a secret array."""

    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True, eq=False)
class ClosedOver:
    """A secret array that a function closes over.

    Attributes:
      name: the way to it, which is the same in every process and says nothing of its value.
      references: all the slots that hold it.
    """

    name: str
    value: Any
    references: Sequence[Reference]

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.value.shape, self.value.dtype)

    def __repr__(self) -> str:
        return f"`{self.name}` of shape {self.abstract.shape}"


class ClosedOverArrays:
    """The arrays that a function can reach, other than through its arguments.

    Attributes:
      secret: those that must not become constants of a program.
      small: those with few values, which are taken for settings, but could be weights.
      marked: those that `public` has marked.
    """

    def __init__(self, function: Any) -> None:
        self._closure = closure = Closure(function, _is_leaf)
        arrays = [each for each in closure.objects.values() if is_concrete_array(each) or type(each) is Withheld]
        self.marked = [array for array in arrays if is_public(array)]
        unmarked = [array for array in arrays if not is_public(array)]
        plainly = {id(x): x for x in unmarked if type(x) is Withheld or is_marked_secret(x) or looks_secret(x)}
        small = [array for array in unmarked if id(array) not in plainly and _could_be_a_weight(array)]

        # What is stored together with a secret array, such as a small bias in a tree of weights, is secret too.
        slots = [reference for array in plainly.values() for reference in closure.references_to(array)]
        together = closure.data_in(closure.holders(slots, through=lambda reference: reference.is_data))

        self._taken: set[str] = set()
        self.secret = [self._named(closure.references_to(array)) for array in plainly.values()]
        self.secret += [self._named(closure.references_to(array)) for array in small if id(array) in together]
        self.secret += [self._named([reference]) for reference in self._numbers_beside(slots)]
        lists = (each for each in closure.objects.values() if _is_list_of_weights(each))
        self.secret += [self._named(closure.references_to(each)) for each in lists]
        self.small = [self._named(closure.references_to(array)) for array in small if id(array) not in together]

    def _numbers_beside(self, slots: Sequence[Reference]) -> Iterator[Reference]:
        """The floats in the same dicts, lists and tuples as these slots, but for a function's bound arguments."""
        closure = self._closure
        for holder in dict.fromkeys(reference.holder for reference in slots if reference.slot.kind == "item"):
            if not any(
                each.slot.kind in ("default", "part") for each in closure.references_to(closure.objects[holder])
            ):
                yield from (
                    each for each in closure.references[holder] if issubclass(type(each.value), float | np.floating)
                )

    def _named(self, references: Sequence[Reference]) -> ClosedOver:
        name = self._closure.name(references[0])
        while name in self._taken:  # Two functions may each have a variable of this name.
            name += "'"
        self._taken.add(name)
        value = references[0].value
        return ClosedOver(name, np.asarray(value) if isinstance(value, float | list) else value, references)

    @contextlib.contextmanager
    def replaced(self, arrays: Sequence[ClosedOver], stand_ins: Sequence[Any]) -> Iterator[Callable[..., Any]]:
        """The function with a stand-in for each of these arrays. Inside it, `public` gives the array back."""
        pairs = list(zip(arrays, stand_ins, strict=True))
        outer = getattr(_thread, "originals", {})
        _thread.originals = outer | {id(stand_in): array.value for array, stand_in in pairs}
        try:
            with self._closure.replaced([(slot, new) for array, new in pairs for slot in array.references]) as function:
                yield function
        finally:
            _thread.originals = outer

    def that_are_new(self) -> list[Any]:
        """The arrays that the function can reach now, but could not when it was searched."""
        now = Closure(self._closure.function, _is_leaf).objects.values()
        return [each for each in now if id(each) not in self._closure.objects and is_concrete_array(each)]


def _is_list_of_weights(value: Any) -> bool:
    """Whether this is what `tolist` or a JSON file makes of a secret array of floats."""
    first, size, outer = value, 1, set()
    while type(first) is list and first and id(first) not in outer:
        outer.add(id(first))
        first, size = first[0], size * len(first)
    if type(first) is not float or size <= _MAX_LISTED_FLOATS:
        return False
    if any(type(leaf) not in (float, int) for leaf in jax.tree.leaves(value)):
        return False
    try:
        return looks_secret(np.asarray(value))
    except ValueError:  # Its rows differ in length.
        return False


def _is_leaf(value: object) -> bool:
    arrays = np.ndarray, np.generic, np.dtype, jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, Withheld
    published = Kernel, Ledger, Policy
    return issubclass(type(value), arrays + published) or is_from_torch(value) or _is_list_of_weights(value)
