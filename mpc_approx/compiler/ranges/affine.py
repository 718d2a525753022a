"""Finds the arrays that are affine functions of normalised rows, and bounds them.

A normalised row of width d is at most √d long, whatever went in. So a dense layer on it gives at most √d·‖w‖ in each
feature, and at most √d times the spectral norm in each attention head.

Whether an array has such a form depends on the graph alone, so all parties agree on it. The bound itself takes the
weights, so it is a function that only their owner calls.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Node
from mpc_approx.compiler.hoist import name_of
from mpc_approx.compiler.patterns import moved, op, scalar, var
from mpc_approx.kernels.matmul import Matmul
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.kernels.products import Scale
from mpc_approx.kernels.rows import compact

# The value of a node that is constant or depends on the weights alone.
Values = Callable[[Node], np.ndarray]

# Our normalisation is within 0.2% of the exact one. This covers that, and the rounding of the weights.
_MARGIN = 1.01


@dataclass(frozen=True)
class Bound:
    """A number that the weights' owner computes. Equal keys mean equal numbers, whatever the inputs' shapes."""

    key: Hashable
    compute: Callable[[Values], float]


@dataclass(frozen=True)
class Features:
    """Feature f of a normalised row z is gain[f]·(matrix[f] · z) + offset[f]. No matrix stands for the identity."""

    width: int
    matrix: np.ndarray | None
    gain: np.ndarray
    offset: np.ndarray

    def largest(self) -> np.ndarray:
        """The largest magnitude of each feature."""
        lengths = 1 if self.matrix is None else np.sqrt(np.einsum("fd,fd->f", self.matrix, self.matrix))
        return _MARGIN * math.sqrt(self.width) * np.abs(self.gain) * lengths + np.abs(self.offset)

    def longest(self, chosen: np.ndarray) -> float:
        """The greatest length of the vector of these features, none of which is chosen twice."""
        if self.matrix is None:
            spectral_norm = np.abs(self.gain[chosen]).max()
        else:
            rows = self.gain[chosen, None] * self.matrix[chosen]
            spectral_norm = math.sqrt(np.linalg.eigvalsh(rows @ rows.T)[-1]) if np.isfinite(rows).all() else math.nan
        return float(_MARGIN * math.sqrt(self.width) * spectral_norm + np.linalg.norm(self.offset[chosen]))


@dataclass(frozen=True)
class Affine:
    """For each element of an array: the normalised row that it comes from, and which feature of that row it is."""

    rows: np.ndarray
    features: np.ndarray
    feature_count: int
    evaluate: Callable[[Values], Features]
    # All that `evaluate` depends on.
    key: tuple[Hashable, ...]
    # Whether a dense layer has mixed the features already.
    is_mixed: bool = False
    # The vectors of features that a rotary embedding has turned. It keeps their lengths, and nothing else is known.
    rotated: frozenset[tuple[int, ...]] = frozenset()

    def vectors(self, order: tuple[int, ...]) -> np.ndarray | None:
        """With the axes in this order, the features along the last one, if each such vector lies in one row."""
        rows, features = (compact(array.transpose(order)) for array in (self.rows, self.features))
        if np.any(rows != rows[..., :1]) or features.shape[-1] != self.features.shape[order[-1]]:
            return None
        return None if np.any(np.diff(np.sort(features)) == 0) else features


class Analysis:
    """Reads nodes as `Affine`, each of them once."""

    def __init__(self) -> None:
        self.affine = functools.cache(self._affine)

    def element_bound(self, node: Node) -> Bound | None:
        """A bound on the magnitude of each element, if the node has a form that allows one."""
        form = self.affine(node)
        if form is None or form.rotated:
            return None
        used = np.unique(compact(form.features))
        return Bound((form.key, used.tobytes()), lambda values: float(form.evaluate(values).largest()[used].max()))

    def score_bound(self, node: Node) -> Bound | None:
        """The same for a product of queries and keys: the product of their lengths, in the head where it is largest."""
        if node.op in clear.MOVES:
            return self.score_bound(node.inputs[0])
        if scaled := _scaling(node):
            inner, factor = self.score_bound(scaled.x), abs(scaled.factor)
            return inner and Bound((inner.key, factor), lambda values: factor * inner.compute(values))
        if not isinstance(node.kernel, Matmul) or node.kernel.order_only:
            return None
        sides = []
        for x, summed, stacked in zip(node.inputs, *node.kernel.dimensions, strict=True):
            form = self.affine(x)
            heads = _heads(form, tuple(stacked), summed[0]) if form and len(summed) == 1 else None
            if form is None or heads is None:
                return None
            sides.append((form, np.broadcast_to(heads, (*node.shape[: len(stacked)], heads.shape[-1]))))
        (queries, query_heads), (keys, key_heads) = sides
        size = query_heads.shape[-1]
        pairs = np.unique(np.concatenate([query_heads, key_heads], -1).reshape(-1, 2 * size), axis=0)

        def bound(values: Values) -> float:
            query, key = queries.evaluate(values), keys.evaluate(values)
            return float(np.max([query.longest(pair[:size]) * key.longest(pair[size:]) for pair in pairs]))

        return Bound((queries.key, keys.key, pairs.tobytes()), bound)

    def _affine(self, node: Node) -> Affine | None:
        if not node.is_secret or node.is_weight or not node.is_float or not node.size:
            return None
        if isinstance(node.kernel, Normalize):
            return None if node.kernel.factor_only else _normalised(node.shape)
        if node.op in clear.MOVES:
            form = self.affine(node.inputs[0])
            return form and _moved(form, node)
        if isinstance(node.kernel, Matmul):
            form = self.affine(node.inputs[0])
            return form and _dense(form, node)
        for found in _ROTARY.matches(node):
            if (form := self.affine(found.x)) and (turned := _rotated(form, **vars(found))):
                return turned
        if scaled := _scaling(node):
            form = self.affine(scaled.x)
            return form and _scaled(form, scaled.factor)
        for found in _WITH_KNOWN.matches(node):
            if (form := self.affine(found.x)) and found.x.shape == node.shape:
                return _with_known(form, node.op, found.known)
        return None


def _is_known(node: Node) -> bool:
    return node.is_constant or node.is_weight


_X = var("x", role="activation")
_WITH_KNOWN = op(("add", "sub", "mul"), _X, var("known").where(_is_known))
_SWAPPED_HALVES = op("concatenate", op("neg", op("slice", _X, name="second")), op("slice", _X, name="first"))
_ROTARY = _X * moved(var(role="constant")).named("cos") + _SWAPPED_HALVES * moved(var(role="constant")).named("sin")


class _Scaling(NamedTuple):
    x: Node
    factor: float


def _scaling(node: Node) -> _Scaling | None:
    """The node as another one of its shape times a number."""
    if isinstance(node.kernel, Scale):
        return _Scaling(node.inputs[0], node.kernel.factor)
    if node.op == "neg":
        return _Scaling(node.inputs[0], -1)
    found = (_X * scalar("factor")).match(node)
    return _Scaling(found.x, found.factor) if found and found.x.shape == node.shape else None


def _rows_of_features(shape: tuple[int, ...], outer: int) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the first `outer` axes as rows, and the others as features."""
    rows = np.arange(math.prod(shape[:outer])).reshape(shape[:outer] + (1,) * (len(shape) - outer))
    features = np.arange(math.prod(shape[outer:])).reshape(shape[outer:])
    return np.broadcast_to(rows, shape), np.broadcast_to(features, shape)


