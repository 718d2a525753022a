"""Softmax of scores that are proven to lie in a narrow range, so that its comparisons can be packed.

Softmax ignores a shift of a whole row. So the maximum need only be close, and it is found among whole steps of 1/4.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.planes import LANE_BITS, Planes, lengthened, less
from mpc_approx.fits import circuits
from mpc_approx.kernels.softmax import Clipped, Softmax
from mpc_approx.kernels.spans import to_blocks

# The largest score. GPT-2's weights allow 3,611, and BERT's, ViT's and SmolLM2's less.
SCORE_RANGE = 4000
# A mask this far below another one in its row hides its score, whatever the two scores are.
DEEPEST_MASK = 2 * SCORE_RANGE + 64
_STEPS_PER_UNIT = 4
# Added to each count of steps. All then fit a lane, with room below them for the threshold of the clip.
_ZERO = 2**LANE_BITS - (SCORE_RANGE + 16) * _STEPS_PER_UNIT


@dataclass(frozen=True)
class NarrowSoftmax(Softmax):
    """For scale·x = score + mask, with scores within ±SCORE_RANGE and masks from −DEEPEST_MASK to 0."""

    largest_exponential = math.exp(2 / _STEPS_PER_UNIT)

    def exponentials(self, x: Fixed, where: Fixed | None) -> tuple[list[Fixed], list[Fixed]]:
        if not x.arithmetic.rounds:
            return super().exponentials(x, where)
        blocks = to_blocks(x, self.spans)
        rows = _Rows.of(blocks)
        half_exp = self.half_exp(x.shape[-1])
        # The polynomial would scale its input by this gain. Done first, that also brings the steps within reach of
        # one truncation, which cannot round to anything coarser than 1.
        gain = half_exp.pieces[0].gain
        scores = (concatenate([block.reshape(-1) for block in blocks]) * (self.scale * gain)).truncated
        steps = (scores * (_STEPS_PER_UNIT / gain)).rounded + _ZERO

        # Rounding is off by less than a step either way. So with the top one step lower than the largest count, the
        # largest score lies less than two steps above it, and a score that is kept lies within the polynomial's reach.
        reach = math.floor(-half_exp.breaks[0] * _STEPS_PER_UNIT)
        search = _packed_search if x.arithmetic.oblivious else _plain_search
        largest, dropped = search(rows, steps, reach)
        tops = (largest - (_ZERO + 1)) * (gain / _STEPS_PER_UNIT)
        shifted = scores - tops.map(rows.to_entries)
        halves = circuits.evaluate(half_exp.stretched(1 / gain), Clipped(shifted, dropped))
        exps = halves * halves
        return [], [exps.slice(*span).reshape(*block.shape) for span, block in zip(rows.spans, blocks, strict=True)]


@dataclass(frozen=True)
class _Rows:
    """Blocks of rows of different widths, laid end to end. To be searched at once, rows are cut into equal tiles."""

    counts: tuple[int, ...]
    widths: tuple[int, ...]

    @staticmethod
    def of(blocks: Sequence[Fixed]) -> _Rows:
        return _Rows(*zip(*((math.prod(block.shape[:-1]), block.shape[-1]) for block in blocks), strict=True))

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Where each block lies among all entries."""
        return _spans(np.multiply(self.counts, self.widths))

    @property
    def tile(self) -> int:
        return min(self.widths)

    @property
    def tiles_in_row(self) -> list[int]:
        return [math.ceil(width / self.tile) for width in self.widths]

    def to_tiles(self, entries: Array) -> Array:
        """(tile, tiles). A tile that is not full repeats an entry of its row, which leaves the maximum as it is."""
        blocks = zip(self._blocks(entries, self.widths), self.tiles_in_row, strict=True)
        return jnp.concatenate([lengthened(block, n * self.tile).reshape(-1, self.tile) for block, n in blocks]).T

    def from_tiles(self, tiles: Array) -> Array:
        blocks = zip(self._blocks(tiles.T.ravel(), np.multiply(self.tiles_in_row, self.tile)), self.widths, strict=True)
        return jnp.concatenate([block[:, :width].ravel() for block, width in blocks])

    def tiles_by_row(self, of_tiles: Array) -> Array:
        """One value for each tile, as (the most tiles in a row, rows)."""
        blocks = self._blocks(of_tiles, self.tiles_in_row)
        return jnp.concatenate([lengthened(block, max(self.tiles_in_row)) for block in blocks]).T

    def to_entries(self, of_rows: Array) -> Array:
        return self._repeated(of_rows, self.widths)

    def to_each_tile(self, of_rows: Array) -> Array:
        return self._repeated(of_rows, self.tiles_in_row)

    def _repeated(self, of_rows: Array, times: Sequence[int]) -> Array:
        columns = zip(self._blocks(of_rows, [1] * len(times)), times, strict=True)
        return jnp.concatenate([jnp.broadcast_to(column, (len(column), n)).ravel() for column, n in columns])

    def _blocks(self, flat: Array, widths: Sequence[int] | np.ndarray) -> list[Array]:
        spans = zip(_spans(np.multiply(self.counts, widths)), self.counts, strict=True)
        return [lax.slice_in_dim(flat, *span).reshape(count, -1) for span, count in spans]


def _spans(sizes: np.ndarray) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *np.cumsum(sizes).tolist()]))


def _plain_search(rows: _Rows, steps: Fixed, reach: int) -> tuple[Fixed, Fixed]:
    """Each row's largest count of steps, and for each entry whether it lies more than `reach` below that."""
    largest = steps.map(lambda entries: rows.tiles_by_row(rows.to_tiles(entries).max(0)).max(0))
    return largest, steps < largest.map(rows.to_entries) - reach


def _packed_search(rows: _Rows, steps: Fixed, reach: int) -> tuple[Fixed, Fixed]:
    """The same on bit planes."""
    tiles = Planes.of(steps.map(rows.to_tiles))
    maxima = tiles.maximum()
    if max(rows.tiles_in_row) > 1:
        maxima = maxima.rearranged(rows.tiles_by_row).maximum()
    largest = maxima.integers
    thresholds = Planes.of((largest - reach).map(rows.to_each_tile))
    dropped = less(tiles.words, thresholds.words.map(functools.partial(jnp.expand_dims, axis=1)))
    return largest, tiles.as_integers(dropped).map(rows.from_tiles)
