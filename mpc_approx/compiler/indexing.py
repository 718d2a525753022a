"""XLA's general gather and scatter, spelt out as JAX functions over the one-hot kernels.

Both take an array of indices whose last axis has a *column* for each indexed axis of the operand. Each row of it
says where one *window* of the operand starts.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.kernels.lookup import Embed, Take
from mpc_approx.kernels.scatter import Scatter


@dataclass(frozen=True)
class Windows:
    """Where the windows lie in the operand."""

    # A window's length along each axis of the operand.
    sizes: tuple[int, ...]
    # The axis of the operand that each column indexes.
    columns: tuple[int, ...]
    # The axes of the array of windows that run within a window, and the operand's axes that it leaves out.
    window_axes: tuple[int, ...]
    collapsed: tuple[int, ...]
    # Pairs of an operand's axis and an axis of the indices along which its column just counts, as `vmap` makes them.
    batched: tuple[tuple[int, int], ...] = ()
    # Pairs of an operand's axis and the one start that all windows have on it, which is known and in bounds.
    fixed: tuple[tuple[int, int], ...] = ()

    @property
    def varying(self) -> list[int]:
        """The axes of the operand whose starts must be looked up."""
        return [axis for axis in self.columns if axis not in dict(self.batched) and axis not in dict(self.fixed)]

    def index_order(self, indices: Array) -> list[int]:
        """The axes of the indices but the last, the batched ones first."""
        first = [axis for _, axis in self.batched]
        return first + [axis for axis in range(indices.ndim - 1) if axis not in first]

    def starts(self, operand: Array, indices: Array) -> dict[int, Array]:
        """For each varying axis, the windows' starts as (batch, count)."""
        batch = math.prod(operand.shape[axis] for axis, _ in self.batched)
        rows = indices.astype(np.int32).transpose(*self.index_order(indices), -1).reshape(batch, -1, len(self.columns))
        return {axis: _column(rows, self.columns.index(axis)) for axis in self.varying}

    def in_bounds(self, operand: Array, starts: dict[int, Array]) -> Array:
        # Stacked, all comparisons share their messages.
        margins = [m for axis, at in starts.items() for m in (at, operand.shape[axis] - self.sizes[axis] - at)]
        return (jnp.stack(margins) >= 0).all(0)


def _column(rows: Array, column: int) -> Array:
    return rows.reshape(rows.shape[:-1]) if rows.shape[-1] == 1 else lax.index_in_dim(rows, column, -1, keepdims=False)


@dataclass(frozen=True)
class Read:
    """`lax.gather`. A window that is out of bounds is moved into them, or if there is a `fill`, filled with that."""

    windows: Windows
    fill: float | None
    public_operand: bool
    choice: str | None

    def __call__(self, operand: Array, indices: Array) -> Array:
        windows, sizes = self.windows, self.windows.sizes
        starts = windows.starts(operand, indices)
        batched = [axis for axis, _ in windows.batched]
        looked_up = [axis for axis in starts if sizes[axis] < operand.shape[axis]]
        rest = [axis for axis in range(operand.ndim) if axis not in batched + looked_up]
        batch = math.prod(operand.shape[axis] for axis in batched)
        count = math.prod(indices.shape[:-1]) // batch

        found = operand
        for axis in rest:
            if sizes[axis] < operand.shape[axis]:
                start = dict(windows.fixed).get(axis, 0)
                found = lax.slice_in_dim(found, start, start + sizes[axis], axis=axis)
        found = found.transpose(*batched, *looked_up, *rest).reshape(batch, 1, -1)
        for axis in looked_up:
            found = self._look_up(found, starts[axis], operand.shape[axis], sizes[axis])
        width = math.prod(sizes)
        found = jnp.broadcast_to(found.reshape(batch, -1, width), (batch, count, width))
        if self.fill is not None and starts:
            found = jnp.where(windows.in_bounds(operand, starts)[..., None], found, np.array(self.fill, found.dtype))

        # Back from our order of axes to XLA's.
        index_axes, operand_axes = windows.index_order(indices), [*batched, *looked_up, *rest]
        found = found.reshape([indices.shape[axis] for axis in index_axes] + [sizes[axis] for axis in operand_axes])
        found = found.transpose(*np.argsort(index_axes), *(len(index_axes) + np.argsort(operand_axes)))
        window = [size for axis, size in enumerate(sizes) if axis not in windows.collapsed]
        found = found.reshape((*indices.shape[:-1], *window))
        return jnp.moveaxis(found, range(len(index_axes), found.ndim), windows.window_axes)

    def _look_up(self, found: Array, starts: Array, rows: int, window: int) -> Array:
        """Cuts one more axis down to its window.

        `found` is (tables, done, rows·rest), where `done` holds the axes that are cut already. The first cut reads many
        windows from each table. After it, each window is a table of its own.
        """
        tables, done, _ = found.shape
        stacked = found.reshape(tables, done, rows, -1).swapaxes(1, 2) if done > 1 else found
        if tables == 1 and window == 1:
            cut = Embed(self.public_operand, choice=self.choice)(stacked.reshape(rows, -1), starts)
        else:
            cut = Take(window, choice=self.choice)(stacked.reshape(tables, rows, -1), starts.reshape(tables, -1))
        if done > 1:
            cut = cut.reshape(starts.size, window, done, -1).swapaxes(1, 2)
        return cut.reshape(starts.size, done * window, -1)


