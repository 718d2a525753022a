"""From a jaxpr to a graph and back. Calls are inlined, short scans unrolled, and half precision widened to float32."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ClosedJaxpr, Jaxpr, JaxprEqn

from mpc_approx import _compat
from mpc_approx.compiler.graph import SECRET, Builder, Graph, Node
from mpc_approx.compiler.tracing import jaxprs, random_loops
from mpc_approx.compiler.tracing.derivatives import DerivativeRule
from mpc_approx.kernels.elementwise import Cast
from mpc_approx.support.arrays import is_random_key, widened
from mpc_approx.support.scopes import Scopes

_IDENTITIES = {"stop_gradient", "copy", "device_put", "name", "sharding_constraint"}
CONTROL_FLOW = {"scan", "while", "cond"}
_BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}
# Stacked layers are unrolled so that each gets its own rewrites. Longer loops, such as over time, stay loops.
_MAX_UNROLLED = 48


def from_jaxpr(
    closed: ClosedJaxpr,
    roles: Sequence[str],
    *,
    names: Sequence[int | str] = (),
    within: Scopes = (),
    constants: Mapping[int, Node] | None = None,
) -> Graph:
    """The graph of a jaxpr.

    Args:
      closed: the jaxpr.
      roles: for each input.
      names: for the first inputs. The others are named by their position.
      within: the scopes round the jaxpr.
      constants: by position, nodes to read in the place of inputs.
    """
    builder = Builder()
    names = [*names, *range(len(names), len(roles))]
    inputs = [
        builder.input(name, aval.shape, widened(aval.dtype), role)
        for name, aval, role in zip(names, closed.in_avals, roles, strict=True)
    ]
    operands = [(constants or {}).get(place, node) for place, node in enumerate(inputs)]
    return Graph(builder, tuple(inputs), tuple(_Inliner(builder, within).inline(closed, operands)))


def with_derivative_rules(closed: ClosedJaxpr, inputs: Sequence[Node]) -> Graph:
    """A graph that has the jaxpr's derivatives as well as its values. Rewrites cannot see across the rules in it."""
    builder = Builder()
    return Graph(builder, tuple(inputs), tuple(_Inliner(builder, keeps_rules=True).inline(closed, inputs)))


def has_derivative_rules(jaxpr: ClosedJaxpr | JaxprEqn) -> bool:
    return any(equation.primitive.name in _compat.DERIVATIVE_RULES for equation in jaxprs.equations(jaxpr))


def to_jaxpr(graph: Graph, within: Scopes = (), *, exactly: bool = False) -> ClosedJaxpr:
    """The reverse of `from_jaxpr`. With `exactly`, each pending kernel becomes its stock function."""

    def step(node: Node, operands: list[Any]) -> list[Any]:
        with contextlib.ExitStack() as stack:
            for name in node.scopes[len(within) :]:
                stack.enter_context(jax.named_scope(name))
            if exactly and getattr(node.kernel, "pending", False):
                return jax.tree.leaves(node.kernel.exact(*operands))
            return node.apply(operands)

    return jax.make_jaxpr(lambda *arrays: graph.evaluate(arrays, step))(*(node.aval for node in graph.inputs))


def body_jaxprs(op: str, params: Mapping[str, Any]) -> list[ClosedJaxpr]:
    """A `scan`'s body, a `while`'s condition and body, or a `cond`'s branches."""
    return list(params["branches"]) if op == "cond" else [params[name] for name in _BODIES[op]]


def with_body_jaxprs(op: str, params: Mapping[str, Any], bodies: Sequence[ClosedJaxpr]) -> dict[str, Any]:
    """The parameters of a loop or branch, with other bodies."""
    replaced = {"branches": tuple(bodies)} if op == "cond" else dict(zip(_BODIES[op], bodies, strict=True))
    return {**params, **replaced}


def inline_function(builder: Builder, function: Callable[..., Any], *inputs: Node) -> list[Node]:
    """Adds the nodes of a JAX function, at the place of `builder.like`."""
    like = builder.like
    assert like is not None
    closed = _traced(function, *(node.aval for node in inputs))
    results = _Inliner(builder, like.scopes, like.part_of).inline(closed, inputs)
    builder.like = like
    return results


@functools.lru_cache(maxsize=256)
def _traced(function: Callable[..., Any], *avals: jax.core.ShapedArray) -> ClosedJaxpr:
    return jax.make_jaxpr(lambda *arrays: function(*arrays))(*avals)


