"""Argmax and top-k along the last axis. The first index wins a tie."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from mpc_approx.circuit.cost import Cost, price
from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.circuit.together import negative_together
from mpc_approx.kernels.lookup import one_hot, one_hot_cost
from mpc_approx.kernels.matmul import stacked_matmul, weighted_rows
from mpc_approx.kernels.networks import Comparator, selection_network
from mpc_approx.kernels.tournament import first_maximum, maxima

# In a long row, argmax first finds the maxima of groups of this size without indices, which saves a product per entry.
_GROUP = 16
# A network is not even priced for rows that are longer than this many times k: there, groups are far cheaper.
_MAX_NETWORK_RATIO = 32
# A network has dozens of layers, which take long to compile and are slow between hosts. So it must win by this factor.
_NETWORK_HANDICAP = 2
_COMPARISON, _PRODUCT = price("compare") + price("convert_bit"), price("multiply")


@dataclass(frozen=True)
class Argmax(Replacement):
    dtype: DTypeLike = np.int32
    is_exact = True
    mixed_axes = 1

    @property
    def name(self) -> str:
        return "argmax"

    def exact(self, x: Array) -> Array:
        return lax.argmax(x, x.ndim - 1, self.dtype)

    def circuit(self, x: Fixed) -> Fixed:
        *outer, n = x.shape
        if n < _GROUP**2:
            return first_maximum(x)
        groups = _grouped(x, _GROUP, filler=x.slice(n - 1))
        best_group = first_maximum(maxima([groups])[0].reshape(*outer, -1))
        members = weighted_rows(one_hot(best_group, groups.shape[-2]), groups)
        return best_group * _GROUP + first_maximum(members)


@dataclass(frozen=True)
class TopK(Replacement):
    """`lax.top_k`, by whichever of three methods costs least. SPU's own top-k would show the ties among the values."""

    k: int
    is_exact = True
    mixed_axes = 1

    @property
    def name(self) -> str:
        return "top_k"

    def exact(self, x: Array) -> tuple[Array, Array]:
        return lax.top_k(x, self.k)

    def circuit(self, x: Fixed) -> list[Fixed]:
        # As ring elements the values are integers, so a difference of 1 can break a tie and change nothing else.
        values, indices = _top(x.relabelled(0).reshape(-1, x.shape[-1]), self.k)
        return [part.reshape(*x.shape[:-1], self.k) for part in (values.relabelled(x.degree), indices)]


class _Top(NamedTuple):
    """The k largest of each row, largest first, and where they stood."""

    values: Fixed
    indices: Fixed


class _Method(NamedTuple):
    run: Callable[[Fixed, int], _Top]
    cost: Cost


def _top(x: Fixed, k: int) -> _Top:
    return _cheapest(*x.shape, k).run(x, k)


@functools.cache
def _cheapest(rows: int, n: int, k: int) -> _Method:
    methods = [_Method(_top_by_rank, _cost_by_rank(rows, n, k))]
    if n > 2 * k:
        methods.append(_Method(_top_by_groups, _cost_by_groups(rows, n, k)))
    best = min(methods, key=lambda method: method.cost.weight)
    if 1 < n <= _MAX_NETWORK_RATIO * k:
        network = _Method(_top_by_network, _cost_by_network(rows, n, k))
        if _NETWORK_HANDICAP * network.cost.weight < best.cost.weight:
            return network
    return best


