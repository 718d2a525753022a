"""What a check can find, and the faults that show without any comparison of outputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx import _compat
from mpc_approx.compiler.graph import Graph, Node
from mpc_approx.errors import RangeError, UnsupportedError
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.policy.ledger import Ledger
from mpc_approx.support.arrays import is_array, numbers_as_arrays

USE_OURS = "Use approximate() with its default policy"


@dataclass(frozen=True)
class Fault:
    """`cause` is a stable name for programs to read; docs/checking.md lists them."""

    cause: str
    layer: str
    operation: str
    value: float | None
    explanation: str
    remedy: str


def refusal(error: Exception) -> Fault:
    """For what tracing, compiling or running the program raised."""
    if isinstance(error, UnsupportedError):
        what = f"The operation {error.operation} {error.problem}."
        return Fault("cannot-run", error.layer, error.operation, None, what, error.remedy)
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        what = f"The function cannot be traced. {str(error).splitlines()[0]}"
        return Fault("cannot-run", "", "", None, what, "Write it so that jax.jit accepts it: SPU cannot read a secret.")
    what, _, remedy = str(error).partition(". ")
    layer = error.layer if isinstance(error, RangeError) else ""
    return Fault("cannot-run", layer, "", None, what.rstrip(".") + ".", remedy or "Write the function without that.")


def non_finite_arguments(graph: Graph, weight_count: int, weights: Any, inputs: Any) -> Iterator[Fault]:
    """`graph` takes `weight_count` weights, and then the inputs. Minus infinity is a mask, and no fault."""
    for label, tree, nodes in ("weights", weights, graph.inputs), ("inputs", inputs, graph.inputs[weight_count:]):
        named = [pair for pair in jax.tree_util.tree_leaves_with_path(numbers_as_arrays(tree)) if is_array(pair[1])]
        for (path, array), node in zip(named, nodes, strict=False):
            if not (jnp.issubdtype(array.dtype, jnp.floating) and graph.users[node]):
                continue
            values = np.asarray(array, np.float32)
            bad = np.isnan(values) | np.isposinf(values)
            if bad.any():
                index, reader = tuple(map(int, np.argwhere(bad)[0])), graph.users[node][0]
                what = f"{label}{jax.tree_util.keystr(path)} holds {values[index]} at {index}, which SPU cannot hold."
                layer, operation = (reader.path, reader.kind) if reader else ("", "output")
                yield Fault("nan", layer, operation, None, what, "Repair that array, or load it again.")


def missed_patches(traced: Graph) -> Iterator[Fault]:
    """Functions that someone replaced by assignment, and that the model still reaches under another name."""
    first = {node.kernel.name: node for node in reversed(traced.nodes) if getattr(node.kernel, "pending", False)}
    for name, node in first.items():
        stock = _compat.STOCK_FUNCTIONS.get(name)
        for module in jax.nn, flax.linen:
            if stock and getattr(module, name, stock) is not stock:
                what = (
                    f"{module.__name__}.{name} has been replaced, "
                    "but the patch never fired here: the model holds the original function."
                )
                yield Fault("patch-never-fired", node.path, name, None, what, f"{USE_OURS}; it reaches aliases.")


def unused_rules(ledger: Ledger) -> Iterator[Fault]:
    """A published recipe has rules for functions that a model need not have."""
    for rule in () if ledger.baseline else ledger.unused_rules:
        what = f"The policy's rule for {rule.function} in {rule.path!r} never fired."
        remedy = "Correct its path or function, or remove it."
        yield Fault("patch-never-fired", rule.path, rule.function, None, what, remedy)


def outside_domain(node: Node, x: np.ndarray) -> Fault | None:
    """For a fit that the function calls itself. Plain JAX runs the same fit, so no comparison would show this."""
    fit = node.kernel
    if not isinstance(fit, Piecewise) or not fit.domain or not x.size:
        return None
    low, high = fit.domain
    slack = fit.format.ulp * 4
    if low - slack <= x.min() and x.max() <= high + slack:
        return None
    value = float(x.max() if x.max() > high + slack else x.min())
    what = f"A fit for inputs from {low:.4g} to {high:.4g} is given {value:.4g}."
    return Fault("approximation", node.path, node.kind, value, what, "Fit again with a wider domain.")
