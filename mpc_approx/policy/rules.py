"""Which approximation goes where."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from mpc_approx.circuit.cost import Network, as_network
from mpc_approx.errors import UsageError, require_choice
from mpc_approx.fits import saving
from mpc_approx.fits.catalogue import PRESETS
from mpc_approx.fits.formula import Formula, NotElementwise
from mpc_approx.fits.functions import FUNCTIONS, in_jax
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.policy.published import PUBLISHED
from mpc_approx.support import files

Choice = str | Piecewise
# A function is given by its name, or as itself.
Function = str | Callable[[Array], Array]

ACTIVATIONS = (*(name for name in FUNCTIONS if name != "gelu_erf"), "soft_cap")
_ARITHMETIC = ("divide", "sqrt", "rsqrt", "log", "expm1", "pow", "sin", "cos")
_ROWWISE = ("softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm", "norm", "argmax", "top_k")
_INDEXING = ("embed", "one_hot", "take_along_axis", "scatter")
REPLACEABLE = (*ACTIVATIONS, *_ARITHMETIC, *_ROWWISE, *_INDEXING)
_EVERY_FUNCTION = "*"


@dataclass(frozen=True)
class Rule:
    """In modules at or below a path that matches the glob `path`, `function` takes `choice`.

    A function of the user's own is known by its `formula`. Its name serves only counts and reports.
    """

    path: str
    function: str
    choice: Choice
    formula: Formula | None = None

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    def __post_init__(self) -> None:
        is_fit = isinstance(self.choice, Piecewise)
        if self.formula is not None:
            if not is_fit and self.choice != "exact":
                raise UsageError(f'{self.function} has no presets. Give it a fit, or "exact", not {self.choice!r}.')
            return
        if self.function != _EVERY_FUNCTION:
            require_choice("function", self.function, REPLACEABLE)
        if not is_fit:
            choices = (*PRESETS, "exact", *PUBLISHED.get(self.function, ()))
            require_choice("preset" if self.function == _EVERY_FUNCTION else self.function, self.choice, choices)
        elif self.function not in ACTIVATIONS:
            raise UsageError(f"A fit cannot stand for {self.function}, but only for one elementwise function.")

    def matches(self, function: str | Formula, path: str) -> bool:
        here = fnmatchcase(path, self.path) or fnmatchcase(path, self.path + "/*")
        subject = self.formula or self.function
        return here and subject in (function, _EVERY_FUNCTION)


def _rule(path: str, function: Function, choice: Choice) -> Rule:
    if callable(function):
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        return Rule(path, name, choice, _formula(name, function))
    is_ours = function in (REPLACEABLE if isinstance(choice, str) else ACTIVATIONS)
    in_jax_itself = getattr(jax.nn, str(function), None) or getattr(jnp, str(function), None)
    if function == "rsqrt":
        in_jax_itself = jax.lax.rsqrt
    if is_ours or not callable(in_jax_itself):
        return Rule(path, function, choice)
    return Rule(path, function, choice, _formula(function, in_jax_itself))


def _formula(name: str, function: Callable[[Array], Array]) -> Formula:
    start = f"A fit cannot stand for {name}"
    try:
        formula = Formula.of(in_jax(function))
    except NotElementwise as error:
        remedy = "Name a function of one array that works element by element, with Python numbers as its parameters."
        raise UsageError(f"{start}, which has {error}. {remedy}") from None
    except (TypeError, ValueError, IndexError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        remedy = "It must be a JAX function of one array. Bind its other arguments with functools.partial."
        raise UsageError(f"{start}: {reason}. {remedy}") from None
    if formula.steps[-1].op == "x" or all(step.op != "x" for step in formula.steps):
        raise UsageError(f"{start}, which computes nothing from its input. Leave it out of the policy.")
    return formula


@dataclass(frozen=True, init=False)
class Policy:
    """Chooses an approximation for each function, by module path.

    A choice is "fast", "default", "precise", "exact" (stock JAX), a published approximation such as "puma", or a
    fit. A fit can stand for any elementwise function: one of `jax.nn` or `jax.numpy` by its name, or your own.

        Policy("fast", gelu="precise", modules={"transformer/h/0": {"softmax": "exact"}, "*/pooler": "precise"})
        Policy(elu=elu_fit, functions={my_activation: my_fit})

    Args:
      preset: the choice for every function that nothing else names.
      modules: from a glob over module paths to a preset, or to choices by function. The first match wins.
      functions: choices for all modules, by the function itself. It is found wherever a program computes the same,
        under any name or none. The policy keeps its formula, with its constants, and no Python code.
      rewrites: whether to rewrite the whole program too, for masks, layouts and unused results.
      wide: whether to keep the circuits that need no proven range of their inputs.
      network: "local", "lan", "wan", or a round trip and a speed such as "25ms,1Gbit". Kernels trade bytes for
        messages to suit it. It is not saved.
      **named: choices for all modules, by the function's name.
    """

    rules: tuple[Rule, ...]
    rewrites: bool
    wide: bool
    network: Network

    def __init__(
        self,
        preset: str = "default",
        *,
        modules: Mapping[str, str | Mapping[Function, Choice]] | None = None,
        functions: Mapping[Function, Choice] | None = None,
        rewrites: bool = True,
        wide: bool = False,
        network: Network | str = "local",
        **named: Choice,
    ) -> None:
        if not all(isinstance(each, Mapping | None) for each in (modules, functions)):
            raise UsageError("modules and functions must be dictionaries, such as functions={my_activation: fit}.")
        rules = []
        for path, choices in [*(modules or {}).items(), ("*", functions or {}), ("*", named), ("*", preset)]:
            by_function = choices if isinstance(choices, Mapping) else {_EVERY_FUNCTION: choices}
            rules += [_rule(path, function, choice) for function, choice in by_function.items()]
        object.__setattr__(self, "rules", tuple(rules))
        object.__setattr__(self, "rewrites", rewrites)
        object.__setattr__(self, "wide", wide)
        object.__setattr__(self, "network", as_network(network))

    def on_network(self, network: Network | str) -> Policy:
        """The same choices, for another network."""
        return self._with("network", as_network(network))

    def widened(self) -> Policy:
        """The same choices, with the circuits that need no proven range."""
        return self._with("wide", True)

    def _with(self, field: str, value: object) -> Policy:
        changed = copy.copy(self)
        object.__setattr__(changed, field, value)
        return changed

    @functools.cached_property
    def own_functions(self) -> tuple[Formula, ...]:
        return tuple(dict.fromkeys(rule.formula for rule in self.rules if rule.formula))

    def rule_for(self, function: str | Formula, path: str) -> Rule:
        return next(rule for rule in self.rules if rule.matches(function, path))

    def to_json(self) -> str:
        return saving.to_json("mpc-approx policy", _Content(self.rewrites, self.rules, self.wide))

    def save(self, path: files.PathLike) -> None:
        """Writes the policy, with its fits, as versioned JSON."""
        files.write_text(path, self.to_json())

    @staticmethod
    def load(path: files.PathLike) -> Policy:
        """Reads a file that `save` wrote."""
        saved = files.validate(_File, files.read_text(path), f"{path} is not a policy that this release reads")
        return Policy(rewrites=saved.rewrites, wide=saved.wide)._with("rules", saved.rules)


@dataclass(frozen=True)
class _Content:
    rewrites: bool
    rules: tuple[Rule, ...]
    wide: bool = False


@dataclass(frozen=True, kw_only=True)
class _File(_Content):
    kind: Literal["mpc-approx policy"]
    version: saving.Version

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
