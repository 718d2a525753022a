"""Argmax and top-k along the last axis. The first index wins a tie."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.circuit.together import negative_together
from mpc_approx.kernels.lookup import one_hot
from mpc_approx.kernels.matmul import stacked_matmul, weighted_rows
from mpc_approx.kernels.tournament import first_maximum, maxima

# Long rows first play in groups of this size without carrying indices, which saves a product per entry.
_GROUP = 16


@dataclass(frozen=True)
class Argmax(Replacement):
    dtype: Any = np.int32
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
        groups = _grouped(x, _GROUP, x.slice(n - 1))
        leader = first_maximum(maxima([groups])[0].reshape(*outer, -1))
        return leader * _GROUP + first_maximum(weighted_rows(one_hot(leader, groups.shape[-2]), groups))


@dataclass(frozen=True)
class TopK(Replacement):
    k: int
    is_exact = True
    mixed_axes = 1

    @property
    def name(self) -> str:
        return "top_k"

    def exact(self, x: Array) -> Any:
        return lax.top_k(x, self.k)

    def circuit(self, x: Fixed) -> list[Fixed]:
        rows = x.relabelled(0).reshape(-1, x.shape[-1])
        # Below any entry, even a negative score plus a mask that SPU has saturated.
        floor = (x.constant(-np.inf) - 2**30).relabelled(0)
        values, indices = _top(rows, self.k, floor)
        return [part.reshape(*x.shape[:-1], self.k) for part in (values.relabelled(x.degree), indices)]


def _top(x: Fixed, k: int, floor: Fixed) -> tuple[Fixed, Fixed]:
    """The k largest of each row lie in the k groups with the largest maxima, so two shorter problems find them."""
    rows, n = x.shape
    if n <= max(3 * k, 12):
        return _top_by_rank(x, k)
    size = max(round(math.sqrt(n / k)), 2)
    groups = _grouped(x, size, floor)
    _, leaders = _top(maxima([groups])[0].reshape(rows, -1), k, floor)
    leaders = -_top_by_rank(-leaders, k)[0]  # Back in their order, so that ties still go to the first index.
    values, places = _top(stacked_matmul(one_hot(leaders, groups.shape[1]), groups).reshape(rows, -1), k, floor)
    origins = (leaders.column * size + np.arange(size)).reshape(rows, -1)
    return values, weighted_rows(origins, one_hot(places, k * size).transposed)


def _top_by_rank(x: Fixed, k: int) -> tuple[Fixed, Fixed]:
    """Compares all pairs at once: each entry with the one that lies 1, 2, … places further on, wrapping round."""
    n = x.shape[-1]

    def rolled(values: Fixed, shift: int) -> Fixed:
        return values.map(lambda a: jnp.roll(a, shift, -1))

    shifts = range(1, n // 2 + 1)
    rank = x.constant(0).broadcast_to(x.shape)
    # Entries are integers here, so subtracting 1 gives a tie to a rival that wrapped round to an earlier place.
    differences = [x - rolled(x, -shift) - (np.arange(n) + shift >= n).astype(int) for shift in shifts]
    for shift, beaten in zip(shifts, negative_together(differences) if n > 1 else [], strict=True):
        rank = rank + beaten + (rolled(1 - beaten, shift) if 2 * shift < n else 0)
    places = one_hot(rank, min(k + 1, n)).slice(0, k)
    return weighted_rows(x, places), places.transposed.pick(np.arange(n))


def _grouped(x: Fixed, size: int, filler: Fixed) -> Fixed:
    *outer, n = x.shape
    padding = [filler.broadcast_to((*outer, -n % size))] if n % size else []
    return concatenate([x, *padding]).reshape(*outer, -1, size)