@dataclass(frozen=True)
class _Inliner:
    """Adds the equations of jaxprs to a graph, at one place of the model.

    Attributes:
      keeps_rules: whether to keep `stop_gradient` and custom rules.
      in_the_clear: whether this is the body of a loop that SPU will never see.
    """

    builder: Builder
    scopes: Scopes = ()
    part_of: str = ""
    keeps_rules: bool = False
    in_the_clear: bool = False

    def inline(self, closed: ClosedJaxpr | Jaxpr, inputs: Sequence[Node]) -> list[Node]:
        jaxpr, constants = (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, [])
        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, constants, strict=True):
            nodes[var] = _constant(self.builder, value, var.aval)

        def read(var: Any) -> Node:
            return _constant(self.builder, var.val, var.aval) if isinstance(var, jax.core.Literal) else nodes[var]

        for equation in jaxpr.eqns:
            inside = _compat.scope_names(equation)
            here = dataclasses.replace(self, scopes=self.scopes + inside) if inside else self
            results = here.equation(equation, [read(var) for var in equation.invars])
            nodes.update(zip(equation.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def equation(self, equation: JaxprEqn, operands: list[Node]) -> list[Node]:
        op = equation.primitive.name
        self._take_place()
        if op == "scan" and 0 < equation.params["length"] <= _MAX_UNROLLED:
            return self._unrolled(equation.params, operands)
        if self.keeps_rules and _has_its_own_derivative(equation) and not _known_in_the_clear(operands):
            return self._with_rule(equation, operands)
        if op in _compat.CALLS:
            return self.inline(equation.params[_compat.CALLS[op]], operands)
        if op in _IDENTITIES or isinstance(equation.params.get("kernel"), Cast):
            return operands
        if op in CONTROL_FLOW:
            return self._with_random_numbers_first(equation, operands) or self._control_flow(equation, operands)
        return _operation(self.builder, equation, operands)

    def _take_place(self) -> None:
        self.builder.like = Node("", (), {}, (), None, frozenset(), scopes=self.scopes, part_of=self.part_of)

    def _with_rule(self, equation: JaxprEqn, operands: list[Node]) -> list[Node]:
        values = dataclasses.replace(self, keeps_rules=False).equation(equation, operands)
        self._take_place()
        rule = DerivativeRule(equation)
        return [self.builder.kernel(rule, *values, *operands, result=place) for place in range(len(values))]

    def _unrolled(self, params: dict[str, Any], operands: list[Node]) -> list[Node]:
        builder, first_carry, carried = self.builder, params["num_consts"], params["num_carry"]
        fixed, carry = operands[:first_carry], operands[first_carry : first_carry + carried]
        stacks = operands[first_carry + carried :]
        steps = range(params["length"])
        rows_out: dict[int, list[Node]] = {}
        for step in reversed(steps) if params["reverse"] else steps:
            results = self.inline(params["jaxpr"], [*fixed, *carry, *(_row(builder, x, step) for x in stacks)])
            carry, rows_out[step] = results[:carried], [builder.reshape(y, (1, *y.shape)) for y in results[carried:]]
        rows_of_each_stack = zip(*(rows_out[step] for step in steps), strict=True)
        return [*carry, *(builder.bind(lax.concatenate_p, *rows, dimension=0) for rows in rows_of_each_stack)]

    def _with_random_numbers_first(self, equation: JaxprEqn, operands: list[Node]) -> list[Node] | None:
        """For a loop that draws from a known key, the same with all numbers drawn beforehand. None for any other."""
        if _known_in_the_clear(operands) or not random_loops.draws(equation):
            return None
        if equation.primitive.name == "while":
            # Weights must not settle the number of steps, which every party learns.
            is_constant = [x.is_constant for x in operands]
            if counter := random_loops.step_counter(equation, is_constant):
                steps = self.inline(counter, list(itertools.compress(operands, is_constant)))[0]
                return self.inline(random_loops.as_scan(equation, int(steps.value)), operands)
        if equation.primitive.name == "scan":
            known = [_known_in_the_clear([x]) for x in operands]
            if halves := random_loops.split_scan(equation, known):
                return self._in_halves(halves, operands, known)
        return None

    def _in_halves(self, halves: random_loops.Halves, operands: list[Node], known: list[bool]) -> list[Node]:
        first = self.inline(halves.early, list(itertools.compress(operands, known)))
        early_count = halves.is_late.count(False)
        residuals, others = first[early_count:], [x for x, flag in zip(operands, known, strict=True) if not flag]
        early, late = iter(first[:early_count]), iter(self.inline(halves.late, [*residuals, *others]))
        return [next(late if flag else early) for flag in halves.is_late]

    def _control_flow(self, equation: JaxprEqn, operands: list[Node]) -> list[Node]:
        """The same loop or branch, with bodies that have been through a graph, and so hold no calls and no halves."""
        op, in_the_clear = equation.primitive.name, self.in_the_clear or _known_in_the_clear(operands)
        bodies = []
        for body in body_jaxprs(op, equation.params):
            builder = Builder()
            inputs = [builder.input(i, x.shape, widened(x.dtype), SECRET) for i, x in enumerate(body.in_avals)]
            outputs = _Inliner(builder, in_the_clear=in_the_clear).inline(body, inputs)
            bodies.append(to_jaxpr(Graph(builder, tuple(inputs), tuple(outputs)), exactly=in_the_clear))
        params = with_body_jaxprs(op, equation.params, bodies)
        return _results(self.builder, equation, operands, params)


def _known_in_the_clear(nodes: Sequence[Node]) -> bool:
    return all(node.is_constant or node.is_weight for node in nodes)


def _has_its_own_derivative(equation: JaxprEqn) -> bool:
    op = equation.primitive.name
    return op in _compat.DERIVATIVE_RULES or (op in CONTROL_FLOW and has_derivative_rules(equation))


def _row(builder: Builder, x: Node, index: int) -> Node:
    rest = x.shape[1:]
    return builder.reshape(builder.slice(x, (index, *[0] * len(rest)), (index + 1, *rest)), rest)


def _constant(builder: Builder, value: Any, aval: Any) -> Node:
    if is_random_key(aval.dtype):
        with jax.core.eval_context():
            data = builder.literal(jax.random.key_data(value))
        return builder.bind(_compat.wrap_key_p, data, impl=_compat.key_implementation(aval.dtype))
    if aval.dtype == jax.dtypes.float0:
        return builder.literal(np.zeros(aval.shape, aval.dtype))
    return builder.literal(value, widened(aval.dtype))


def _operation(builder: Builder, equation: Any, operands: list[Node]) -> list[Node]:
    """One primitive, in the one form that the rewrites expect of it."""
    op, params = equation.primitive.name, equation.params
    if op == "iota":
        return [_iota(builder, params["shape"], params["dimension"], widened(params["dtype"]))]
    if op in ("reshape", "squeeze"):
        order = params["dimensions"] if op == "reshape" else None
        x = builder.transpose(operands[0], order) if order else operands[0]
        return [builder.reshape(x, equation.outvars[0].aval.shape)]
    if op == "transpose":
        return [builder.transpose(operands[0], params["permutation"])]
    if op == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], operands[0].shape, strict=True))
        full_rank = builder.reshape(operands[0], [sizes.get(axis, 1) for axis in range(len(params["shape"]))])
        return [builder.broadcast(full_rank, params["shape"])]
    if op == "convert_element_type" and operands[0].dtype == widened(params["new_dtype"]):
        return operands
    if op == "add_any":
        return [builder.bind(lax.add_p, *operands)]
    if op == "bitcast_convert_type":
        return [_bitcast(builder, equation, operands[0])]
    if op in ("dot_general", "conv_general_dilated"):  # These may take int8 weights, say, and return floats.
        operands = [_converted(builder, x, widened(equation.outvars[0].aval.dtype)) for x in operands]
    return _results(builder, equation, operands, _widened_params(params))


