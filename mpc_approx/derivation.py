"""Derives the shipped coefficients with the fitter. `python -m mpc_approx.derivation` writes them anew."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import stats

from mpc_approx import fitting
from mpc_approx.circuit.format import Format
from mpc_approx.fits import catalogue
from mpc_approx.fits.functions import FUNCTIONS, LIMITS
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.fits.solver.search import search
from mpc_approx.fits.solver.target import EVERYWHERE, Function, Target
from mpc_approx.support import files

# Error budgets for the presets fast, default and precise.
BUDGETS = {
    "gelu": (3e-3, 2.1e-3, 1e-4),
    "gelu_erf": (3e-3, 2.1e-3, 1e-4),
    "quick_gelu": (1e-2, 2.1e-3, 1e-4),
    "silu": (2e-2, 1.1e-3, 1e-4),
    "mish": (2e-2, 2.6e-3, 2e-4),
    "sigmoid": (6e-3, 1e-3, 1e-4),
    "tanh": (1e-2, 1.5e-3, 1.5e-4),
    "erf": (6e-3, 4.9e-4, 1e-4),
    "softplus": (1e-2, 7.3e-4, 1e-4),
    "log_sigmoid": (1e-2, 1e-3, 5e-4),
    "elu": (5e-3, 1e-3, 1e-4),
}
# This fades to 0, where its leading digits still matter. So its error is relative to max(|f(x)|, floor).
FLOORS = {"log_sigmoid": 0.03}
# To hold under packed comparisons, these would lose accuracy that is promised, or cost more than packing saves.
_NOT_BLURRED = (("tanh", "precise"), ("elu", "precise"))
GRADIENT_BUDGET = 2e-3
# The errors of the top entry and of the others add up, to about 1.3 times these.
SOFTMAX_BUDGETS = (7.2e-3, 6.6e-4, 2.5e-4)
# With packed comparisons, softmax subtracts a maximum that is up to this much too small, and clips this much early.
_SOFTMAX_SLACK = 0.5

# What a transformer feeds its GELU: mostly small negative values.
_TYPICAL_INPUTS = stats.norm(-0.8, 0.9).ppf(np.linspace(0.0002, 0.9998, 5000))


def _activation(name: str, preset: str, budget: float) -> Piecewise:
    target = fitting.as_target(FUNCTIONS[name], EVERYWHERE, budget, FLOORS.get(name), Format())
    return _search(
        dataclasses.replace(
            target,
            samples=fitting.summarize(_TYPICAL_INPUTS, target) if "gelu" in name else None,
            limits=LIMITS.get(name, EVERYWHERE),
            keeps_zero=target.keeps_zero or name == "elu",  # With a break at 0, it can be scaled for any alpha.
            blurred=(name, preset) not in _NOT_BLURRED,
        )
    )


def _gradient(name: str) -> Piecewise:
    fn, step = FUNCTIONS[name], 2.0**-12
    limits = (0, math.inf) if name in LIMITS else EVERYWHERE  # Those functions all rise.
    return _search(
        Target(lambda x: (fn(x + step) - fn(x - step)) / (2 * step), -99, 99, GRADIENT_BUDGET, limits=limits)
    )


def _half_exp(row: int, budget: float) -> Piecewise:
    """exp(x/2), such that a softmax of its square over `row` entries is within about `budget`."""

    def leeway(x: np.ndarray) -> np.ndarray:
        # If c entries equal e, an error d in each moves the top probability by c·d/(1 + c·e)². The worst c is
        # 1/e, or the whole row if that is shorter. Near 0 the top entry's own error counts too.
        e = np.exp(x)
        allowed = budget * np.where(e * row > 1, 4 * e * (1 - np.minimum(e, 1) / 2), (1 + row * e) ** 2 / row)
        return (np.sqrt(e + allowed) - np.sqrt(e)) / budget

    # A tail of 0 within this leeway has e ≤ allowed/3. That leaves it room to begin `_SOFTMAX_SLACK` early.
    return _search(Target(lambda x: np.exp(x / 2), -64, _SOFTMAX_SLACK, budget, guarded=(True, False), leeway=leeway))


def _mantissa(fn: Function, budget: float, floor: float | None) -> Piecewise:
    return _search(Target(fn, 0.5, 1, budget, floor, guarded=(False, False)))


def _search(target: Target) -> Piecewise:
    found = search(target)
    assert found is not None, "a shipped budget cannot be met"
    return found


def derivations() -> dict[str, Callable[[], Piecewise]]:
    """How to derive each entry of the catalogue."""
    table: dict[str, Callable[[], Piecewise]] = {
        "mantissa/rsqrt": partial(_mantissa, lambda x: x**-0.5, 1.5e-4, 0),
        "mantissa/reciprocal": partial(_mantissa, lambda x: 1 / x, 3.5e-4, 0),
        "mantissa/log": partial(_mantissa, np.log, 2e-4, None),
    }
    for name, budgets in BUDGETS.items():
        for preset, budget in zip(catalogue.PRESETS, budgets, strict=True):
            table[f"{name}/{preset}"] = partial(_activation, name, preset, budget)
        if name != "elu":  # Its slope follows from its value.
            table[f"{name}/gradient"] = partial(_gradient, name)
    for preset, budget in zip(catalogue.PRESETS, SOFTMAX_BUDGETS, strict=True):
        for row in catalogue.SOFTMAX_ROWS:
            # Tighter than this, the bound on long rows would be below one ulp.
            table[f"softmax/{preset}/{row}"] = partial(_half_exp, row, max(budget, 3.5e-6 * math.sqrt(row)))
    return table


if __name__ == "__main__":
    lines = [f"{json.dumps(key)}: {json.dumps(dataclasses.asdict(derive()))}" for key, derive in derivations().items()]
    files.write_text(catalogue.PATH, "{\n" + ",\n".join(lines) + "\n}\n")