def _normalised(shape: tuple[int, ...]) -> Affine:
    width = shape[-1]
    features = Features(width, None, np.ones(width), np.zeros(width))
    return Affine(*_rows_of_features(shape, len(shape) - 1), width, lambda _: features, (width,))


def _moved(form: Affine, node: Node) -> Affine:
    rows, features = (clear.move(node.op, array, node.params, node.shape) for array in (form.rows, form.features))
    return dataclasses.replace(form, rows=rows, features=features)


def _scaled(form: Affine, factor: float) -> Affine:
    def evaluate(values: Values) -> Features:
        before = form.evaluate(values)
        return dataclasses.replace(before, gain=before.gain * factor, offset=before.offset * factor)

    return dataclasses.replace(form, evaluate=evaluate, key=(*form.key, factor))


def _with_known(form: Affine, operation: str, known: Node) -> Affine | None:
    """A scale or a bias, which must give each feature one number in all rows."""
    while known.op == "broadcast_in_dim":
        known = known.inputs[0]
    features, places = np.broadcast_arrays(compact(form.features), np.arange(known.size).reshape(known.shape))
    place_of_feature = np.zeros(form.feature_count, int)
    place_of_feature[features] = places
    if form.rotated or np.any(place_of_feature[features] != places):
        return None

    def evaluate(values: Values) -> Features:
        before, numbers = form.evaluate(values), values(known).ravel()[place_of_feature]
        if operation == "mul":
            return dataclasses.replace(before, gain=before.gain * numbers, offset=before.offset * numbers)
        return dataclasses.replace(before, offset=before.offset + (numbers if operation == "add" else -numbers))

    key = *form.key, operation, name_of(known), place_of_feature.tobytes()
    return dataclasses.replace(form, evaluate=evaluate, key=key)


