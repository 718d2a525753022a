"""Applies a policy to one operation at a time, and keeps count."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from mpc_approx.circuit.primitive import Replacement
from mpc_approx.errors import ApproximationWarning
from mpc_approx.fits.catalogue import PRESETS
from mpc_approx.policy.published import PUBLISHED
from mpc_approx.policy.rules import Policy, Rule


class Ledger:
    """What a policy replaced, and what it left.

    Attributes:
      baseline: whether the program only shows how stock SPU behaves, so that it keeps its faults and its leaks.
      counts: how many times each function was replaced.
      remaining: costly or unsafe operations on secrets that stay as stock SPU runs them, and how many of each.
    """

    def __init__(self, policy: Policy, *, baseline: bool = False) -> None:
        self.policy, self.baseline = policy, baseline
        self.counts: dict[str, int] = {}
        self.remaining: dict[str, int] = {}
        self._used: set[Rule] = set()

    def choose(self, kernel: Replacement, path: str) -> Callable[..., Any]:
        """The function to call in the place of a pending kernel at this module path."""
        rule = self.policy.rule_for(kernel.name, path)
        self._used.add(rule)
        if rule.choice == "exact":
            return kernel.exact
        self.counts[kernel.name] = self.counts.get(kernel.name, 0) + 1
        if isinstance(rule.choice, str) and rule.choice not in PRESETS:
            return PUBLISHED[kernel.name][rule.choice]
        return dataclasses.replace(kernel, choice=rule.choice)

    @property
    def unused_rules(self) -> list[Rule]:
        return [rule for rule in self.policy.rules[:-1] if rule not in self._used]

    def warn_if_idle(self) -> None:
        if not self._used:
            message = (
                "approximate() replaced NOTHING, so the program runs with stock functions. Either it calls none that "
                "we know, or it was not traced here. If it is compiled elsewhere or later, wrap the function itself: "
                "approximate()(function)."
            )
        elif self.unused_rules:
            listed = ", ".join(f"{rule.function} in {rule.path!r}" for rule in self.unused_rules)
            message = f"These rules of the policy matched nothing: {listed}. Paths look like 'transformer/h/0/mlp'."
        else:
            return
        warnings.warn(message, ApproximationWarning, stacklevel=3)
