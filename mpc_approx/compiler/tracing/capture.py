"""From a jaxpr to a graph: calls are inlined, short scans unrolled, and half precision widened to float32.

SPU keeps all floats in one ring, so half precision saves nothing there, and a cast to it aborts the run.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpc_approx import _compat
from mpc_approx.compiler.graph import SECRET, Builder, Graph, Node
from mpc_approx.kernels.elementwise import Cast
from mpc_approx.support import scopes
from mpc_approx.support.arrays import widened

_IDENTITIES = {"stop_gradient", "copy", "device_put", "name", "sharding_constraint"}
CONTROL_FLOW = {"scan", "while", "cond"}
_BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}
# Stacked layers are unrolled so that each gets its own rewrites. Longer loops, such as over time, stay loops.
_MAX_UNROLLED = 48


def from_jaxpr(
    closed: Any, roles: Sequence[str], *, within: scopes.Scopes = (), constants: Mapping[int, Node] | None = None
) -> Graph:
    """The graph of a closed jaxpr.

    Args:
      closed: the jaxpr.
      roles: the role of each input.
      within: the scopes round the jaxpr.
      constants: by position, nodes to read in the place of inputs.
    """
    builder = Builder()
    inputs = [
        builder.input(i, aval.shape, widened(aval.dtype), role)
        for i, (aval, role) in enumerate(zip(closed.in_avals, roles, strict=True))
    ]
    operands = [(constants or {}).get(i, node) for i, node in enumerate(inputs)]
    return Graph(builder, tuple(inputs), tuple(_inline(builder, closed, operands, within)))


def to_jaxpr(graph: Graph, within: scopes.Scopes = ()) -> Any:
    """The reverse of `from_jaxpr`. Each operation keeps its place in the model."""

    def step(node: Node, operands: list[Any]) -> list[Any]:
        with contextlib.ExitStack() as stack:
            for name in node.scopes[len(within) :]:
                stack.enter_context(jax.named_scope(name))
            return node.apply(operands)

    return jax.make_jaxpr(lambda *arrays: graph.evaluate(arrays, step))(*(node.aval for node in graph.inputs))


def body_jaxprs(op: str, params: Mapping[str, Any]) -> list[Any]:
    """A `scan`'s body, a `while`'s condition and body, or a `cond`'s branches."""
    return list(params["branches"]) if op == "cond" else [params[name] for name in _BODIES[op]]


def with_body_jaxprs(op: str, params: Mapping[str, Any], jaxprs: Sequence[Any]) -> dict[str, Any]:
    """The parameters of a loop or branch, with other bodies."""
    replaced = {"branches": tuple(jaxprs)} if op == "cond" else dict(zip(_BODIES[op], jaxprs, strict=True))
    return {**params, **replaced}


def inline_function(builder: Builder, function: Callable[..., Any], *inputs: Node) -> list[Node]:
    """Adds the nodes of a JAX function, at the place of `builder.like`."""
    like = builder.like
    assert like is not None
    results = _inline(builder, _traced(function, *(node.aval for node in inputs)), inputs, like.scopes, like.part_of)
    builder.like = like
    return results


@functools.lru_cache(maxsize=256)
def _traced(function: Callable[..., Any], *avals: Any) -> Any:
    return jax.make_jaxpr(lambda *arrays: function(*arrays))(*avals)


def map_bodies(params: dict[str, Any], transform: Callable[[Graph], Graph]) -> dict[str, Any]:
    """The parameters of a loop or branch, with each of its bodies transformed as a graph."""

    def visit(value: Any) -> Any:
        if isinstance(value, jax.core.ClosedJaxpr):
            graph = transform(from_jaxpr(value, [SECRET] * len(value.in_avals)))
            return jax.make_jaxpr(lambda *arrays: graph.evaluate(arrays))(*(node.aval for node in graph.inputs))
        return tuple(map(visit, value)) if isinstance(value, tuple) else value

    return {name: visit(value) for name, value in params.items()}


