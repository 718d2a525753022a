"""How near an operation comes to the largest value that it can take."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mpc_approx.analysis.quality.emulator import exact_results, truncates
from mpc_approx.circuit.format import Format
from mpc_approx.compiler.graph import Node
from mpc_approx.kernels.matmul import Matmul
from mpc_approx.kernels.normalization import Normalize


class Range(NamedTuple):
    largest: float
    limit: float

    @property
    def is_exceeded(self) -> bool:
        return self.largest >= self.limit


def range_of(node: Node, operands: list[np.ndarray], format: Format) -> Range:
    """`largest` is 0 for an operation that has no tighter limit than the ring's own."""
    kernel = node.kernel
    if not node.is_float or not node.size:
        return Range(0, format.limit(1))
    if isinstance(kernel, Normalize):
        x = np.asarray(operands[0], np.float64)
        rows = x - x.mean(-1, keepdims=True) if kernel.centre else x
        return Range(float(np.square(rows).sum(-1).max()), Normalize.largest_sum_of_squares(format.limit(2)))
    if node.op in ("rsqrt", "sqrt"):
        return Range(float(operands[0].max()), 2.0 ** (format.fraction_bits - 1))
    if truncates(node) or isinstance(kernel, Matmul) or getattr(kernel, "fused", False):
        result = exact_results(node, operands, format)[0]
        return Range(float(max(result.max(), -result.min())), format.limit(2))
    return Range(0, format.limit(1))
