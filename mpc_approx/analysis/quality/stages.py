"""One function at each stage between exact float32 and SPU, so that each stage adds one cause of error."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx.analysis.quality.emulator import Emulator
from mpc_approx.analysis.quality.faults import missed_patches
from mpc_approx.compiler import hoist, pipeline
from mpc_approx.compiler.emit import emit
from mpc_approx.compiler.graph import Graph, Node
from mpc_approx.compiler.prepare import trace_model
from mpc_approx.compiler.tracing.trace import is_array
from mpc_approx.errors import UsageError
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.recipes import Recipe
from mpc_approx.runtime import memory
from mpc_approx.runtime.compilation import Compilation
from mpc_approx.runtime.session import Session

Run = Callable[[Sequence[Any]], list[np.ndarray]]
Watch = Callable[[Node, list[Any], Any], None]  # Sees each node, its operands and its result.


class Stages:
    """Each stage maps the flat list of inputs, without the weights, to the flat list of outputs."""

    def __init__(
        self,
        function: Callable[..., Any],
        weights: Any,
        inputs: tuple[Any, ...],
        recipe: Recipe,
        public: Collection[int],
    ) -> None:
        self.recipe, self.ledger = recipe, Ledger(recipe.policy, baseline=recipe.settings.baseline)
        with recipe.hand_made_patches():
            self.traced = trace_model(function, weights, inputs, public).graph
            self.missed_patches = list(missed_patches(self.traced))
        self.graph = pipeline.optimize(self.traced, self.ledger)
        self.weights = [
            jnp.asarray(x, node.dtype)
            for x, node in zip(filter(is_array, jax.tree.leaves(weights)), self.traced.inputs, strict=False)
        ]
        self.shared = self.weights
        if recipe.policy.rewrites:
            derived, self.graph = hoist.hoist(self.graph)
            self.shared = [jnp.asarray(hoist.compute(node, self.weights)) for node in derived.values()]
        self.emulator = Emulator(self.graph, recipe.settings)

    def operands(self, inputs: Sequence[Any], weights: Sequence[Any] | None = None) -> list[Any]:
        nodes = self.traced.inputs[len(self.weights) :]
        return [
            *(self.shared if weights is None else weights),
            *(jnp.asarray(x, node.dtype) for x, node in zip(inputs, nodes, strict=True)),
        ]

    def exact(self, inputs: Sequence[Any], watch: Watch | None = None) -> list[np.ndarray]:
        return _evaluate_exactly(self.traced, self.operands(inputs, self.weights), watch=watch)

    def half(self, dtype: str, blocks: Sequence[str]) -> Run:
        """Exact functions, with results in the chosen modules rounded to `dtype`. Norms keep float32 inside."""

        def chosen(node: Node) -> bool:
            return any(fnmatchcase(node.path, glob) or fnmatchcase(node.path, glob + "/*") for glob in blocks)

        graph = pipeline.recognize(self.traced)
        rounded = {node for node in graph.nodes if chosen(node) and node.is_float and node.inputs}
        if not rounded:
            raise UsageError(f"No module matches {', '.join(blocks)}. Paths look like 'transformer/h/0/mlp'.")
        largest = float(jnp.finfo(dtype).max)

        def step(node: Node, operands: list[Any]) -> list[Any]:
            if node not in rounded:
                return exactly(node, operands)
            # A model in half precision would mask with that type's minimum.
            operands = [
                jnp.clip(x, -largest, largest) if of.is_constant and of.is_float else x
                for x, of in zip(operands, node.inputs, strict=True)
            ]
            results = exactly(
                node,
                [
                    x.astype(dtype) if x.dtype == np.float32 and node.kind in ("matmul", "softmax") else x
                    for x in operands
                ],
            )
            return [y.astype(dtype).astype(node.dtype) if jnp.issubdtype(y.dtype, jnp.floating) else y for y in results]

        return lambda inputs: [np.asarray(y) for y in graph.evaluate(self.operands(inputs, self.weights), step)]

    def approximated(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        return [np.asarray(y) for y in self.graph.evaluate(self.operands(inputs))]

    def emulated(self, inputs: Sequence[Any], watch: Watch | None = None) -> list[np.ndarray]:
        return self.emulator.run(self.operands(inputs), watch=watch)

    @contextlib.contextmanager
    def on_spu(self) -> Iterator[Run]:
        memory.require(memory.needed(sum(x.size for x in self.shared), self.graph, self.recipe.settings, 3))
        nodes = self.traced.inputs[len(self.weights) :]
        with Session(settings=self.recipe.settings) as session:
            shared, programs = session.share(list(self.shared), "owner"), list[Compilation]()

            def run(inputs: Sequence[Any]) -> list[np.ndarray]:
                given = [
                    *shared,
                    *(session.share(x, public=not node.is_secret) for x, node in zip(inputs, nodes, strict=True)),
                ]
                if not programs:
                    programs.append(session.compile(lambda arrays: emit(self.graph, arrays), given))
                return session.reveal(session.run(programs[0], given))

            yield run


def exactly(node: Node, operands: list[Any]) -> list[Any]:
    if getattr(node.kernel, "pending", False):
        return jax.tree.leaves(_jitted_exact(node.kernel, *operands))
    return node.apply(operands)


_jitted_exact = jax.jit(lambda kernel, *operands: kernel.exact(*operands), static_argnums=0)


def _evaluate_exactly(graph: Graph, operands: Sequence[Any], watch: Watch | None) -> list[np.ndarray]:
    def step(node: Node, arguments: list[Any]) -> list[Any]:
        results = exactly(node, arguments)
        if watch:
            watch(node, arguments, results[node.result])
        return results

    return [np.asarray(y) for y in graph.evaluate(operands, step)]
