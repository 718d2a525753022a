"""One function at each stage between plain JAX and SPU, so that each stage adds one cause of error."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx.analysis.quality import doubles, faults
from mpc_approx.analysis.quality.emulator import Emulator, Watch
from mpc_approx.circuit.format import Format
from mpc_approx.compiler import pipeline
from mpc_approx.compiler.graph import SECRET, Node
from mpc_approx.compiler.program import Under, optimize_model, trace_model
from mpc_approx.compiler.tracing import capture, redirect
from mpc_approx.errors import UsageError
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.recipes import Recipe, as_recipe
from mpc_approx.runtime import encoding, memory
from mpc_approx.runtime.session import Session
from mpc_approx.support.arrays import arrays_of, is_array, is_random_key, numbers_as_arrays, widened

Inputs = tuple[Any, ...]
# Maps a function's inputs, without its weights, to the flat list of its outputs.
Run = Callable[[Inputs], list[np.ndarray]]


@dataclass(frozen=True)
class Subject:
    """What is checked: `function(weights, *inputs)`, and how it is to run on SPU."""

    function: Callable[..., Any]
    weights: Any
    inputs: Inputs
    public: Collection[int] = ()
    under: Under = "prepare"
    recipe: Recipe = field(default_factory=lambda: as_recipe(None, Format()))

    def plain(self, inputs: Inputs) -> Any:
        """What the untouched function returns on plain JAX.

        SPU has no half precision. If the function has any, it is widened here too, or its error would pass for ours.
        """
        leaves, tree = jax.tree.flatten(numbers_as_arrays((self.weights, *inputs)))

        def flat(*arrays: Any) -> Any:
            given = iter(arrays)
            return self.function(*tree.unflatten([next(given) if is_array(leaf) else leaf for leaf in leaves]))

        arrays = [jnp.asarray(x) for x in filter(is_array, leaves)]
        with redirect.inert():
            try:
                closed, result = jax.make_jaxpr(flat, return_shape=True)(*arrays)
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # Tracing it for SPU will report that.
                return flat(*arrays)
            if not _has_half_precision(closed.jaxpr):
                return flat(*arrays)
            graph = capture.from_jaxpr(closed, [SECRET] * len(arrays))
            outputs = graph.evaluate([x.astype(widened(x.dtype)) for x in arrays])
            return jax.tree.unflatten(jax.tree.structure(result), outputs)


def _has_half_precision(jaxpr: Any) -> bool:
    variables = (*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars))
    dtypes = {var.aval.dtype for var in variables if hasattr(var.aval, "dtype")}
    return any(widened(dtype) != dtype for dtype in dtypes) or any(map(_has_half_precision, jax.core.subjaxprs(jaxpr)))


class Stages:
    """The very program that would run, and ways to evaluate it. Making it raises what `prepare` would raise."""

    def __init__(self, subject: Subject) -> None:
        self.subject, recipe = subject, subject.recipe
        with recipe.hand_made_patches():
            self.model = trace_model(
                subject.function, subject.weights, subject.inputs, subject.public, under=subject.under
            )
            self.missed_patches = list(faults.missed_patches(self.model.graph))
        self.ledger = Ledger(recipe.policy, baseline=recipe.settings.baseline)
        self.program = optimize_model(self.model, self.ledger)
        self.emulator = Emulator(self.program.graph, recipe.settings)

    @functools.cached_property
    def shared(self) -> list[np.ndarray]:
        values = [self._shareable(x) for x in self.program.shared_values(self.subject.weights)]
        self.program.prove(self.subject.weights)
        return values

    def operands(self, inputs: Inputs) -> list[np.ndarray]:
        """The operands of the program's graph. Raises what sharing them would raise."""
        given = zip(arrays_of(inputs), self.model.input_nodes, strict=True)
        return [*self.shared, *(self._shareable(x).astype(node.dtype) for x, node in given)]

    def _shareable(self, x: Any) -> np.ndarray:
        if is_random_key(x.dtype):
            raise UsageError("A random key cannot be shared. Draw the random numbers first, and pass them as an input.")
        encoding.require_encodable(x, self.subject.recipe.settings.format)
        return np.asarray(x)

    def traced(self, inputs: Inputs, watch: Watch) -> list[np.ndarray]:
        """The function as we traced it, before any rewrite. It shows what each layer should give."""

        def step(node: Node, operands: list[Any]) -> list[Any]:
            results = exactly(node, operands)
            watch(node, operands, results[node.result])
            return results

        return [np.asarray(y) for y in self.model.graph.evaluate(self._traced_operands(inputs), step)]

    def half(self, dtype: str, blocks: Sequence[str]) -> Run:
        """Exact functions, with results in the chosen modules rounded to `dtype`. Norms keep float32 inside."""

        def is_chosen(node: Node) -> bool:
            return any(fnmatchcase(node.path, glob) or fnmatchcase(node.path, glob + "/*") for glob in blocks)

        graph = pipeline.recognize(self.model.graph)
        rounded = {node for node in graph.nodes if is_chosen(node) and node.is_float and node.inputs}
        if not rounded:
            raise UsageError(f"No module matches {', '.join(blocks)}. Paths look like 'transformer/h/0/mlp'.")
        largest = float(jnp.finfo(dtype).max)

        def narrowed(x: Any, of: Node, reader: Node) -> Any:
            if of.is_constant and of.is_float:  # A model in half precision would mask with that type's minimum.
                x = jnp.clip(x, -largest, largest)
            return x.astype(dtype) if of.is_float and reader.kind in ("matmul", "softmax") else x

        def step(node: Node, operands: list[Any]) -> list[Any]:
            if node not in rounded:
                return exactly(node, operands)
            results = exactly(node, [narrowed(x, of, node) for x, of in zip(operands, node.inputs, strict=True)])
            return [y.astype(dtype).astype(node.dtype) if jnp.issubdtype(y.dtype, jnp.floating) else y for y in results]

        return lambda inputs: [np.asarray(y) for y in graph.evaluate(self._traced_operands(inputs), step)]

    def approximated(self, inputs: Inputs) -> list[np.ndarray]:
        return [np.asarray(y) for y in self.program.graph.evaluate(list(map(jnp.asarray, self.operands(inputs))))]

    def emulated(self, inputs: Inputs, watch: Watch | None = None) -> list[np.ndarray]:
        return self.emulator.run(self.operands(inputs), watch=watch)

    @contextlib.contextmanager
    def on_spu(self) -> Iterator[Run]:
        settings = self.subject.recipe.settings
        memory.require(memory.needed(sum(x.size for x in self.shared), self.program.graph, settings, 3))
        with Session(settings=settings) as session:
            shared, compiled = session.share(list(self.shared), "owner"), None

            def run(inputs: Inputs) -> list[np.ndarray]:
                nonlocal compiled
                given = zip(arrays_of(inputs), self.model.input_nodes, strict=True)
                operands = [*shared, *(session.share(x, public=not node.is_secret) for x, node in given)]
                compiled = compiled or session.compile(self.program.emit, operands)
                return jax.tree.leaves(session.reveal(session.run(compiled, operands)))

            yield run

    def _traced_operands(self, inputs: Inputs) -> list[Any]:
        arrays = self.model.operands(self.subject.weights, inputs)
        return [jnp.asarray(x, node.dtype) for x, node in zip(arrays, self.model.graph.inputs, strict=True)]


def exactly(node: Node, operands: list[Any]) -> list[Any]:
    """A step for `Graph.evaluate`, in which a kernel that awaits its policy gives the function that it stands for."""
    if getattr(node.kernel, "pending", False):
        return jax.tree.leaves(doubles.compiled_exact(node.kernel)(*operands))
    return node.apply(operands)
