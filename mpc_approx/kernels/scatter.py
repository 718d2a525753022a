"""Writing at secret indices, with one-hots."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.kernels.lookup import one_hot_or_zeros
from mpc_approx.kernels.matmul import stacked_matmul, weighted_rows


@dataclass(frozen=True)
class Scatter(Replacement):
    """Adds rows to a stack of tables, or overwrites rows. Updates at ids outside a table are dropped.

    The operands are tables (stack, rows, width), ids (stack, count) and updates (stack, count, width).
    """

    overwrite: bool
    # Whether no two ids of a table are equal. Otherwise the last update of a row overwrites, as on a CPU.
    unique: bool = False
    is_exact = True

    @property
    def name(self) -> str:
        return "scatter"

    def exact(self, tables: Array, ids: Array, updates: Array) -> Array:
        def update(table: Array, ids: Array, rows: Array) -> Array:
            target = table.at[jnp.where(ids < 0, len(table), ids)]  # JAX would count a negative id from the end.
            return target.set(rows, mode="drop") if self.overwrite else target.add(rows, mode="drop")

        return jax.vmap(update)(tables, ids, updates)

    def circuit(self, tables: Fixed, ids: Fixed, updates: Fixed) -> Fixed:
        hot = one_hot_or_zeros(ids, tables.shape[1])
        if self.overwrite:  # To overwrite a row is to add its difference from the update.
            updates = updates - stacked_matmul(hot, tables)
            if not self.unique:
                updates = updates * _is_last_at_its_row(hot)
        return tables + stacked_matmul(hot.transposed, updates)


def _is_last_at_its_row(hot: Fixed) -> Fixed:
    """For one-hots (stack, count, rows), a column with 1 for each that no later one repeats."""
    count, step = hot.shape[1], 1
    from_here_on = hot
    while step < count:  # A suffix sum by doubling, which SPU computes locally.
        from_here_on = from_here_on + from_here_on.slice(step, axis=1).padded(0, step, axis=1)
        step *= 2
    return weighted_rows(hot, from_here_on.column) < 2