@dataclass(frozen=True)
class Write:
    """The scatter primitive `op`. A window that is out of bounds is moved into them if `clip`, and else dropped."""

    windows: Windows
    op: str
    clip: bool
    unique: bool
    choice: str | None

    def __call__(self, operand: Array, indices: Array, updates: Array) -> Array:
        windows, sizes = self.windows, self.windows.sizes
        batched = [axis for axis, _ in windows.batched]
        partial = [axis for axis in range(operand.ndim) if axis not in batched and sizes[axis] < operand.shape[axis]]
        operand_axes = [*batched, *partial, *(axis for axis in range(operand.ndim) if axis not in batched + partial)]
        ids = self._row_ids(operand, indices, partial)
        batch, count = ids.shape
        rows = math.prod(operand.shape[axis] for axis in partial)

        index_axes = windows.index_order(indices)
        updates = jnp.moveaxis(updates, windows.window_axes, range(len(index_axes), updates.ndim))
        updates = updates.reshape((*indices.shape[:-1], *sizes))
        updates = updates.transpose(*index_axes, *(len(index_axes) + axis for axis in operand_axes))
        moved = operand.transpose(operand_axes)
        unique = self.unique or math.prod(indices.shape[:-1]) == batch
        written = self._write(moved.reshape(batch, rows, -1), ids, updates.reshape(batch, count, -1), unique)
        return written.reshape(moved.shape).transpose(np.argsort(operand_axes).tolist())

    def _row_ids(self, operand: Array, indices: Array, partial: list[int]) -> Array:
        """With the partly written axes merged into rows: the row of each update as (batch, count), or −1 to drop it."""
        windows = self.windows
        starts = windows.starts(operand, indices)
        first = jnp.zeros_like(next(iter(starts.values())))
        offsets: np.ndarray = np.zeros((), np.int32)
        for axis in partial:
            length, size = operand.shape[axis], windows.sizes[axis]
            start = starts.get(axis, dict(windows.fixed).get(axis, 0))
            first = first * length + (jnp.clip(start, 0, length - size) if self.clip else start)
            offsets = offsets[..., None] * length + np.arange(size, dtype=np.int32)
        ids = first[..., None] + offsets.ravel()
        # A single row that is out of bounds needs no test: its one-hot is all zeros.
        tests_itself = list(starts) == partial[:1] and offsets.size == 1
        if not self.clip and not tests_itself:
            ids = jnp.where(windows.in_bounds(operand, starts)[..., None], ids, -1)
        return ids.reshape(len(ids), -1)

    def _write(self, tables: Array, ids: Array, updates: Array, unique: bool) -> Array:
        if self.op in ("scatter", "scatter-add"):
            return Scatter(self.op == "scatter", unique, choice=self.choice)(tables, ids, updates)
        # These do not add up, so each update meets each row, as itself or as a value that changes nothing.
        hits = (ids[..., None] == np.arange(tables.shape[1], dtype=np.int32))[..., None]
        if self.op == "scatter-mul":
            return tables * jnp.where(hits, updates[:, :, None], 1).prod(1, dtype=tables.dtype)
        candidates = jnp.where(hits, updates[:, :, None], tables[:, None])
        if self.op == "scatter-max":
            return jnp.maximum(tables, candidates.max(1))
        return jnp.minimum(tables, candidates.min(1))
