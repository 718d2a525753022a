"""Which approximation goes where."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from mpc_approx.errors import UsageError, require_choice
from mpc_approx.fits.catalogue import PRESETS
from mpc_approx.fits.functions import FUNCTIONS
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.policy.published import PUBLISHED

Choice = str | Piecewise
ELEMENTWISE = (*(name for name in FUNCTIONS if name != "gelu_erf"), "soft_cap")
_ROWWISE = ("softmax", "log_softmax", "layer_norm", "rms_norm", "argmax", "top_k", "take_along_axis")
REPLACEABLE = (*ELEMENTWISE, *_ROWWISE, "rsqrt", "embed", "one_hot")
_EVERY_FUNCTION = "*"


@dataclass(frozen=True)
class Rule:
    """In modules at or below a path that matches the glob `path`, `function` takes `choice`."""

    path: str
    function: str
    choice: Choice

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.function != _EVERY_FUNCTION:
            require_choice("function", self.function, REPLACEABLE)
        if not isinstance(self.choice, Piecewise):
            choices = (*PRESETS, "exact", *PUBLISHED.get(self.function, ()))
            require_choice("preset" if self.function == _EVERY_FUNCTION else self.function, self.choice, choices)
        elif self.function not in ELEMENTWISE:
            raise UsageError(f"A fit cannot stand for {self.function}. It can for: {', '.join(ELEMENTWISE)}.")

    def matches(self, function: str, path: str) -> bool:
        here = fnmatchcase(path, self.path) or fnmatchcase(path, self.path + "/*")
        return here and self.function in (function, _EVERY_FUNCTION)


@dataclass(frozen=True, init=False)
class Policy:
    """Chooses an approximation for each function, by module path.

    A choice is "fast", "default", "precise", "exact" (stock JAX), a published design such as "puma", or a fit.

        Policy("fast", gelu="precise", modules={"transformer/h/0": {"softmax": "exact"}, "*/pooler": "precise"})

    Args:
      preset: the choice for every function that nothing else names.
      modules: from a glob over module paths to a preset, or to choices by function. The first match wins.
      rewrites: whether to rewrite the whole program too, for masks, layouts and unused results.
      **functions: choices by function, for all modules.
    """

    rules: tuple[Rule, ...]
    rewrites: bool

    def __init__(
        self,
        preset: str = "default",
        *,
        modules: Mapping[str, str | Mapping[str, Choice]] | None = None,
        rewrites: bool = True,
        **functions: Choice,
    ) -> None:
        rules = [
            Rule(path, function, choice)
            for path, choices in [*(modules or {}).items(), ("*", functions), ("*", preset)]
            for function, choice in (choices if isinstance(choices, Mapping) else {_EVERY_FUNCTION: choices}).items()
        ]
        object.__setattr__(self, "rules", tuple(rules))
        object.__setattr__(self, "rewrites", rewrites)

    @property
    def is_for_stock_spu(self) -> bool:
        """Whether it uses none of our kernels and rewrites."""
        return not self.rewrites and all(
            isinstance(rule.choice, str) and rule.choice not in PRESETS for rule in self.rules
        )

    def rule_for(self, function: str, path: str) -> Rule:
        return next(rule for rule in self.rules if rule.matches(function, path))

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(_File("mpc-approx policy", 1, self.rewrites, self.rules)), indent=1) + "\n"

    def save(self, path: Any) -> None:
        """Writes the policy, with its fits, as versioned JSON."""
        from mpc_approx.support import files

        files.write_text(path, self.to_json())

    @staticmethod
    def load(path: Any) -> Policy:
        """Reads a file that `save` wrote."""
        from mpc_approx.support import files

        saved = files.validate(_File, files.read_text(path), f"{path} is not a policy that this release reads")
        policy = Policy(rewrites=saved.rewrites)
        object.__setattr__(policy, "rules", saved.rules)
        return policy


@dataclass(frozen=True)
class _File:
    kind: Literal["mpc-approx policy"]
    version: Literal[1]
    rewrites: bool
    rules: tuple[Rule, ...]

    def __post_init__(self) -> None:
        if not self.rules or (self.rules[-1].path, self.rules[-1].function) != ("*", _EVERY_FUNCTION):
            raise UsageError('The last rule must have the path "*" and the function "*"')


def as_policy(policy: Policy | str | None) -> Policy:
    if policy is None or isinstance(policy, str):
        return Policy(policy or "default")
    if not isinstance(policy, Policy):
        hint = " To wrap a function, write approximate()(function)." if callable(policy) else ""
        raise UsageError(f"Expected a Policy or a preset's name, not {type(policy).__name__}.{hint}")
    return policy
