"""Uses the log form of an exponential wherever it stands under a logarithm or in a divisor."""

from __future__ import annotations

import math

from jax import lax

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.passes.simplify import unshaped
from mpc_approx.compiler.patterns import Rule, either, kernel, op, reshaped, rewrite, rule, scalar, var
from mpc_approx.compiler.recognize.log_forms import LogForm, LogForms, Product
from mpc_approx.compiler.recognize.operands import activation, broadcasting, negated, plus
from mpc_approx.kernels.exponential import Exp
from mpc_approx.kernels.log_softmax import LogAddExp, LogSoftmax, LogSumExp

_X, _Y = var("x"), var("y")
_SOFTPLUS = activation("softplus", _X)
# These need no help as divisors: 1 + e^x, and a sum of exponentials from which the maximum was taken off.
_SHIFTED_EXP = kernel(Exp, _X - var().where(lambda shift: _is_a_maximum(shift)))
_SHIFTED_SUM = op("reduce_sum", either(_SHIFTED_EXP, op("select_n", var(), 0, _SHIFTED_EXP)))
_AT_LEAST_ONE = reshaped(
    either(
        var() + scalar().where(lambda node: (node.scalar or 0) >= 1), _SHIFTED_SUM, op("abs", reshaped(_SHIFTED_SUM))
    )
)


def recognize_logarithms(graph: Graph) -> Graph:
    stable = _StableForms(graph.builder)
    rules = [
        Rule(op("log", _X), stable.log),
        Rule(op("log1p", _X), stable.log1p),
        Rule(var("p") * op({"pad", "scatter-add", "dynamic_update_slice"}, name="placed"), stable.gradient_of_a_read),
        Rule(op({"mul", "div", "integer_pow"}, dtype="float", role="activation"), stable.ratio),
    ]
    return rewrite(graph, *rules, _log_add_exp, _log_add_exp_of_numbers, _restored_shift)


class _StableForms:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.forms = builder, LogForms(builder)
        # A ratio is rewritten before the product round it is seen, in which more may cancel.
        self.rewritten: dict[Node, Product] = {}

    def log(self, x: Node) -> Node | None:
        form = self.forms.of(x)
        return self.forms.build(form, x) if form else None

    def log1p(self, x: Node) -> Node | None:
        one = self.builder.literal(1, x.dtype)
        return self.log(self.builder.bind(lax.sub_p, one, *x.inputs) if x.op == "neg" else plus(self.builder, x, 1))

    def ratio(self, root: Node) -> Node | None:
        """A product with exponentials below the line, as its other factors times one exponential."""
        product = Product.of(root, self.rewritten)
        below = [(x, form) for x in product.below if (form := self.forms.of(x))]
        if not below:
            return None
        above = [(x, form) for x in product.above if (form := self.forms.of(x))]
        # A plain division is right, and cheaper, if the divisor cannot be small nor the dividend too large.
        if all(_AT_LEAST_ONE.match(x) for x, _ in below) and all(_SHIFTED_EXP.match(x) for x, _ in above):
            return None
        exponent = LogForm()
        for factors, power in (above, 1), (below, -1):
            for _, form in factors:
                exponent = exponent.plus(form, power)
        taken = dict(above + below)
        others = (tuple(x for x in side if x not in taken) for side in (product.above, product.below))
        rest = Product(product.coefficient, *others)
        y = self.builder.broadcast(self._times_exp(rest, exponent, root, only_divides=not above), root.shape)
        if exponent.terms:
            self.rewritten[y] = product
        return y

    def _times_exp(self, rest: Product, exponent: LogForm, like: Node, only_divides: bool) -> Node:
        builder, coefficient = self.builder, rest.coefficient * math.exp(exponent.constant)

        def times(*factors: Node, number: float = coefficient) -> Node:
            return Product(number, rest.above + factors, rest.below).build(builder, like.dtype)

        if not exponent.terms:
            return times()
        (term, weight), *others = exponent.terms.items()
        if not others and weight == 1 and (found := _SOFTPLUS.match(term)):
            return times(plus(builder, self.forms.kernel(Exp(), found.x), 1))
        logs = self.forms.build(LogForm(exponent.terms, math.log(abs(coefficient))), like)
        sign = math.copysign(1, coefficient)
        if not only_divides or not rest.above or (not others and weight < 0 and isinstance(term.kernel, LogSoftmax)):
            return times(self.forms.kernel(Exp(), logs), number=sign)
        # The divisor may be large or small, and only the exponential of a positive number keeps all its digits.
        is_negative = builder.bind(lax.lt_p, logs, builder.literal(0, like.dtype))
        large = self.forms.kernel(Exp(), builder.bind(lax.select_n_p, is_negative, logs, negated(builder, logs)))
        divided = builder.bind(lax.div_p, times(number=sign), large)
        return builder.bind(lax.select_n_p, is_negative, times(large, number=sign), divided)

    def gradient_of_a_read(self, root: Node, p: Node, placed: Node) -> Node | None:
        """In the gradient of log(p[i]), g/p[i] is put among zeros and multiplied by p. That is g among zeros."""
        position = {"pad": 0, "scatter-add": 2, "dynamic_update_slice": 1}[placed.op]
        values, zeros = placed.inputs[position], placed.inputs[1 if placed.op == "pad" else 0]
        if zeros.scalar != 0 or not p.shape == placed.shape == root.shape or not self.forms.of(p):
            return None
        product = Product.of(unshaped(values), self.rewritten)
        for i, divisor in enumerate(product.below):
            if divisor.shape == unshaped(values).shape and _reads_back(unshaped(divisor), p, placed):
                rest = Product(product.coefficient, product.above, product.below[:i] + product.below[i + 1 :])
                cancelled = self.builder.broadcast(rest.build(self.builder, p.dtype), divisor.shape)
                operands = list(placed.inputs)
                operands[position] = self.builder.reshape(cancelled, values.shape)
                return self.builder.with_inputs(placed, operands)
        return None


