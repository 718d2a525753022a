"""Cost against error for one function: our fits, stock SPU and published approximations."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from mpc_approx import fitting
from mpc_approx.analysis.quality.emulator import Emulator
from mpc_approx.circuit.cost import Cost
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler import estimate, pipeline
from mpc_approx.compiler.audit import audit
from mpc_approx.compiler.graph import SECRET
from mpc_approx.compiler.tracing.trace import trace_function
from mpc_approx.errors import UnsupportedError, UsageError, require_choice
from mpc_approx.fits import equality
from mpc_approx.fits.formula import Formula, NotElementwise
from mpc_approx.fits.functions import FUNCTIONS, in_jax
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.fits.solver.bound import error_bound
from mpc_approx.fits.solver.search import OBJECTIVES, pricing, search
from mpc_approx.fits.solver.target import Target, reach
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.published import PUBLISHED
from mpc_approx.policy.rules import Policy

THIS_FIT, OTHER_FIT, STOCK = "this fit", "mpc-approx", "stock SPU"
# The other budgets, as multiples of the fit's error.
_BUDGET_FACTORS = (100, 30, 10, 3, 1 / 3, 1 / 10)
_LOOSEST_BUDGET = 0.3


@dataclass(frozen=True)
class Point:
    name: str
    max_error: float
    bytes: float
    messages: float


@dataclass(frozen=True)
class Comparison:
    """A fit, and the cost of each way to compute its function, cheapest first."""

    fit: Piecewise
    points: list[Point]


class Curves(NamedTuple):
    """Values across a fit's pieces and a little of its tails."""

    x: np.ndarray
    function: np.ndarray
    fitted: np.ndarray
    error_bound: np.ndarray


def compare_fit(
    fit: Piecewise,
    fn: fitting.Fittable,
    *,
    other_budgets: bool = True,
    minimize: str = "bytes",
    elements: int = 100_000,
) -> Comparison:
    """The fit's cost and error beside those of stock SPU and of published approximations. `show` prints it.

    Args:
      fit: what `mpc_approx.fit` returned.
      fn: the function or the points that it was given. Stock SPU is left out if JAX cannot trace the function.
      other_budgets: whether to add the fits for looser and tighter budgets.
      minimize, elements: as for `fit`, for those other fits.
    """
    require_choice("objective", minimize, OBJECTIVES)
    target = _target(fit, fn)
    by_cost = {fit.cost: _point(THIS_FIT, fit)}
    for factor in _BUDGET_FACTORS if other_budgets else ():
        budget = fit.max_error * factor
        if 16 * fit.format.ulp < budget < _LOOSEST_BUDGET:
            other = search(dataclasses.replace(target, budget=budget), pricing(minimize, elements))
            if other is not None:
                by_cost.setdefault(other.cost, _point(OTHER_FIT, other))
    x = _shown_inputs(fit, target)
    peers = [_measure(name, peer, x, target) for name, peer in _peers(fn).items()]
    return Comparison(fit, sorted([*by_cost.values(), *filter(None, peers)], key=lambda point: point.bytes))


def curves(fit: Piecewise, fn: fitting.Fittable) -> Curves:
    target = _target(fit, fn)
    x = _shown_inputs(fit, target)
    return Curves(x, target(x), fit.in_doubles(x), error_bound(fit, target, x))


def _target(fit: Piecewise, fn: fitting.Fittable) -> Target:
    if not isinstance(fit, Piecewise):
        raise UsageError(f"Expected a fit and then its function, but the first is a {type(fit).__name__}.")
    budget, (start, stop) = max(fit.max_error, fit.format.ulp), fit.span
    low, high = fit.domain or (-reach(fit.format), reach(fit.format))
    margin = 3 * max(stop - start, 1)  # Tighter budgets need longer pieces.
    try:
        domain = max(low, start - margin), min(high, stop + margin)
        return fitting.as_target(fn, domain, budget, fit.floor, fit.format)
    except UsageError:  # The function may be undefined there.
        return fitting.as_target(fn, (max(low, start), min(high, stop)), budget, fit.floor, fit.format)


def _point(name: str, fit: Piecewise) -> Point:
    return Point(name, fit.max_error, fit.cost.bytes, fit.cost.messages)


def _shown_inputs(fit: Piecewise, target: Target) -> np.ndarray:
    (start, stop), ulp = fit.span, fit.format.ulp
    margin = max((stop - start) / 3, 1)
    low, high = max(target.low, start - margin), min(target.high, stop + margin)
    x = np.unique(np.round(np.linspace(low, high, 4001) / ulp) * ulp)
    return x[(x >= low) & (x <= high)]


def _peers(fn: fitting.Fittable) -> dict[str, Callable[..., Any]]:
    """The function as stock SPU would run it, and what has been published for it."""
    if not callable(fn):
        return {}
    try:
        formula = Formula.of(in_jax(fn))
    except (NotElementwise, TypeError, ValueError):  # It calls something, such as SciPy, that JAX has no form of.
        return {}
    peers: dict[str, Callable[..., Any]] = {STOCK: in_jax(fn)}
    for name, known in FUNCTIONS.items():
        published = PUBLISHED.get(name.removesuffix("_erf"))
        if published and equality.are_equal(formula, Formula.of(known)):
            peers |= {label.upper(): peer for label, peer in published.items()}
    return peers


def _measure(name: str, peer: Callable[..., Any], x: np.ndarray, target: Target) -> Point | None:
    """None if stock SPU cannot run it."""
    settings = SpuSettings(format=target.format, baseline=True)
    traced = trace_function(peer, [jax.ShapeDtypeStruct(x.shape, np.float32)], [SECRET]).graph
    graph = pipeline.optimize(traced, Ledger(Policy("exact", rewrites=False), baseline=True))
    try:
        audit(graph, Ledger(Policy("exact")))
    except UnsupportedError:
        return None
    cost = sum((estimate.node_cost(node, settings) for node in graph.nodes), Cost())
    (y,) = Emulator(graph, settings).run([x.astype(np.float32)])
    return Point(name, float(np.max(np.abs(y - target(x)) / target.scale(x))), cost.bytes / len(x), cost.messages)
