"""A softmax and its product with the values, with the division by the rows' sums left until after the product."""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.kernels.matmul import Matmul
from mpc_approx.kernels.softmax import Softmax, reciprocal_boost
from mpc_approx.kernels.spans import from_blocks

# Before the division, a result is a sum of a whole row of values, each times at most 2. It must stay below 2^26.
MAX_ROW, VALUE_RANGE = 2**13, 2**12


@dataclass(frozen=True)
class Attend(Kernel):
    """`product` of softmax(scores) and values within ±VALUE_RANGE. It divides each result rather than each score."""

    softmax: Softmax
    product: Matmul
    # Which operand of the product the softmax is.
    side: int

    @property
    def name(self) -> str:
        return "attention"

    def exact(self, scores: Array, values: Array) -> Array:
        probabilities = self.softmax.exact(scores)
        return self.product.exact(values, probabilities) if self.side else self.product.exact(probabilities, values)

    def circuit(self, scores: Fixed, values: Fixed) -> Fixed:
        row = scores.shape[-1]
        blocks, reciprocals = self.softmax.unnormalised(scores)
        exps = from_blocks(blocks, self.softmax.spans, row)
        sums = self.product.circuit(values, exps) if self.side else self.product.circuit(exps, values)
        factors = concatenate(reciprocals, axis=-2 if self.softmax.spans else -1)
        return sums * factors.map(lambda a: self._like_the_product(a, len(sums.shape))) * (1 / reciprocal_boost(row))

    def _like_the_product(self, of_rows: Array, rank: int) -> Array:
        """A product's axes are the stacked ones, then the free ones of its first operand, then those of its second."""
        stacked = self.product.dimensions[1][self.side]
        free = [axis for axis in range(of_rows.ndim - 1) if axis not in stacked]
        ordered = of_rows.squeeze(-1).transpose(*stacked, *free)
        first = len(stacked) if self.side else ordered.ndim
        return jnp.expand_dims(ordered, range(first, first + rank - ordered.ndim))