def _inline(
    builder: Builder, closed: Any, inputs: Sequence[Node], outer: scopes.Scopes, part_of: str = ""
) -> list[Node]:
    jaxpr, constants = (closed.jaxpr, closed.consts) if isinstance(closed, jax.core.ClosedJaxpr) else (closed, ())
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    nodes.update(
        (var, _constant(builder, value, var.aval)) for var, value in zip(jaxpr.constvars, constants, strict=True)
    )

    def read(var: Any) -> Node:
        return _constant(builder, var.val, var.aval) if isinstance(var, jax.core.Literal) else nodes[var]

    for eqn in jaxpr.eqns:
        op, operands = eqn.primitive.name, [read(var) for var in eqn.invars]
        here = outer + _compat.scope_names(eqn)
        builder.like = Node("", (), {}, (), None, frozenset(), scopes=here, part_of=part_of)
        if op in _compat.CALLS:
            results = _inline(builder, eqn.params[_compat.CALLS[op]], operands, here, part_of)
        elif op == "scan" and 0 < eqn.params["length"] <= _MAX_UNROLLED:
            results = _unroll(builder, eqn.params, operands, here, part_of)
        elif op in _IDENTITIES or isinstance(eqn.params.get("kernel"), Cast):
            results = operands
        else:
            results = _convert(builder, eqn, operands)
        nodes.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _constant(builder: Builder, value: Any, aval: Any) -> Node:
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            data = builder.literal(jax.random.key_data(value))
        return builder.bind(_compat.wrap_key_p, data, impl=_compat.key_implementation(aval.dtype))
    if aval.dtype == jax.dtypes.float0:
        return builder.literal(np.zeros(aval.shape, aval.dtype))
    return builder.literal(value, widened(aval.dtype))


def _convert(builder: Builder, eqn: Any, operands: list[Node]) -> list[Node]:
    op, params = eqn.primitive.name, dict(eqn.params)
    avals = [jax.core.ShapedArray(var.aval.shape, widened(var.aval.dtype)) for var in eqn.outvars]
    if op == "iota":
        steps = np.arange(params["shape"][params["dimension"]]).astype(avals[0].dtype)
        column = [-1 if axis == params["dimension"] else 1 for axis in range(avals[0].ndim)]
        return [builder.literal(np.broadcast_to(steps.reshape(column), params["shape"]))]
    if op in ("reshape", "squeeze"):
        order = params["dimensions"] if op == "reshape" else None
        return [builder.reshape(builder.transpose(operands[0], order) if order else operands[0], avals[0].shape)]
    if op == "transpose":
        return [builder.transpose(operands[0], params["permutation"])]
    if op == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], operands[0].shape, strict=True))
        return [
            builder.broadcast(
                builder.reshape(operands[0], [sizes.get(i, 1) for i in range(avals[0].ndim)]), avals[0].shape
            )
        ]
    if op == "convert_element_type" and operands[0].dtype == avals[0].dtype:
        return operands
    if op == "add_any":
        return [builder.bind(lax.add_p, *operands)]
    if op == "bitcast_convert_type":  # The bits of a half are not those of its wide form.
        x = (
            builder.kernel(Cast(eqn.invars[0].aval.dtype), *operands)
            if operands[0].dtype != eqn.invars[0].aval.dtype
            else operands[0]
        )
        y = builder.bind(eqn.primitive, x, **params)
        return [y if y.dtype == avals[0].dtype else builder.kernel(Cast(avals[0].dtype), y)]
    params.update({name: widened(value) for name, value in params.items() if isinstance(value, np.dtype)})
    if getattr(params.get("kernel"), "dtype", None) is not None:
        params["kernel"] = dataclasses.replace(params["kernel"], dtype=widened(params["kernel"].dtype))
    if "weak_type" in params:
        params["weak_type"] = False
    if op in CONTROL_FLOW:
        graphs = [from_jaxpr(body, [SECRET] * len(body.in_avals)) for body in body_jaxprs(op, params)]
        params = with_body_jaxprs(op, params, [to_jaxpr(graph) for graph in graphs])
    return [builder.make(eqn.primitive, operands, params, aval, i) for i, aval in enumerate(avals)]


def _unroll(
    builder: Builder, params: dict[str, Any], operands: list[Node], here: scopes.Scopes, part_of: str
) -> list[Node]:
    fixed, carried = params["num_consts"], params["num_carry"]
    constants, carry, stacks = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
    steps: dict[int, list[Node]] = {}
    for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
        rows = [builder.slice(x, (i, *[0] * (len(x.shape) - 1)), (i + 1, *x.shape[1:])) for x in stacks]
        rows = [builder.reshape(row, row.shape[1:]) for row in rows]
        results = _inline(builder, params["jaxpr"], [*constants, *carry, *rows], here, part_of)
        carry, steps[i] = results[:carried], [builder.reshape(y, (1, *y.shape)) for y in results[carried:]]
    columns = zip(*(steps[i] for i in sorted(steps)), strict=True)
    return [*carry, *(builder.bind(lax.concatenate_p, *column, dimension=0) for column in columns)]
