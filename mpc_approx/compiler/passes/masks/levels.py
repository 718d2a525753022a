"""The large numbers that each array may hold."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jax import lax

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Node
from mpc_approx.errors import UnsupportedError
from mpc_approx.kernels.rows import compact

# Where SPU's encoding saturates in its default format. The ring itself wraps at twice this.
SATURATED = 2.0**44
# What a mask is cut down to when it needs room: still beyond any real value, and sixteen of them fit.
ROOMY = 2.0**40
# Numbers are followed from this size up. It decides only where to take care, and never changes a value.
LARGE = 2.0**13

_MAX_LEVELS = 32
# A mask that factors have brought below this could be taken for an ordinary value, so it is not given back its own.
_SMALLEST_STAND_IN = 2.0**23
# Levels that lie closer in the ring than this share of their size cannot be told apart.
_SEPARATION = 2.0**-10
# These cost the same whatever their constants are, so a mask behind them can be changed where it is written.
_TRANSPARENT = {*clear.MOVES, "select_n", "concatenate", "pad", "rev", "neg", "abs", "scatter", "dynamic_update_slice"}


class Level(NamedTuple):
    """One large number that entries of an array may have, give or take an ordinary value."""

    true: float  # On plain JAX.
    held: float  # In the ring.
    suspected: bool = False  # Whether it might come from an input. No constant of the program says so.


ORDINARY = Level(0.0, 0.0)


def saturated(value: float) -> float:
    return float(np.clip(value, -SATURATED, SATURATED))


def reach(levels: Iterable[Level]) -> float:
    """The largest magnitude in the ring."""
    return max((abs(level.held) for level in levels), default=0.0)


class Masks:
    """The levels of the nodes of a graph that is being rewritten. Any entry may also be ordinary."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._levels: dict[Node, frozenset[Level]] = {}

    def of(self, node: Node) -> frozenset[Level]:
        if node not in self._levels and node.is_constant and node.is_float:
            values = compact(node.value)
            large = np.unique(values[np.abs(values) >= LARGE]).tolist()
            self.note(node, (Level(value, saturated(value)) for value in large))
        return self._levels.get(node, frozenset())

    def note(self, node: Node, levels: Iterable[Level]) -> Node:
        """Records the node's levels, and returns it."""
        largest = float(np.finfo(node.dtype).max)
        kept = {
            level._replace(true=level.true * np.inf) if abs(level.true) > largest else level
            for level in levels
            if abs(level.true) >= LARGE or abs(level.held) >= LARGE
        }
        self._levels[node] = frozenset(kept if len(kept) <= _MAX_LEVELS else _extremes(kept))
        return node

    def is_free_to_shrink(self, node: Node) -> bool:
        """Whether `shrunk` only has constants to change, or leaves its work to the weights' owner."""
        if node.is_constant or node.is_weight:
            return True
        return self._is_transparent(node) and all(self.is_free_to_shrink(x) for x in node.inputs if self.of(x))

    def _is_transparent(self, node: Node) -> bool:
        """Whether the node only hands on its operands' masks."""
        adds_to_one_mask = node.op in ("add", "sub") and not all(map(self.of, node.inputs))
        hands_on = node.op in _TRANSPARENT or adds_to_one_mask or (node.op == "gather" and node.is_weight)
        return hands_on and self.of(node) <= set(self.passed_on(node.op, node.inputs))

    def _with_constants_shrunk(self, node: Node) -> Node:
        """This parts the masks that would saturate alike, as far as we can reach them."""
        if node.is_constant:
            return self.shrunk(node, ROOMY)
        if not self.of(node) or not self._is_transparent(node):
            return node
        operands = [self._with_constants_shrunk(x) for x in node.inputs]
        return self.note(self.builder.with_inputs(node, operands), self.passed_on(node.op, operands))

    def shrunk(self, node: Node, limit: float) -> Node:
        """The same array with its masks within ±limit."""
        levels = self.of(node)
        if reach(levels) <= limit:
            return node
        if node.is_constant:
            return self._shrunk_constant(node, limit)
        # A weight is shrunk before it is cut or read to the input's length, so that all lengths share it.
        if self.is_free_to_shrink(node) and self._is_transparent(node):
            operands = [self.shrunk(x, limit) for x in node.inputs]
            return self.note(self.builder.with_inputs(node, operands), self.passed_on(node.op, operands))
        clamped = node
        for primitive, bound in (lax.max_p, -limit), (lax.min_p, limit):
            if any(level.held / bound > 1 for level in levels):
                clamped = self.builder.bind(primitive, clamped, self.builder.literal(bound, node.dtype))
        return self.note(clamped, (level._replace(held=float(np.clip(level.held, -limit, limit))) for level in levels))

    def _shrunk_constant(self, node: Node, limit: float) -> Node:
        def squeezed(values: np.ndarray) -> np.ndarray:
            """Keeps their order, so that −inf stays below `finfo.min`, and that below −1e30."""
            magnitude = np.abs(values, dtype=np.float64)
            share = 1 / 2 + np.minimum(np.log2(np.maximum(magnitude, 1)), 256) / 512
            return np.where(magnitude > limit / 2, np.copysign(share * limit, values), values).astype(node.dtype)

        def in_the_constant(level: Level) -> np.ndarray:
            return np.array(level.true if abs(level.held) == SATURATED else level.held)

        constant = self.builder.literal(np.broadcast_to(squeezed(compact(node.value)), node.shape))
        levels = [level._replace(held=float(squeezed(in_the_constant(level)))) for level in self.of(node)]
        return self.note(constant, levels)

    def passed_on(self, op: str, operands: Iterable[Node]) -> list[Level]:
        """The levels of a result whose entries each come from one of the masked operands."""
        levels = []
        for place, x in enumerate(operands):
            for level in self.of(x):
                flips = (op, place) in (("neg", 0), ("sub", 1)) or (op == "abs" and level.true < 0)
                levels.append(Level(-level.true, -level.held, level.suspected) if flips else level)
        return levels

    def restored(self, node: Node) -> Node:
        """The array with its true masks back, for leaving the program."""
        builder, result = self.builder, node
        # Masks that SPU would encode alike are set together, to the mildest of them.
        stand_ins = sorted(filter(_is_stand_in, self.of(node)), key=lambda level: -abs(level.true))
        for encoded, value in sorted({saturated(level.true): level.true for level in stand_ins}.items()):
            holds = functools.partial(_is_encoded_as, encoded)
            is_there = self._where_exactly(node, self.of(node), holds)
            if is_there is None and abs(encoded) < SATURATED:
                continue  # It stays a mask, of another size.
            if is_there is None:
                mildest = min((level.held for level in stand_ins if holds(level)), key=abs)
                is_there = self._between(node, [mildest / 2], above_all=mildest > 0)
            mask = builder.broadcast(builder.literal(value, node.dtype), node.shape)
            result = builder.bind(lax.select_n_p, is_there, result, mask)
        return result

    def test(self, node: Node, holds: Callable[[Level], bool], operation: str) -> Node:
        """Booleans that say where the array is at a level for which the predicate holds."""
        parted = self._with_constants_shrunk(node)
        certain = frozenset(level for level in self.of(parted) if not level.suspected)
        for x, levels in (node, self.of(node)), (parted, self.of(parted)), (parted, certain):
            if found := self._where_exactly(x, levels, holds):
                return found
        raise UnsupportedError(
            operation,
            node.path,
            "must tell apart masks that are equal on SPU, such as -inf and finfo.min",
            "Use one value for all masks, or test the Booleans that they are made from.",
        )

    def _where_exactly(self, x: Node, levels: frozenset[Level], holds: Callable[[Level], bool]) -> Node | None:
        thresholds = _thresholds(levels, holds)
        highest = max([ORDINARY, *levels], key=lambda level: level.held)
        return None if thresholds is None else self._between(x, thresholds, holds(highest))

    def _between(self, x: Node, thresholds: list[float], above_all: bool) -> Node:
        """Booleans that flip at each threshold."""
        builder = self.builder
        if not thresholds:
            return builder.broadcast(builder.literal(above_all), x.shape)
        *lower, top = (builder.literal(threshold, x.dtype) for threshold in thresholds)
        result = builder.bind(lax.ge_p if above_all else lax.lt_p, x, top)
        for threshold in lower:
            result = builder.bind(lax.xor_p, result, builder.bind(lax.lt_p, x, threshold))
        return result


