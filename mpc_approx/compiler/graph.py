"""A traced program as a graph that is easy to rewrite. Equal nodes are made once."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpc_approx.circuit.primitive import Kernel, kernel_p
from mpc_approx.circuit.tables import keep_in_order
from mpc_approx.compiler import clear
from mpc_approx.kernels.rows import compact
from mpc_approx.support import scopes
from mpc_approx.support.arrays import is_random_key

# The roles of inputs: known to the weights' owner alone, to no single party, or to every party at run time.
WEIGHT, SECRET, PUBLIC = "weight", "secret", "public"
# Marks what a primitive that we do not know has touched, so that nothing evaluates it ahead of time.
_FOREIGN = "foreign"
# A larger constant is not searched for being one repeated number.
_MAX_SCALAR_SIZE = 2**22


@dataclass(eq=False, repr=False)
class Node:
    """One array: an input, a literal, or one result of a primitive.

    Attributes:
      op: "input", "literal", or the primitive's name.
      sources: the roles of the inputs that the value depends on.
      result: which of the primitive's results this is.
      scopes: the named scopes round the operation, which give its module and its policy.
      part_of: the function that the node is a step of, such as a softmax left as stock.
      depth: the length of the longest path from an input or a literal.
    """

    op: str
    inputs: tuple[Node, ...]
    params: dict[str, Any]
    shape: tuple[int, ...]
    dtype: Any
    sources: frozenset[str]
    primitive: Any = None
    result: int = 0
    scopes: scopes.Scopes = ()
    part_of: str = ""

    def __post_init__(self) -> None:
        self.depth: int = 1 + max((node.depth for node in self.inputs), default=0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def aval(self) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(self.shape, self.dtype)

    @property
    def kernel(self) -> Any:
        """The `Kernel` that the node applies, or None."""
        return self.params["kernel"] if self.primitive is kernel_p else None

    @property
    def path(self) -> str:
        return scopes.module_path(self.scopes)

    @property
    def kind(self) -> str:
        """What reports call the operation that this node is, or is part of."""
        if self.part_of:
            return self.part_of
        if self.kernel:
            return self.kernel.name
        return "matmul" if self.op == "dot_general" else self.op

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def is_constant(self) -> bool:
        return not self.sources

    @property
    def is_secret(self) -> bool:
        return WEIGHT in self.sources or SECRET in self.sources

    @property
    def is_weight(self) -> bool:
        """Whether the weights' owner can compute it alone."""
        return self.sources == {WEIGHT}

    @functools.cached_property
    def value(self) -> np.ndarray:
        """A constant's value. It is computed in the clear, so fixed point never distorts it."""
        if self.op == "literal":
            return self.params["value"]
        for node in in_order([self], skip=lambda node: "value" in vars(node))[:-1]:
            _ = node.value  # Bottom up, so that a long chain does not recurse.
        return self.apply_on_host([node.value for node in self.inputs])

    @functools.cached_property
    def scalar(self) -> float | None:
        """The one number that fills this array, if it is such a constant."""
        is_number = jnp.issubdtype(self.dtype, jnp.number) or self.dtype == bool
        if not (self.is_constant and is_number and 0 < self.size <= _MAX_SCALAR_SIZE):
            return None
        values = compact(self.value).ravel()
        return values[0].item() if np.isrealobj(values) and np.all(values == values[0]) else None

    def apply_on_host(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return clear.apply(self.primitive, operands, self.params, self.aval, self.result)

    def apply(self, operands: Sequence[Any]) -> list[Any]:
        """All results of the node's primitive, in JAX."""
        results = self.primitive.bind(*operands, **self.params)
        return results if self.primitive.multiple_results else [results]


def in_order(roots: Iterable[Node], skip: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes that the roots need, each after its inputs. The search stops at nodes to `skip`, and omits them."""
    order: list[Node] = []
    seen: set[Node] = set()
    # Each node is on the stack twice: to push its inputs, and then to be listed once they have been.
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, inputs_are_listed = stack.pop()
        if inputs_are_listed:
            order.append(node)
        elif node not in seen and not skip(node):
            seen.add(node)
            stack.append((node, True))
            stack += [(each, False) for each in reversed(node.inputs)]
    return order


class Builder:
    """Makes nodes. New ones take their place in the model from `like`."""

    def __init__(self) -> None:
        self._made: dict[Any, Node] = {}
        self.like: Node | None = None

    def input(self, name: int | str, shape: Sequence[int], dtype: Any, role: str) -> Node:
        return Node("input", (), {"name": name}, tuple(shape), dtype, frozenset([role]))

    def literal(self, value: Any, dtype: Any = None) -> Node:
        value = np.asarray(value, dtype)
        content = np.ascontiguousarray(compact(value))
        key = hashlib.sha256(content.tobytes()).hexdigest(), content.shape, value.shape, value.dtype.str
        node = Node("literal", (), {"value": value, "key": key}, value.shape, value.dtype, frozenset())
        return self._made.setdefault(key, node)

    def make(self, primitive: Any, inputs: Sequence[Node], params: dict[str, Any], aval: Any, result: int = 0) -> Node:
        """The node for one result of a primitive, whose shape and dtype the caller knows."""
        sources = frozenset[str]().union(*(node.sources for node in inputs))
        if not clear.knows(primitive):
            sources |= {_FOREIGN}
        node = Node(primitive.name, tuple(inputs), params, aval.shape, aval.dtype, sources, primitive, result)
        if self.like:
            node.scopes, node.part_of = self.like.scopes, self.like.part_of
        if getattr(node.kernel, "pending", False):  # Each call site is counted, and may meet its own rule.
            return node
        return self._made.setdefault((primitive, node.inputs, hashable(params), result), node)

    def bind(self, primitive: Any, *inputs: Node, result: int = 0, **params: Any) -> Node:
        """As `make`, with the shape and dtype that JAX works out."""
        avals = primitive.abstract_eval(*(node.aval for node in inputs), **params)[0]
        return self.make(primitive, inputs, params, avals[result] if primitive.multiple_results else avals, result)

    def with_inputs(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The same operation on other operands of the same shapes."""
        if tuple(inputs) == node.inputs:
            return node
        return self.make(node.primitive, inputs, node.params, node.aval, node.result)

    def kernel(self, kernel: Kernel, *inputs: Node, result: int = 0) -> Node:
        return self.bind(kernel_p, *inputs, result=result, kernel=kernel)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        x = x.inputs[0] if x.op == "reshape" else x
        return x if x.shape == tuple(shape) else self.bind(lax.reshape_p, x, new_sizes=tuple(shape), dimensions=None)

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        if x.op == "transpose":
            x, order = x.inputs[0], [x.params["permutation"][axis] for axis in order]
        return x if list(order) == sorted(order) else self.bind(lax.transpose_p, x, permutation=tuple(map(int, order)))

    def broadcast(self, x: Node, shape: Sequence[int]) -> Node:
        """Stretches axes of length 1. The operand of a broadcast always has the rank of its result."""
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        x = x.inputs[0] if x.op == "broadcast_in_dim" else x
        if x.shape == tuple(shape):
            return x
        return self.bind(lax.broadcast_in_dim_p, x, shape=tuple(shape), broadcast_dimensions=tuple(range(len(shape))))

    def slice(self, x: Node, starts: Sequence[int], stops: Sequence[int]) -> Node:
        if not any(starts) and tuple(stops) == x.shape:
            return x
        return self.bind(lax.slice_p, x, start_indices=tuple(starts), limit_indices=tuple(stops), strides=None)

    def times(self, x: Node, factor: float) -> Node:
        return x if factor == 1 else self.bind(lax.mul_p, x, self.literal(factor, x.dtype))


def hashable(value: Any) -> Hashable:
    """A key for a primitive's parameters. What cannot be hashed is equal only to itself."""
    if isinstance(value, dict):
        return tuple((key, hashable(each)) for key, each in sorted(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


@dataclass(frozen=True)
class Graph:
    """The nodes that the outputs need. Rewriting makes a new graph with the same inputs."""

    builder: Builder
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.outputs)

    @functools.cached_property
    def users(self) -> dict[Node, list[Node | None]]:
        """The nodes that read each node. None stands for being an output."""
        users: dict[Node, list[Node | None]] = collections.defaultdict(list)
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        for node in self.outputs:
            users[node].append(None)
        return users

    def rewritten(self, rule: Callable[[Builder, Node], Node | None]) -> Graph:
        """Offers each node, with its inputs already rewritten, to a rule that may return a replacement."""
        return self.rewritten_knowing(lambda builder, node, _: rule(builder, node))

    def rewritten_knowing(self, rule: Callable[[Builder, Node, Node], Node | None]) -> Graph:
        """As `rewritten`, for a rule that also takes the node as it was, to look up its `users`."""
        new: dict[Node, Node] = {}
        for old in self.nodes:
            self.builder.like = old
            node = self.builder.with_inputs(old, [new[each] for each in old.inputs])
            new[old] = rule(self.builder, node, old) or node
            assert new[old].aval == old.aval, f"a rewrite changed the type of {old.op}"
        return dataclasses.replace(self, outputs=tuple(new[node] for node in self.outputs))

    def evaluate(self, operands: Sequence[Any], step: Callable[[Node, list[Any]], list[Any]] = Node.apply) -> list[Any]:
        """Runs the graph in JAX. `step` computes all results of a node's primitive."""
        values: dict[Node, Any] = dict(zip(self.inputs, operands, strict=True))
        order = in_order(self.outputs, skip=lambda node: node in values or node.is_constant)
        uses = collections.Counter([*(each for node in order for each in node.inputs), *self.outputs])
        # A primitive with several results has a node for each, and is applied once.
        results_of_calls: dict[Hashable, list[Any]] = {}

        def take(node: Node) -> Any:
            """The node's value, which is forgotten after its last use so that its memory is freed."""
            if node not in values:
                values[node] = _as_constant(node)
            uses[node] -= 1
            return values[node] if uses[node] else values.pop(node)

        for node in order:
            arguments = [take(each) for each in node.inputs]
            call = node.primitive, node.inputs, hashable(node.params)
            results = results_of_calls.get(call) or step(node, arguments)
            if len(results) > 1:
                results_of_calls[call] = results
            values[node] = results[node.result] if results else None
        return [take(node) for node in self.outputs]


def _as_constant(node: Node) -> Any:
    """The value with its repeats left to a broadcast, which keeps the program's text short."""
    if is_random_key(node.dtype):
        return node.value
    value = compact(node.value) if node.scalar is None else np.asarray(node.scalar, node.dtype)
    return jnp.broadcast_to(keep_in_order(value), node.shape)
