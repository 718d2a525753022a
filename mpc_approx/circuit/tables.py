"""Keeps SPU's compiler from scrambling a constant that varies along several axes.

XLA moves transposes past elementwise operations, and folds the transpose of a constant by changing only its layout.
SPU then ignores the layout, so that on stock SPU `x.T * table` is wrong. XLA cannot fold what it cannot see.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import mlir

from mpc_approx import _compat
from mpc_approx.circuit.ring import unseen_by_xla


def keep_in_order(constant: np.ndarray) -> Any:
    """The same values, on SPU and on plain JAX. It costs no traffic."""
    long_axes = sum(length > 1 for length in constant.shape)
    return table_p.bind(constant) if long_axes > 1 else constant


def _on_spu(table: Array) -> Array:
    if table.dtype == bool:
        return unseen_by_xla(table.astype(np.int32)) != 0
    if jnp.iscomplexobj(table):
        return jax.lax.complex(unseen_by_xla(table.real), unseen_by_xla(table.imag))
    return unseen_by_xla(table)


def _lower(context: Any, table: Any) -> Any:
    if not _compat.is_lowering_for_spu(context):
        return [table]
    return mlir.lower_fun(_on_spu, multiple_results=False)(context, table)


table_p = jax.core.Primitive("mpc_table")
table_p.def_impl(jnp.asarray)
table_p.def_abstract_eval(lambda table: jax.core.ShapedArray(table.shape, table.dtype))
mlir.register_lowering(table_p, _lower)
