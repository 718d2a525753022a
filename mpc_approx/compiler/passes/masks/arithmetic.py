"""Sums, products and comparisons that stay right when their operands hold masks."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable

import numpy as np
from jax import lax

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.passes.constants import reciprocal
from mpc_approx.compiler.passes.masks.levels import ORDINARY, ROOMY, SATURATED, Level, Masks, reach, saturated
from mpc_approx.compiler.passes.masks.suspects import (
    COMPARISONS,
    POSITIVE,
    SELECTIONS,
    Signs,
    expected_masks,
    function_of,
)
from mpc_approx.compiler.patterns import Rule, moved, op, scalar, var
from mpc_approx.compiler.tracing.capture import CONTROL_FLOW
from mpc_approx.kernels.products import Scale, WideProduct, encodable_factors
from mpc_approx.kernels.rows import compact

# One saturated mask and a few roomy ones. Differences from ordinary values then still fit the ring.
_LARGEST_SUM = SATURATED + 4 * ROOMY
# An ordinary product overflows at twice this.
_LARGEST_PRODUCT = 2.0**25
# What an infinite mask is cut down to before it meets a secret factor, which may then be up to 4,096.
_BEFORE_SECRET_FACTOR = 2.0**32
# Up to here a mask is a number like any other, even under a secret temperature. It takes in -1e10.
_LARGEST_REAL = 2.0**36

_PAIRWISE: dict[str, Callable[[float, float], float]] = {
    "add": operator.add, "scatter-add": operator.add, "sub": operator.sub, "max": max, "min": min,
}  # fmt: skip
# SPU compares two numbers by the sign of their difference.
_RANKINGS = {
    *COMPARISONS, "max", "min", "clamp", "reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min", "cummax",
    "cummin", "argmax", "argmin", "top_k", "sort", "softmax", "log_softmax", "logsumexp",
}  # fmt: skip
_INPUT = moved(op("input"))
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def carry_masks(graph: Graph) -> Graph:
    """Changes only the steps at which a mask would overflow or be misread, and gives the outputs their true masks."""
    carrier = _Carrier(graph)
    graph = graph.rewritten_knowing(carrier.visit)
    outputs = []
    for node in graph.outputs:
        graph.builder.like = node
        outputs.append(carrier.masks.restored(node))
    return dataclasses.replace(graph, outputs=tuple(outputs))


class _Carrier:
    """Each rule returns the node to use, with its levels noted."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.builder = graph, graph.builder
        self.masks, self.expected = Masks(graph.builder), expected_masks(graph)
        masked, any_float = var("x").where(self.masks.of), var("x", dtype="float")
        self.rules = [
            Rule(op(COMPARISONS, any_float, scalar("bound")), self._compare_with_number),
            Rule(op(COMPARISONS, scalar("bound"), any_float), self._compare_with_number),
            Rule(op({"add", "sub", "scatter-add"}, dtype="float"), self._sum),
            Rule(op({"reduce_sum", "cumsum"}, masked), self._sum_along_axes),
            Rule(op({"mul", "div"}, masked, var("factor", role="constant")), self._times_constant),
            Rule(op("mul", var("x", role="constant").where(self.masks.of), var("factor")), self._mask_times_flags),
            Rule(op({"mul", "div"}, masked, var("factor")), self._times_variable),
            Rule(op(CONTROL_FLOW), self._enter_loop),
            Rule(var(), self._pass_on),
        ]

    def visit(self, _: Builder, node: Node, original: Node) -> Node:
        if node.is_constant:
            return node
        if self._needs_care(node, original):
            node = next(filter(None, (rule.apply(self.graph, node, original) for rule in self.rules)))
        if (fill := _fill_value(original)) is not None:
            self.masks.note(node, [*self.masks.of(node), Level(fill, saturated(fill))])
        if signs := self._arriving(original):
            self.masks.note(node, (Level(sign * np.inf, sign * SATURATED, suspected=True) for sign in signs))
        return node

    def _arriving(self, original: Node) -> Signs:
        """The signs of the infinities that may enter the program here, unseen."""
        signs = self.expected.get(original, frozenset())
        if function_of(original) == "exp":  # It saturates where plain JAX overflows.
            return signs & POSITIVE
        return signs if original.op in ("input", *CONTROL_FLOW) else frozenset()

    def _needs_care(self, node: Node, original: Node) -> bool:
        levels = [level for x in node.inputs for level in self.masks.of(x)]
        is_expected = original in self.expected or function_of(node) in _RANKINGS
        return node.op in COMPARISONS or any(is_expected or not level.suspected for level in levels)

    def _compare_with_number(self, root: Node, x: Node, bound: float) -> Node | None:
        """Decides by the true value of each level, where the ring's would give another answer."""
        compare = getattr(operator, root.op if x is root.inputs[0] else _MIRRORED[root.op])

        def holds(level: Level) -> bool:
            # An input's masks all saturate alike, so they are taken to be the value that they are compared with.
            is_the_bound = level.suspected and root.op in ("eq", "ne") and level.true * bound > 0
            return bool(compare(bound if is_the_bound else level.true, bound))

        agrees = all(compare(level.true, bound) == compare(level.held, bound) for level in self.masks.of(x))
        if agrees and abs(bound) <= SATURATED:
            return root
        # The bound lies among the masks, so ordinary values are all on one side of it.
        return self.builder.broadcast(self.masks.test(x, holds, root.op), root.shape)

    def _sum(self, root: Node) -> Node:
        """Shrinks terms until the sum fits: first those for which that is free, then the smaller."""
        operands = list(root.inputs)
        by_cost = sorted((0, -1), key=lambda i: (not self.masks.is_free_to_shrink(operands[i]), operands[i].size))
        for place in by_cost:
            if reach(self._pairwise(root.op, operands[0], operands[-1])) > _LARGEST_SUM:
                operands[place] = self.masks.shrunk(operands[place], ROOMY)
        levels = self._pairwise(root.op, operands[0], operands[-1])
        return self.masks.note(self.builder.with_inputs(root, operands), levels)

    def _pairwise(self, function: str, first: Node, second: Node) -> list[Level]:
        combine = _PAIRWISE[function]
        levels = []
        for a, b in itertools.product([ORDINARY, *self.masks.of(first)], [ORDINARY, *self.masks.of(second)]):
            # Masks that cancel leave no level of their own: either one of them prevails, or the result is ordinary.
            if abs(combine(a.held, b.held)) >= max(abs(a.held), abs(b.held)) or function in ("max", "min"):
                levels.append(Level(combine(a.true, b.true), combine(a.held, b.held), a.suspected or b.suspected))
        return levels

    def _sum_along_axes(self, root: Node, x: Node) -> Node:
        terms = x.shape[root.params["axis"]] if root.op == "cumsum" else x.size // max(root.size, 1)
        if reach(self.masks.of(x)) * terms > SATURATED:
            x = self.masks.shrunk(x, SATURATED / terms)
        return self.masks.note(self.builder.with_inputs(root, [x]), _times(self.masks.of(x), (1, terms)))

    def _times_constant(self, root: Node, x: Node, factor: Node) -> Node | None:
        if root.op == "div":
            factor = reciprocal(self.builder, factor)
        values = compact(factor.value).astype(np.float64)
        largest = float(np.abs(values).max(initial=0))
        if not largest <= SATURATED:  # The factor is the mask, or NaN.
            return None
        # A truncation takes up to a saturated mask, but not one that a score has been added to.
        room = SATURATED if _INPUT.match(x) else SATURATED - ROOMY
        growth = max(largest, 1)
        # The weights' owner multiplies true values, so its masks must be the ones that we note.
        if reach(self.masks.of(x)) * growth > room or root.is_weight:
            # The limit stays clear of the masks whose true products fit, so that those keep their values.
            fitting = reach(level for level in self.masks.of(x) if 2 * abs(level.true) * growth < room)
            x = self.masks.shrunk(x, max(ROOMY / growth, 2 * fitting))
        sides = [side for side in (values[values < 0], values[values > 0]) if side.size]
        levels = _times(self.masks.of(x), [float(pick(side)) for side in sides for pick in (np.min, np.max)])
        if reach(levels) < _LARGEST_PRODUCT and reach(self.masks.of(x)) < _LARGEST_REAL:
            return self.masks.note(self.builder.bind(lax.mul_p, x, factor), levels)
        return self.masks.note(self._wide_product(x, factor, root.shape), levels)

    def _mask_times_flags(self, root: Node, x: Node, factor: Node) -> Node:
        """(1 − mask)·big or (mask − 1)·big. Any other factor gets the right product too, if the ring can hold that."""
        if any(abs(level.true) > SATURATED for level in self.masks.of(x)):
            x = self.masks.shrunk(x, _BEFORE_SECRET_FACTOR)
        levels = _times(self.masks.of(x), (1, -1))
        if reach(levels) < _LARGEST_PRODUCT:
            return self.masks.note(root, levels)
        operands = (factor, x) if _is_whole_number(x) else (x, factor)
        return self.masks.note(self._wide_product(*operands, root.shape), levels)

    def _times_variable(self, root: Node, x: Node, factor: Node) -> Node:
        """A product with, or a quotient by, a value that we do not know. It may have either sign."""
        levels, is_temperature = self.masks.of(x), factor.size < x.size
        if not is_temperature and reach(levels) < _LARGEST_PRODUCT:
            return root
        if all(map(_is_real, levels)):
            return self.masks.note(self._with_operand(root, x, factor), _times(levels, (1, -1)))
        if is_temperature:
            return self._round_the_product(root, x, factor)
        # Such as labels times log-probabilities. The factor is most likely 0 at the masks, so they are only suspected.
        x = self.masks.shrunk(x, _BEFORE_SECRET_FACTOR)
        suspected = [level._replace(suspected=not _is_real(level)) for level in self.masks.of(x)]
        return self.masks.note(self._with_operand(root, x, factor), _times(suspected, (1, -1)))

    def _round_the_product(self, root: Node, x: Node, factor: Node) -> Node:
        """A temperature may have any size, so infinite masks only take its sign."""
        builder, result = self.builder, self._with_operand(root, x, factor)
        levels = [level for level in self.masks.of(x) if _is_real(level)]
        for side in -1, 1:
            infinite = {level for level in self.masks.of(x) if not _is_real(level) and level.held * side > 0}
            if infinite:
                # An input's masks may have any size, so the line is drawn by value and not between levels.
                line = side * min(_LARGEST_REAL, *(abs(level.held) / 2 for level in infinite))
                is_beyond = builder.bind(lax.gt_p if side > 0 else lax.lt_p, x, builder.literal(line, x.dtype))
                is_there = builder.broadcast(is_beyond, root.shape)
                mask = builder.kernel(Scale(side * ROOMY), builder.bind(lax.sign_p, factor))
                result = builder.bind(lax.select_n_p, is_there, result, builder.broadcast(mask, root.shape))
                levels += [level._replace(held=side * ROOMY) for level in infinite]
        return self.masks.note(result, _times(levels, (1, -1)))

    def _with_operand(self, root: Node, x: Node, factor: Node) -> Node:
        """The product or quotient of x, for any result that the ring holds."""
        if root.op == "mul":
            return self._wide_product(x, factor, root.shape)
        if factor.is_weight:
            return self._wide_product(x, reciprocal(self.builder, factor), root.shape)
        return self.builder.bind(lax.div_p, x, factor)  # Its kernel takes any numerator.

    def _wide_product(self, x: Node, factor: Node, shape: tuple[int, ...]) -> Node:
        builder = self.builder
        if _is_whole_number(factor):
            return builder.broadcast(builder.kernel(Scale(float(factor.scalar or 0)), x), shape)
        steps = [factor]
        if factor.scalar is not None:
            steps = [builder.literal(step, x.dtype) for step in encodable_factors(factor.scalar)]
        for step in steps:
            x = builder.kernel(WideProduct(), builder.broadcast(x, shape), builder.broadcast(step, shape))
        return x

    def _enter_loop(self, root: Node) -> Node:
        """A body is a program of its own, to which these are inputs."""
        return self.builder.with_inputs(root, [self.masks.restored(x) for x in root.inputs])

    def _pass_on(self, root: Node) -> Node:
        function = function_of(root)
        if function in _RANKINGS:
            root = self.builder.with_inputs(root, self._comparable(root))
        if not root.is_float:
            return root
        if function in ("max", "min"):
            return self.masks.note(root, self._pairwise(function, *root.inputs))
        if function in SELECTIONS or function in ("neg", "abs"):
            return self.masks.note(root, self.masks.passed_on(function, root.inputs))
        return root

    def _comparable(self, root: Node) -> list[Node]:
        """The operands, with room for the difference of any two entries."""
        levels = [ORDINARY, *(level for x in root.inputs for level in self.masks.of(x))]
        lowest, highest = (pick(levels, key=lambda level: level.held) for pick in (min, max))
        # An input is not taken to hold both infinities. Top-k pads with a saturated mask, which must be lowest.
        is_too_wide = highest.held - lowest.held > _LARGEST_SUM and not (lowest.suspected and highest.suspected)
        if not is_too_wide and not (function_of(root) == "top_k" and lowest.held < -SATURATED):
            return list(root.inputs)
        free = [self.masks.is_free_to_shrink(x) and bool(self.masks.of(x)) for x in root.inputs]
        return [
            self.masks.shrunk(x, ROOMY) if is_free or not any(free) else x
            for x, is_free in zip(root.inputs, free, strict=True)
        ]


def _fill_value(node: Node) -> float | None:
    """A number that the operation itself may put into its result."""
    if function_of(node) == "log_softmax" and len(node.inputs) > 1:  # Where its second operand is false.
        return -np.inf
    if node.op == "gather" and node.is_float and node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return float(node.params["fill_value"])
    return None


def _is_real(level: Level) -> bool:
    return abs(level.true) <= _LARGEST_REAL


def _is_whole_number(node: Node) -> bool:
    return node.scalar is not None and float(node.scalar).is_integer()


def _times(levels: Iterable[Level], factors: Iterable[float]) -> list[Level]:
    return [
        Level(level.true * factor, level.held * factor, level.suspected)
        for level, factor in itertools.product(levels, factors)
    ]
