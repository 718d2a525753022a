"""How much an error at each site moves the output.

Errors δᵢ change the output by about Σ gᵢ·δᵢ, where g is the gradient at the site. Errors of one sign add up along a
row, so the damage is that sum's square, and not the sum of squares.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from mpc_approx.analysis.quality.stages import exactly
from mpc_approx.compiler.graph import Graph, Node

# Every activation of the catalogue is on its tails beyond these.
BINS = np.linspace(-16, 16, 1025)
_PROBES = 8
_MAX_ROWS = 4096


class Sensitivity:
    """Runs the exact graph with a zero added at each site. The gradient by that zero is the gradient at the site."""

    def __init__(self, graph: Graph, sites: list[Node], arrays: list[Array], *, logits: bool) -> None:
        def nudged(nudges: list[Array]) -> tuple[Array, list[list[Array]]]:
            added, operands = dict(zip(sites, nudges, strict=True)), {}

            def step(node: Node, arguments: list[Array]) -> list[Array]:
                if node not in added:
                    return exactly(node, arguments)
                operands[node] = arguments
                return [exactly(node, arguments)[0] + added[node]]

            return graph.evaluate(arrays, step)[0], [operands[node] for node in sites]

        zeros = [jnp.zeros(node.shape, node.dtype) for node in sites]
        self._output, self._pull_back, operands = jax.vjp(nudged, zeros, has_aux=True)
        self._sites, self._logits = sites, logits
        self.operands: dict[Node, list[Array]] = dict(zip(sites, operands, strict=True))

    def gradients(self) -> Iterator[tuple[Node, np.ndarray]]:
        """Each site's gradient as rows, a few times over. The squares of their effects add up to the KL divergence."""
        y = self._output
        for key in jax.random.split(jax.random.PRNGKey(0), _PROBES):
            if self._logits:
                # The gradient of a sampled token's log-probability has the Fisher information as its covariance.
                sampled = jax.nn.one_hot(jax.random.categorical(key, y), y.shape[-1])
                direction = sampled - jnp.exp(y - jax.nn.logsumexp(y, -1, keepdims=True))
            else:
                direction = jax.random.normal(key, y.shape)
            (gradients,) = self._pull_back(direction / math.sqrt(2 * _PROBES * math.prod(y.shape[:-1])))
            yield from zip(self._sites, map(as_rows, gradients), strict=True)


def as_rows(x: ArrayLike) -> np.ndarray:
    array = np.atleast_1d(x)
    return array.reshape(-1, array.shape[-1])


def binned_form(x: ArrayLike, gradient: np.ndarray) -> np.ndarray:
    """The matrix Q for which δᵀ·Q·δ is the damage done by an activation whose errors at `BINS` are δ."""
    bins = np.rint((np.nan_to_num(as_rows(x)).clip(BINS[0], BINS[-1]) - BINS[0]) / (BINS[1] - BINS[0])).astype(int)
    rows = np.arange(len(bins))[:, None] % _MAX_ROWS  # Rows are taken as independent, so several may share a sum.
    cells = (rows * len(BINS) + bins).ravel()
    sums = np.bincount(cells, gradient.ravel(), minlength=(rows.max() + 1) * len(BINS)).reshape(-1, len(BINS))
    return sums.T @ sums
