"""The logarithms of exponentials, taken before the exponentials are rounded.

sigmoid(−8) is 88 units of resolution, and a fit of it is right only to 1e-3 in absolute terms. So its logarithm and
its reciprocal cannot be had from it. They can from x: log(sigmoid(x)) = −softplus(−x). Whatever is built of
exponentials by products, sums and moves has such a *log form*.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

import numpy as np
from jax import lax

from mpc_approx.circuit.primitive import Kernel
from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Node
from mpc_approx.compiler.patterns import Pattern, either, kernel, op, reshaped, scalar, var
from mpc_approx.compiler.recognize.operands import activation, as_rows, broadcasting, negated, plus
from mpc_approx.fits import catalogue
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.kernels.exponential import Exp, LogSoftplus
from mpc_approx.kernels.log_softmax import LogAddExp, LogSoftmax, LogSumExp, PreciseSoftplus
from mpc_approx.kernels.softmax import MAX_ROW, Softmax

_X = var("x")
_SIGMOID = activation("sigmoid", _X)
_READS = {*clear.MOVES, "rev", "gather", "dynamic_slice"}
# How many steps back from a logarithm or a divisor the exponentials may lie.
_MAX_DEPTH = 16


@dataclass(frozen=True)
class LogForm:
    """constant + Σ weight·node, kept apart so that equal terms cancel before anything is approximated."""

    terms: dict[Node, float] = field(default_factory=dict)
    constant: float = 0.0

    def plus(self, other: LogForm, times: float = 1.0) -> LogForm:
        terms = dict(self.terms)
        for node, weight in other.terms.items():
            terms[node] = terms.get(node, 0.0) + times * weight
        return LogForm(
            {node: weight for node, weight in terms.items() if weight}, self.constant + times * other.constant
        )


@dataclass(frozen=True)
class Product:
    """coefficient·Π above/Π below."""

    coefficient: float = 1.0
    above: tuple[Node, ...] = ()
    below: tuple[Node, ...] = ()

    @staticmethod
    def of(node: Node, known: dict[Node, Product] | None = None, depth: int = _MAX_DEPTH) -> Product:
        """The node read through products, quotients and small powers. `known` has those of nodes that hide theirs."""
        if known and node in known:
            return known[node]
        if node.scalar is not None and node.scalar != 0 and math.isfinite(node.scalar):
            return Product(node.scalar)
        is_small_power = node.op == "integer_pow" and abs(node.params["y"]) <= 4
        if not depth or node.is_constant or not (node.op in ("mul", "div", "neg") or is_small_power):
            return Product(above=(node,))
        first, *others = (Product.of(x, known, depth - 1) for x in node.inputs)
        if node.op == "neg":
            return Product(-1.0).times(first)
        if node.op == "integer_pow":
            factor = first if node.params["y"] > 0 else first.inverse
            return functools.reduce(Product.times, [factor] * abs(node.params["y"]), Product())
        return first.times(others[0] if node.op == "mul" else others[0].inverse)

    @property
    def inverse(self) -> Product:
        return Product(1 / self.coefficient, self.below, self.above)

    def times(self, other: Product) -> Product:
        return Product(self.coefficient * other.coefficient, self.above + other.above, self.below + other.below)

    def build(self, builder: Builder, dtype: np.dtype) -> Node:
        if self.above:
            y = builder.times(
                functools.reduce(functools.partial(builder.bind, lax.mul_p), self.above), self.coefficient
            )
        else:
            y = builder.literal(self.coefficient, dtype)
        return functools.reduce(functools.partial(builder.bind, lax.div_p), self.below, y)


class LogForms:
    """Finds log forms in one graph. It makes each new kernel once, which the builder does not for pending ones."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._kernels: dict[tuple[Kernel, tuple[Node, ...]], Node] = {}

    def of(self, node: Node, depth: int = _MAX_DEPTH) -> LogForm | None:
        """The logarithm of a node that is built of exponentials, in terms of their operands."""
        if not depth or not node.is_float or not node.is_secret or node.is_weight:
            return None
        if node.kernel:
            return self._of_function(node)
        if found := (1 - _X).match(node):
            return self._of_complement(found.x, depth - 1)
        if node.op == "clamp":
            low, x, high = node.inputs
            return self.of(self.builder.bind(lax.min_p, self.builder.bind(lax.max_p, x, low), high), depth - 1)
        if node.op in ("mul", "div", "integer_pow"):
            return self._of_product(node, depth - 1)
        if node.op in ("add", "max", "min"):
            return self._of_pair(node, depth - 1)
        if node.op == "select_n" and len(node.inputs) == 3:
            return self._of_selection(node, depth - 1)
        if node.op not in (*_READS, "abs", "sqrt", "reduce_sum") or not (inner := self.of(node.inputs[0], depth - 1)):
            return None
        if node.op in ("abs", "sqrt"):
            return inner if node.op == "abs" else LogForm().plus(inner, 0.5)
        logs = self.build(inner, node.inputs[0])
        if node.op == "reduce_sum":
            return self._of_sum(node, logs)
        if node.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP and not np.isnan(node.params["fill_value"]):
            return None
        return LogForm({self.builder.with_inputs(node, [logs, *node.inputs[1:]]): 1.0})

    def build(self, form: LogForm, like: Node) -> Node:
        """The form as a node of this one's shape."""
        total: Node | None = None
        for node, weight in sorted(form.terms.items(), key=lambda term: term[1] < 0):
            term = self.builder.times(node, abs(weight))
            if total is None:
                total = term if weight > 0 else negated(self.builder, term)
            else:
                total = self.builder.bind(lax.add_p if weight > 0 else lax.sub_p, total, term)
        total = plus(self.builder, total, form.constant) if total else self.builder.literal(form.constant, like.dtype)
        return self.builder.broadcast(total, like.shape)

    def kernel(self, function: Kernel, *operands: Node) -> Node:
        if (function, operands) not in self._kernels:
            self._kernels[function, operands] = broadcasting(self.builder, function, *operands)
        return self._kernels[function, operands]

    def _log_sigmoid(self, x: Node) -> LogForm:
        return LogForm({self.kernel(PreciseSoftplus(), negated(self.builder, x)): -1.0})

    def _of_function(self, node: Node) -> LogForm | None:
        if found := kernel(Exp, _X).match(node):
            return LogForm({found.x: node.kernel.rate})
        if found := _SIGMOID.match(node) or _derivative("softplus").match(node):
            return self._log_sigmoid(found.x)
        if found := _derivative("sigmoid").match(node):
            return self._log_sigmoid(found.x).plus(self._log_sigmoid(negated(self.builder, found.x)))
        if found := activation("softplus", _X).match(node):
            return LogForm({self.kernel(LogSoftplus(), found.x): 1.0})
        if type(node.kernel) is Softmax and node.kernel.scale == 1:
            return LogForm({self.kernel(LogSoftmax(choice=node.kernel.choice), *node.inputs): 1.0})
        return None

    def _of_complement(self, p: Node, depth: int) -> LogForm | None:
        """The form of 1 − p, where p is a sigmoid that may have been moved or clipped since."""
        if found := _SIGMOID.match(p):
            return self._log_sigmoid(negated(self.builder, found.x))

        def complement(x: Node) -> Node:
            return self.builder.bind(lax.sub_p, self.builder.literal(1, x.dtype), x)

        if p.op in clear.MOVES:
            return self.of(self.builder.with_inputs(p, [complement(p.inputs[0])]), depth)
        if p.op in ("max", "min"):
            return self.of(
                self.builder.bind(lax.min_p if p.op == "max" else lax.max_p, *map(complement, p.inputs)), depth
            )
        if p.op == "clamp":
            return self.of(self.builder.bind(lax.clamp_p, *map(complement, p.inputs[::-1])), depth)
        return None

    def _of_product(self, node: Node, depth: int) -> LogForm | None:
        product = Product.of(node)
        if product.coefficient <= 0 or node in product.above:
            return None
        total, is_exponential = LogForm(constant=math.log(product.coefficient)), False
        for factors, power in (product.above, 1), (product.below, -1):
            for x in factors:
                form = self.of(x, depth)
                is_exponential |= form is not None
                if not (form := form or (self._of_weights(x) if power > 0 else None)):
                    return None
                total = total.plus(form, power)
        return total if is_exponential else None

    def _of_weights(self, node: Node) -> LogForm | None:
        """The logarithm of a mask, or of constants that are not negative. These do not count as exponentials."""
        if node.is_constant and np.all(node.value >= 0):
            if node.scalar:
                return LogForm(constant=math.log(node.scalar))
            with np.errstate(divide="ignore"):
                return LogForm({self.builder.literal(np.log(node.value), node.dtype): 1.0})
        if found := reshaped(op("convert_element_type", var("mask", dtype="bool"))).match(node):
            logs = (self.builder.literal(np.broadcast_to(node.dtype.type(x), node.shape)) for x in (-np.inf, 0))
            return LogForm(
                {self.builder.bind(lax.select_n_p, self.builder.reshape(found.mask, node.shape), *logs): 1.0}
            )
        return None

    def _of_operands(self, operands: tuple[Node, ...], depth: int) -> list[LogForm] | None:
        """The forms of exponentials and constants, if each operand is one and some are exponentials."""
        forms = []
        for x in operands:
            if not (form := self._of_weights(x) if x.is_constant else self.of(x, depth)):
                return None
            forms.append(form)
        return forms

    def _of_pair(self, node: Node, depth: int) -> LogForm | None:
        if not (forms := self._of_operands(node.inputs, depth)):
            return None
        if node.op == "add" and not all(form.terms for form in forms):
            number, other = sorted(forms, key=lambda form: len(form.terms))
            excess = self.build(other.plus(number, -1), node)
            return LogForm({self.kernel(PreciseSoftplus(), excess): 1.0}, number.constant)
        logs = [self.build(form, node) for form in forms]
        joined = self.kernel(LogAddExp(), *logs) if node.op == "add" else self.builder.bind(node.primitive, *logs)
        return LogForm({joined: 1.0})

    def _of_selection(self, node: Node, depth: int) -> LogForm | None:
        which, *cases = node.inputs
        if all(x.is_constant for x in cases) or not (forms := self._of_operands(tuple(cases), depth)):
            return None
        return LogForm({self.builder.with_inputs(node, [which, *(self.build(form, node) for form in forms)]): 1.0})

    def _of_sum(self, node: Node, logs: Node) -> LogForm | None:
        axes = node.params["axes"]
        if not 0 < math.prod(logs.shape[axis] for axis in axes) <= MAX_ROW:
            return None
        logs, shift = self._without_shift(logs, axes)
        total = self.builder.reshape(self.kernel(LogSumExp(), as_rows(self.builder, logs, axes)), node.shape)
        return LogForm({total: 1.0} | ({self.builder.reshape(shift, node.shape): -1.0} if shift else {}))

    def _without_shift(self, logs: Node, axes: tuple[int, ...]) -> tuple[Node, Node | None]:
        """Logits without the maximum that was taken off each row, which the kernel finds for itself; and that shift."""
        per_row = tuple(1 if axis in axes else size for axis, size in enumerate(logs.shape))
        shifted = _X.where(lambda x: x.shape == logs.shape) - var("shift").where(
            lambda shift: shift.shape == per_row or shift.size == math.prod(per_row) == 1
        )
        hidden = scalar().where(lambda fill: fill.scalar == -np.inf)
        found = either(shifted, op("select_n", var("mask"), hidden, shifted)).match(logs)
        if found is None:
            return logs, None
        if logs.op == "select_n":
            return self.builder.with_inputs(logs, [*logs.inputs[:2], found.x]), found.shift
        return found.x, found.shift


@functools.cache
def _derivative(function: str) -> Pattern:
    """The fit that stands for an activation's derivative in a gradient."""
    fit = catalogue.activation(function, "default").gradient
    return kernel(Piecewise, _X).where(lambda node: node.kernel == fit)