def _is_stand_in(level: Level) -> bool:
    """Whether the ring holds another number than SPU would encode the true one as."""
    differs = abs(level.held - saturated(level.true)) > _SEPARATION * abs(saturated(level.true))
    return differs and not level.suspected and abs(level.held) >= _SMALLEST_STAND_IN


def _is_encoded_as(encoded: float, level: Level) -> bool:
    return saturated(level.true) == encoded


def _thresholds(levels: Iterable[Level], holds: Callable[[Level], bool]) -> list[float] | None:
    """The rising numbers in the ring at which the predicate changes, or None if it differs between equal levels."""
    thresholds = []
    for lower, upper in itertools.pairwise(sorted([ORDINARY, *levels], key=lambda level: level.held)):
        if holds(lower) == holds(upper):
            continue
        if upper.held - lower.held <= _SEPARATION * reach([lower, upper]):
            return None
        # Next to ordinary values, a low threshold also suits formats that saturate sooner.
        thresholds.append((lower.held + upper.held) / (8 if ORDINARY in (lower, upper) else 2))
    return thresholds


def _extremes(levels: Iterable[Level]) -> list[Level]:
    """The lowest and the highest level of each kind. What is done for both is done for those between."""
    kinds = collections.defaultdict(list)
    for level in levels:
        kinds[level.held > 0, level.suspected, np.isinf(level.true), abs(level.true) > SATURATED].append(level)
    return [pick(kind, key=lambda level: level.held) for kind in kinds.values() for pick in (min, max)]