def _dense(form: Affine, node: Node) -> Affine | None:
    """x @ W, where x holds whole normalised rows, with any scale and bias, along its last axis."""
    (x, weight), ((x_summed, weight_summed), (stacked, _)) = node.inputs, node.kernel.dimensions
    is_plain = not stacked and tuple(x_summed) == (len(x.shape) - 1,) and not node.kernel.order_only
    if not is_plain or not _is_known(weight) or form.is_mixed or form.rotated or x.shape[-1] != form.feature_count:
        return None
    vectors = form.vectors(tuple(range(len(x.shape))))
    if vectors is None or np.any(vectors != np.arange(form.feature_count)):
        return None
    count = weight.size // form.feature_count

    def evaluate(values: Values) -> Features:
        before = form.evaluate(values)
        matrix = np.moveaxis(values(weight), weight_summed[0], -1).reshape(count, -1)
        scaled = matrix if np.all(before.gain == 1) else matrix * before.gain.astype(matrix.dtype)
        return Features(before.width, scaled, np.ones(count), matrix @ before.offset.astype(matrix.dtype))

    key = *form.key, name_of(weight), weight_summed[0]
    return Affine(*_rows_of_features(node.shape, len(x.shape) - 1), count, evaluate, key, is_mixed=True)


def _rotated(form: Affine, x: Node, first: Node, second: Node, cos: Node, sin: Node) -> Affine | None:
    """x·cos + (−second half, first half)·sin turns each pair of features in its plane, if both halves share tables."""
    half, origin = x.shape[-1] // 2, (0,) * (len(x.shape) - 1)
    spans = [(part.params["start_indices"], part.params["limit_indices"]) for part in (first, second)]
    halves = [((*origin, 0), (*x.shape[:-1], half)), ((*origin, half), x.shape)]
    vectors = form.vectors(tuple(range(len(x.shape))))
    if spans != halves or first.shape != second.shape or vectors is None or form.rotated:
        return None
    if np.broadcast_shapes(x.shape, cos.shape, sin.shape) != x.shape:
        return None
    turns = compact(np.broadcast_to(cos.value, x.shape)) + 1j * compact(np.broadcast_to(sin.value, x.shape))
    if turns.shape[-1] > 1 and np.any(turns[..., :half] != turns[..., half:]):
        return None
    turned = frozenset(map(tuple, vectors.reshape(-1, x.shape[-1]).tolist()))
    stretch = round(float(np.abs(turns).max()), 4)  # The margin covers the rest, and the key suits any length.
    return dataclasses.replace(_scaled(form, stretch), rotated=turned)


def _heads(form: Affine, stacked: tuple[int, ...], summed: int) -> np.ndarray | None:
    """The features that each product of a stack sums over, if they are the same for all its tokens."""
    tokens = [axis for axis in range(form.features.ndim) if axis not in (*stacked, summed)]
    vectors = form.vectors((*stacked, *tokens, summed))
    if vectors is None:
        return None
    vectors = vectors.reshape(*vectors.shape[: len(stacked)], -1, vectors.shape[-1])
    heads = vectors[..., 0, :]
    if np.any(vectors != heads[..., None, :]):
        return None
    if form.rotated and not form.rotated.issuperset(map(tuple, heads.reshape(-1, heads.shape[-1]).tolist())):
        return None
    return heads
