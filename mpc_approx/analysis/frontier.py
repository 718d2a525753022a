"""Cost against error for one function: our fits, stock SPU and published designs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mpc_approx import fitting
from mpc_approx.analysis.quality.emulator import Emulator
from mpc_approx.circuit.cost import Cost
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler import estimate
from mpc_approx.compiler.graph import SECRET
from mpc_approx.compiler.passes.simplify import simplify
from mpc_approx.compiler.tracing.trace import trace_function
from mpc_approx.errors import UsageError
from mpc_approx.fits.functions import FUNCTIONS
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.fits.solver.bound import error_bound
from mpc_approx.fits.solver.target import Function, Target
from mpc_approx.policy.published import PUBLISHED

_BUDGET_FACTORS = (100, 30, 10, 3, 1 / 3, 1 / 10)


@dataclass(frozen=True)
class Point:
    design: str
    max_error: float
    bytes: float
    messages: float


def frontier(fn: Function, fit: Piecewise, name: str, max_error: float, **options: Any) -> list[Point]:
    """`fit`, the fits for looser and tighter budgets, and the peers that exist for the function called `name`."""
    by_cost = {fit.cost: Point("this fit", fit.max_error, fit.cost.bytes, fit.cost.messages)}
    for budget in (max_error * factor for factor in _BUDGET_FACTORS if 16 * fit.format.ulp < max_error * factor < 0.3):
        with contextlib.suppress(UsageError):
            other = fitting.fit(fn, max_error=budget, **options)
            by_cost.setdefault(other.cost, Point("mpc-approx", other.max_error, other.cost.bytes, other.cost.messages))
    peers: dict[str, Callable[..., Any]] = {"stock SPU": FUNCTIONS[name]} if name in FUNCTIONS else {}
    peers |= (
        {label.upper(): design for label, design in PUBLISHED.get(name.removesuffix("_erf"), {}).items()}
        if peers
        else {}
    )
    x, target = plot_range(fit, fn, options["domain"])
    points = [*by_cost.values(), *(_peer(label, design, x, target) for label, design in peers.items())]
    return sorted(points, key=lambda point: point.bytes)


def plot_range(fit: Piecewise, fn: Function, domain: tuple[float, float]) -> tuple[np.ndarray, Target]:
    """Points across the pieces and a little of the tails."""
    start, stop = fit.breaks[0] if fit.symmetry == "none" else -fit.breaks[-1], fit.breaks[-1]
    low, high = max(domain[0], start - (stop - start) / 3), min(domain[1], stop + (stop - start) / 3)
    x = np.unique(np.round(np.linspace(low, high, 4001) / fit.format.ulp) * fit.format.ulp)
    return x[(x >= low) & (x <= high)], Target(fn, low, high, fit.max_error, fit.floor, fit.format)


def error_curve(fit: Piecewise, fn: Function, domain: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    x, target = plot_range(fit, fn, domain)
    return x, error_bound(fit, target, x)


def _peer(label: str, design: Callable[..., Any], x: np.ndarray, target: Target) -> Point:
    settings, operand = SpuSettings(format=target.format), x.astype(np.float32)
    graph = simplify(trace_function(design, [jax.ShapeDtypeStruct(x.shape, np.float32)], [SECRET]).graph)
    cost = sum((estimate.node_cost(node, settings) for node in graph.nodes), Cost())
    (y,) = Emulator(graph, settings).run([operand])
    return Point(label, float(np.max(np.abs(y - target(x)) / target.scale(x))), cost.bytes / len(x), cost.messages)
