"""The logarithm of softmax, along the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.kernels.softmax import Softmax, hide, total_octaves


@dataclass(frozen=True)
class LogSoftmax(Softmax):
    @property
    def name(self) -> str:
        return "log_softmax"

    def exact(self, x: Array, where: Array | None = None) -> Array:
        shifted = self._shifted(x, where)
        return hide(shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True)), where, -jnp.inf)

    def circuit(self, x: Fixed, where: Fixed | None = None) -> Fixed:
        (top,), (exps,) = self._exponentials(x, where)
        y = x - top - total_octaves(exps.sum(keepdims=True), x.shape[-1]).log()
        return y if where is None else where.gate(y) + (1 - where).gate(-np.inf)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        change = tangents[0] - (Softmax(choice=self.choice)(*operands) * tangents[0]).sum(-1, keepdims=True)
        return hide(change, operands[1] if len(operands) > 1 else None, 0)