def _results(builder: Builder, equation: Any, operands: list[Node], params: dict[str, Any]) -> list[Node]:
    avals = [jax.core.ShapedArray(var.aval.shape, widened(var.aval.dtype)) for var in equation.outvars]
    return [builder.make(equation.primitive, operands, params, aval, place) for place, aval in enumerate(avals)]


def _widened_params(params: dict[str, Any]) -> dict[str, Any]:
    params = {name: widened(value) if isinstance(value, np.dtype) else value for name, value in params.items()}
    if getattr(params.get("kernel"), "dtype", None) is not None:
        params["kernel"] = dataclasses.replace(params["kernel"], dtype=widened(params["kernel"].dtype))
    if "weak_type" in params:
        params["weak_type"] = False
    return params


def _iota(builder: Builder, shape: tuple[int, ...], axis: int, dtype: np.dtype) -> Node:
    along_axis = [size if each == axis else 1 for each, size in enumerate(shape)]
    return builder.literal(np.broadcast_to(np.arange(shape[axis]).astype(dtype).reshape(along_axis), shape))


def _converted(builder: Builder, x: Node, dtype: np.dtype) -> Node:
    if x.dtype == dtype:
        return x
    (equation,) = _traced(_converter(dtype), x.aval).eqns  # JAX's versions differ in the parameters.
    return builder.bind(equation.primitive, x, **equation.params)


@functools.cache
def _converter(dtype: np.dtype) -> Callable[[jax.Array], jax.Array]:
    return lambda x: lax.convert_element_type(x, dtype)


def _bitcast(builder: Builder, equation: Any, x: Node) -> Node:
    """The bits of a half are not those of its wide form, so it is narrow for just this step."""
    dtype_in = equation.invars[0].aval.dtype
    narrow = x if x.dtype == dtype_in else builder.kernel(Cast(dtype_in), x)
    y = builder.bind(equation.primitive, narrow, **equation.params)
    return y if y.dtype == widened(y.dtype) else builder.kernel(Cast(widened(y.dtype)), y)