def _reads_back(read: Node, p: Node, placed: Node) -> bool:
    """Whether `read` takes from p the very elements that `placed` writes."""
    if not read.inputs or read.inputs[0] is not p:
        return False
    if (read.op, placed.op) == ("slice", "pad"):
        starts = tuple((low, between) for low, _, between in placed.params["padding_config"])
        unstrided = set(read.params["strides"] or ()) <= {1}
        same_start = starts == tuple((start, 0) for start in read.params["start_indices"])
        return unstrided and same_start and read.shape == placed.inputs[0].shape
    if (read.op, placed.op) == ("dynamic_slice", "dynamic_update_slice"):
        return read.inputs[1:] == placed.inputs[2:] and read.shape == placed.inputs[1].shape
    if (read.op, placed.op) == ("gather", "scatter-add"):
        same_layout = tuple(read.params["dimension_numbers"]) == tuple(placed.params["dimension_numbers"])
        return same_layout and read.inputs[1] is placed.inputs[1] and read.shape == placed.inputs[2].shape
    return False


def _is_a_maximum(node: Node, depth: int = 5) -> bool:
    """Whether the node is a row's maximum, which `logsumexp` also guards against infinities."""
    if node.op == "reduce_max":
        return True
    return (
        depth > 0
        and node.op in ("reshape", "max", "select_n")
        and any(_is_a_maximum(x, depth - 1) for x in node.inputs)
    )


_DISTANCE = op("abs", _X - _Y)


@rule(op("max", _X, _Y) + activation("softplus", -_DISTANCE))
def _log_add_exp(builder: Builder, x: Node, y: Node) -> Node:
    return broadcasting(builder, LogAddExp(), x, y)


@rule(op("select_n", op("ne", var("difference"), var("difference")), kernel(LogAddExp, name="sum"), var()))
def _log_add_exp_of_numbers(sum: Node) -> Node:
    """JAX tests the difference for NaN, which the ring does not hold."""
    return sum


@rule(reshaped((reshaped(kernel(LogSumExp)).named("total") - var("taken")).named("difference")) + var("added"))
def _restored_shift(
    builder: Builder, root: Node, total: Node, difference: Node, taken: Node, added: Node
) -> Node | None:
    """logsumexp(x − m) + m is logsumexp(x), and then nothing may need the maximum m."""
    is_aligned = (
        taken.shape == total.shape == difference.shape and added.shape == root.shape and total.size == root.size
    )
    return builder.reshape(total, root.shape) if is_aligned and unshaped(taken) is unshaped(added) else None
