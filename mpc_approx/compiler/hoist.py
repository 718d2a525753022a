"""Splits off what the weights' owner computes in the clear."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import WEIGHT, Graph, Node, in_order
from mpc_approx.errors import UsageError
from mpc_approx.kernels.matmul import Matmul
from mpc_approx.support.arrays import is_random_key


def hoist(graph: Graph) -> tuple[dict[str, Node], Graph]:
    """The arrays to share, each named after how it is computed, and the graph that takes them first."""
    names = {node: name_of(node) for node in _to_share(graph)}
    shared = {name: node for node, name in sorted(names.items(), key=lambda item: item[1])}
    inputs = {name: graph.builder.input(name, node.shape, node.dtype, WEIGHT) for name, node in shared.items()}
    outputs = graph.rewritten_knowing(lambda _, __, old: inputs[names[old]] if old in names else None).outputs
    return shared, Graph(graph.builder, (*inputs.values(), *(x for x in graph.inputs if not x.is_weight)), outputs)


def _to_share(graph: Graph) -> list[Node]:
    """The last nodes that depend on weights alone, less the steps that SPU may as well do."""
    # A transpose that sets a product's layout must really be carried out, and not just noted in the strides.
    laid_out = {_before_views(x) for node in graph.nodes if isinstance(node.kernel, Matmul) for x in node.inputs}
    waiting = [*(x for node in graph.nodes if not node.is_weight for x in node.inputs), *graph.outputs]
    seen, found = set(), []
    while waiting:
        node = waiting.pop()
        if node.is_weight and node not in seen:
            seen.add(node)
            if _is_free_on_spu(node) and node not in laid_out:
                waiting += node.inputs
            else:
                found.append(node)
    return found


def _is_free_on_spu(node: Node) -> bool:
    """Such steps often depend on the input's length. Left to SPU, one set of shares serves any length."""
    if node.op in ("add", "sub", "neg"):  # Integers wrap round at their own width in the clear, but not on SPU.
        return node.is_float
    if node.op == "gather":
        return node.inputs[1].is_constant
    if node.op == "select_n":
        return node.inputs[0].is_constant
    return node.op in clear.MOVES or node.op in ("concatenate", "pad")


def _before_views(node: Node) -> Node:
    return _before_views(node.inputs[0]) if node.op in ("reshape", "slice") else node


def compute(node: Node, weights: Sequence[Any] | Mapping[Any, Any]) -> np.ndarray:
    """The value of a shared array, from the original weights by the names of their nodes."""
    steps = in_order([node], skip=lambda each: each.is_constant)
    uses = collections.Counter(x for step in steps for x in step.inputs)
    values: dict[Node, np.ndarray] = {}
    for step in steps:
        if step.op == "input":
            values[step] = _as_traced(weights[step.params["name"]], step.dtype)
            continue
        values[step] = step.apply_on_host([x.value if x.is_constant else values[x] for x in step.inputs])
        uses.subtract(step.inputs)
        for x in step.inputs:
            if not uses[x]:
                values.pop(x, None)
    return np.array(values[node], order="C", copy=False)


def _as_traced(weight: Any, dtype: np.dtype) -> np.ndarray:
    """A weight in the dtype that JAX traced it with, which for 64 bits is narrower than its own."""
    if is_random_key(dtype):
        return weight
    weight = np.asarray(weight)
    converted = weight.astype(dtype, copy=False)
    if dtype.kind in "iu" and weight.dtype != dtype and not np.array_equal(converted, weight):
        raise UsageError(
            f"A weight of shape {weight.shape} holds integers that do not fit {dtype}, which JAX computes them in. "
            "Scale them down, or store them as floats."
        )
    return converted


def name_of(root: Node) -> str:
    """Equal for two nodes, in any process, only if they compute the same from the same weights.

    It is made from the steps and their constants. No weight's value goes into it.
    """
    digests: dict[Node, str] = {}
    for node in in_order([root]):
        params = node.params["key"] if node.op == "literal" else _described(node.params)
        description = node.op, params, node.result, node.shape, str(node.dtype), [digests[x] for x in node.inputs]
        digests[node] = hashlib.sha256(repr(description).encode()).hexdigest()[:32]
    return "w" + digests[root]


def _described(value: Any) -> Any:
    """A parameter in full, as plain data. Its own `repr` might leave out values, or hold an address."""
    if isinstance(value, dict):
        return [(key, _described(each)) for key, each in sorted(value.items())]
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if isinstance(value, np.ndarray | jax.Array):
        array = np.asarray(value)
        return array.shape, str(array.dtype), hashlib.sha256(array.tobytes()).hexdigest()
    if isinstance(value, jax.core.ClosedJaxpr):
        return _described([value.jaxpr, value.consts])
    if isinstance(value, jax.core.Jaxpr):
        return _described_jaxpr(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value).__qualname__, _described(fields)
    if callable(value) and "<" not in getattr(value, "__qualname__", "<") and not hasattr(value, "__self__"):
        return value.__module__, value.__qualname__
    return repr(value)


def _described_jaxpr(jaxpr: jax.core.Jaxpr) -> list[Any]:
    numbers: dict[Any, int] = {}

    def described(variables: Sequence[Any]) -> list[Any]:
        return [
            _described(np.asarray(var.val, getattr(var.aval, "dtype", None)))
            if isinstance(var, jax.core.Literal)
            else (numbers.setdefault(var, len(numbers)), str(var.aval))
            for var in variables
        ]

    inputs = described([*jaxpr.constvars, *jaxpr.invars])
    equations = [
        (each.primitive.name, _described(each.params), described(each.invars), described(each.outvars))
        for each in jaxpr.eqns
    ]
    return [inputs, equations, described(jaxpr.outvars)]
