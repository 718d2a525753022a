"""Applies a policy to one operation at a time, and keeps count."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from mpc_approx.circuit.primitive import Replacement
from mpc_approx.errors import ApproximationWarning, UsageError
from mpc_approx.fits.catalogue import PRESETS
from mpc_approx.fits.functions import FUNCTIONS
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.own_function import OwnFunction
from mpc_approx.policy.published import PUBLISHED
from mpc_approx.policy.rules import Policy, Rule

# Where a user's fit is held against the function that it replaces: inputs of the sizes that layers see.
_INPUTS = np.sinh(np.linspace(-7, 7, 281))
# A fit is astray where its error is this many times its stated one, and at least this large.
_ASTRAY_FACTOR, _ASTRAY_ERROR = 10, 0.01


class Ledger:
    """What a policy replaced, and what it left.

    Attributes:
      baseline: whether the program only shows how stock SPU behaves, so that it keeps its faults and its leaks.
      counts: how many times each function was replaced.
      remaining: costly or unsafe operations on secrets that stay as stock SPU runs them, and how many of each.
      saw_kernels: whether the program calls a fit or a kernel itself, and so is not idle even if nothing is replaced.
    """

    def __init__(self, policy: Policy, *, baseline: bool = False) -> None:
        self.policy, self.baseline = policy, baseline
        self.counts: dict[str, int] = {}
        self.remaining: dict[str, int] = {}
        self.saw_kernels = False
        self._used: set[Rule] = set()

    def choose(self, kernel: Replacement, path: str) -> Callable[..., Any]:
        """The function to call in the place of a pending kernel at this module path."""
        rule = self.policy.rule_for(kernel.formula if isinstance(kernel, OwnFunction) else kernel.name, path)
        if isinstance(rule.choice, Piecewise) and (message := _departure(kernel, rule.choice)):
            warnings.warn(message, ApproximationWarning, stacklevel=2)
        self.note_used(rule)
        if rule.choice == "exact":
            return kernel.exact
        self.counts[kernel.name] = self.counts.get(kernel.name, 0) + 1
        if isinstance(rule.choice, str) and rule.choice not in PRESETS:
            return PUBLISHED[kernel.name][rule.choice]
        return dataclasses.replace(kernel, choice=rule.choice)

    def note_used(self, rule: Rule) -> None:
        self._used.add(rule)

    @property
    def unused_rules(self) -> list[Rule]:
        return [rule for rule in self.policy.rules[:-1] if rule not in self._used]

    def warn_if_idle(self) -> None:
        if self._used or self.saw_kernels:
            self.warn_of_unused_rules()
            return
        message = (
            "approximate() replaced NOTHING, so the program runs with stock functions. Either it calls none that "
            "we know, or it was not traced here. If it is compiled elsewhere or later, wrap the function itself: "
            "approximate()(function)."
        )
        warnings.warn(message, ApproximationWarning, stacklevel=3)

    def warn_of_unused_rules(self) -> None:
        if self.unused_rules:
            listed = ", ".join(f"{rule.function} in {rule.path!r}" for rule in self.unused_rules)
            message = f"These rules of the policy matched nothing: {listed}. Paths look like 'transformer/h/0/mlp'."
            warnings.warn(message, ApproximationWarning, stacklevel=3)


@functools.lru_cache(maxsize=256)
def _departure(kernel: Replacement, fit: Piecewise) -> str | None:
    """A warning if the fit strays from the kernel's function. Secret inputs cannot be tested for that at run time."""
    if isinstance(kernel, OwnFunction):
        reference: Callable[..., Any] = kernel.formula
    else:
        reference = kernel.reference if isinstance(kernel, Activation) else FUNCTIONS[kernel.name]
    with np.errstate(all="ignore"):
        exact, fitted = reference(_INPUTS), fit.in_doubles(_INPUTS)
        scale = 1 if fit.floor is None else np.maximum(np.abs(exact), fit.floor)
        is_off = np.abs(fitted - exact) > max(_ASTRAY_FACTOR * fit.max_error, _ASTRAY_ERROR) * scale
    astray = np.flatnonzero(is_off & (np.abs(exact) < fit.format.limit(2)))
    if not astray.size:
        return None
    nearest = astray[np.argmin(np.abs(_INPUTS[astray]))]
    x, (start, stop) = _INPUTS[nearest], fit.span
    problem = f"The fit for {kernel.name} gives {fitted[nearest]:.4g} at x = {x:.3g}, not {exact[nearest]:.4g}."
    if not start <= x <= stop:
        return f"{problem} Fit it on a wider domain, or use check() to see that inputs stay within its own."
    if isinstance(kernel, Activation) and kernel.alpha != 1:
        raise UsageError(f"{problem} The model calls it with alpha={kernel.alpha:g}. Fit it with that alpha.")
    return f"{problem} Check that it was made for this function."
