"""The recipes: whole published ways to run a model on stock SPU, which are our baselines."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from mpc_approx.circuit.format import Format
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.errors import UsageError
from mpc_approx.fits.catalogue import PRESETS
from mpc_approx.policy import published
from mpc_approx.policy.rules import Choice, Function, Policy, as_policy
from mpc_approx.support.interception import swapped_attribute


@dataclass(frozen=True)
class Recipe:
    name: str
    policy: Policy
    settings: SpuSettings = field(default_factory=SpuSettings)
    # The tutorial assigns its GELU to `jax.nn.gelu`, which transformers' models never look up.
    assigns_gelu: bool = False
    # Whether generation keeps keys and values from one token to the next.
    uses_cache: bool = True

    def published_for(self, function: str) -> Callable[..., jax.Array] | None:
        """The published approximation that stands for this function, if any does."""
        choice = self.policy.rule_for(function, "").choice
        return published.PUBLISHED.get(function, {}).get(choice) if isinstance(choice, str) else None

    def hand_made_patches(self) -> contextlib.AbstractContextManager[Any]:
        if not self.assigns_gelu:
            return contextlib.nullcontext()
        return swapped_attribute(jax.nn, "gelu", lambda _, x, approximate=True: published.puma_gelu(x))


def _on_stock_spu(
    name: str, choices: dict[Function, Choice], *, exp_squarings: int, uses_cache: bool = False
) -> Recipe:
    settings = SpuSettings(exp_squarings=exp_squarings, invert_before_broadcast=bool(choices), baseline=True)
    policy = Policy("exact", functions=choices, rewrites=False)
    return Recipe(name, policy, settings, assigns_gelu=name == "tutorial", uses_cache=uses_cache)


PUBLISHED_RECIPES = {
    recipe.name: recipe
    for recipe in (
        _on_stock_spu("stock", {}, exp_squarings=8),
        _on_stock_spu("tutorial", {"softmax": "tutorial"}, exp_squarings=5),
        _on_stock_spu("puma", {"softmax": "puma", "gelu": "puma", "silu": "puma"}, exp_squarings=5),
        _on_stock_spu("best", {"softmax": "puma", "gelu": "shaft", "silu": "puma"}, exp_squarings=8, uses_cache=True),
    )
}


def read_policy(name: str) -> Policy:
    """A preset by its name, or a saved policy by its path."""
    if name in (*PRESETS, "exact"):
        return Policy(name)
    if not Path(name).exists():
        raise UsageError(
            f"{name!r} is neither a preset ({', '.join(PRESETS)}, exact) nor a file. Check the name or path."
        )
    return Policy.load(name)


def as_recipe(policy: Policy | str | None, format: Format) -> Recipe:
    if isinstance(policy, str):
        recipe = PUBLISHED_RECIPES.get(policy) or Recipe(policy, read_policy(policy))
    else:
        recipe = Recipe("default" if policy is None else "custom", as_policy(policy))
    return dataclasses.replace(recipe, settings=dataclasses.replace(recipe.settings, format=format))