def _top_by_rank(x: Fixed, k: int) -> _Top:
    """Compares all pairs at once, which takes the fewest messages. An entry's rank is the number that beat it."""
    n = x.shape[-1]

    def rolled(values: Fixed, shift: int) -> Fixed:
        return values.map(lambda a: jnp.roll(a, shift, -1))

    # Each entry meets the one that lies 1, 2, … places further on. One that wrapped round is earlier, and wins a tie.
    shifts = range(1, n // 2 + 1)
    differences = [x - rolled(x, -shift) - (np.arange(n) + shift >= n).astype(int) for shift in shifts]
    rank = x.constant(0).broadcast_to(x.shape)
    for shift, is_beaten in zip(shifts, negative_together(differences) if shifts else [], strict=True):
        rank = rank + is_beaten
        if 2 * shift < n:  # At half the length, the other entry of the pair has made the comparison too.
            rank = rank + rolled(1 - is_beaten, shift)
    places = one_hot(rank, min(k + 1, n)).slice(0, k)
    return _Top(weighted_rows(x, places), places.transposed.pick(np.arange(n)))


def _cost_by_rank(rows: int, n: int, k: int) -> Cost:
    return _COMPARISON.stacked(rows * n * (n // 2)) + one_hot_cost(k + 1, rows * n) + _PRODUCT.stacked(rows * k)


def _top_by_groups(x: Fixed, k: int) -> _Top:
    """The k largest lie in the k groups with the largest maxima, so two shorter problems find them."""
    rows, n = x.shape
    size = _group_size(n, k)
    # Below any entry, even a negative score plus a mask that SPU has saturated.
    lowest = (x.constant(-np.inf) - 2**30).relabelled(0)
    groups = _grouped(x, size, filler=lowest)
    best_groups = _top(maxima([groups])[0].reshape(rows, -1), k).indices
    best_groups = -_top(-best_groups, k).values  # Back in their order, so that ties still go to the first index.
    candidates = stacked_matmul(one_hot(best_groups, groups.shape[1]), groups).reshape(rows, -1)
    values, places = _top(candidates, k)
    origins = (best_groups.column * size + np.arange(size)).reshape(rows, -1)
    return _Top(values, weighted_rows(origins, one_hot(places, k * size).transposed))


def _group_size(n: int, k: int) -> int:
    """This makes the two shorter problems about equally long."""
    return max(round(math.sqrt(n / k)), 2)


def _cost_by_groups(rows: int, n: int, k: int) -> Cost:
    size = _group_size(n, k)
    count, step = math.ceil(n / size), _COMPARISON + _PRODUCT
    cost = Cost(step.bytes * rows * (n - count), step.messages * math.ceil(math.log2(size)))
    for length in count, k * size:
        cost += _cheapest(rows, length, k).cost + one_hot_cost(length, rows * k) + _PRODUCT.stacked(rows * k)
    return cost + _cheapest(rows, k, k).cost


def _top_by_network(x: Fixed, k: int) -> _Top:
    """Runs a comparator network, which takes the fewest bytes where k is large."""
    rows, n = x.shape
    network = selection_network(n, k)
    indices = x.constant(np.arange(n)[:, None]).broadcast_to((n, rows))
    # One pair of a value and an index for each wire and row. Layers leave the wires in an order of their own.
    pairs, place_of_wire = concatenate([x.transposed.column, indices.column]), np.arange(n)
    for layer in network.layers:
        layer = tuple(sorted(layer, key=lambda comparator: comparator.in_order))
        compared = [each.upper for each in layer] + [each.lower for each in layer]
        wires = np.concatenate([compared, np.setdiff1d(np.arange(n), compared)]).astype(int)
        pairs = _compare_and_swap(_take(pairs, place_of_wire[wires]), layer)
        place_of_wire = np.argsort(wires)
    top = _take(pairs, place_of_wire[list(network.outputs)])
    return _Top(top.slice(0, 1).sum().transposed, top.slice(1).sum().transposed)


def _compare_and_swap(pairs: Fixed, layer: tuple[Comparator, ...]) -> Fixed:
    """One layer, on its upper wires, then its lower wires, then all others. Comparators `in_order` come last."""
    count, unsure = len(layer), sum(not comparator.in_order for comparator in layer)
    upper, lower = pairs.slice(0, count, axis=0), pairs.slice(count, 2 * count, axis=0)
    change = lower - upper
    margin = -change.slice(0, 1)
    if unsure:
        lower_wins_ties = change.slice(0, unsure, axis=0).slice(1) < 0
        margin = margin - lower_wins_ties.padded(0, count - unsure, axis=0)
    swap = (margin < 0) * change
    idle = [pairs.slice(2 * count, axis=0)] if 2 * count < pairs.shape[0] else []
    return concatenate([upper + swap, lower - swap, *idle], axis=0)


def _cost_by_network(rows: int, n: int, k: int) -> Cost:
    cost = Cost()
    for layer in selection_network(n, k).layers:
        unsure = sum(not comparator.in_order for comparator in layer)
        cost += _COMPARISON.stacked(rows * unsure) + _COMPARISON.stacked(rows * len(layer))
        cost += _PRODUCT.stacked(2 * rows * len(layer))
    return cost


def _take(x: Fixed, places: np.ndarray) -> Fixed:
    return x.map(lambda a: a[places.astype(np.int32)])


def _grouped(x: Fixed, size: int, filler: Fixed) -> Fixed:
    """The last axis split into groups of this size, the last of which is filled up."""
    *outer, n = x.shape
    padding = [filler.broadcast_to((*outer, -n % size))] if n % size else []
    return concatenate([x, *padding]).reshape(*outer, -1, size)
