"""Finds a setting that mends a fault, by trying it in emulation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mpc_approx.analysis.quality.faults import USE_OURS, Fault
from mpc_approx.analysis.quality.measures import Metrics
from mpc_approx.analysis.quality.stages import Stages, Subject
from mpc_approx.circuit.format import Format
from mpc_approx.errors import UsageError
from mpc_approx.policy.recipes import as_recipe
from mpc_approx.policy.rules import Policy

# For these causes the number format is at fault, and no choice of approximations is worth a trial.
_OF_THE_FORMAT = ("product-overflow", "ring-wrap", "resolution", "too-few-fraction-bits")
_FINE_FORMAT = Format(128, 40)


class _Trial(NamedTuple):
    advice: str
    subject: Subject


def with_tried_remedy(fault: Fault, stages: Stages, measure: Callable[[list[np.ndarray]], Metrics]) -> Fault:
    """The fault with the first setting under which the check passes, or with its own remedy if there is none."""
    for advice, subject in _trials(fault, stages):
        try:
            passes = measure(Stages(subject).emulated(subject.inputs)).passes
        except UsageError:
            continue
        if passes:
            return dataclasses.replace(fault, remedy=f"{advice}: the emulation then passes.")
    return fault


def _on_same_circuits(policy: Policy, current: Policy) -> Policy:
    policy = policy.on_network(current.network)
    return policy.widened() if current.wide else policy


def _trials(fault: Fault, stages: Stages) -> Iterator[_Trial]:
    """The cheapest to run on SPU come first. None is the setting in use."""
    subject = stages.subject
    recipe, format = subject.recipe, subject.recipe.settings.format

    def with_policy(advice: str, policy: Policy) -> Iterator[_Trial]:
        policy = _on_same_circuits(policy, recipe.policy)
        if policy != recipe.policy:
            yield _Trial(advice, dataclasses.replace(subject, recipe=as_recipe(policy, format)))

    def with_format(wider: Format) -> _Trial:
        changed = dataclasses.replace(recipe, settings=dataclasses.replace(recipe.settings, format=wider))
        advice = f"Use ring_bits={wider.ring_bits} and fraction_bits={wider.fraction_bits}"
        return _Trial(advice, dataclasses.replace(subject, recipe=changed))

    if format.fraction_bits < Format().fraction_bits:
        yield with_format(Format())
    if recipe.settings.baseline:
        yield from with_policy(USE_OURS, Policy())
    elif subject.under == "approximate" and stages.model.weight_nodes:
        advice = "Use prepare(), which computes in the clear what depends on the weights alone"
        yield _Trial(advice, dataclasses.replace(subject, under="prepare"))
    if fault.cause not in _OF_THE_FORMAT:
        precise = _on_same_circuits(Policy("precise"), recipe.policy)
        if recipe.policy != precise:
            if not recipe.settings.baseline:
                yield from with_policy("Use the default policy", Policy())
            if fault.operation in stages.ledger.counts and len(stages.ledger.counts) > 1:
                one = Policy(modules={"*": {fault.operation: "precise"}})
                yield from with_policy(f'Use Policy({fault.operation}="precise")', one)
        yield from with_policy('Use the preset "precise"', precise)
        if fault.operation in stages.ledger.counts:
            stock = Policy("precise", modules={"*": {fault.operation: "exact"}})
            yield from with_policy(f'Use Policy("precise", {fault.operation}="exact")', stock)
    if format.ring_bits < 128:
        yield with_format(Format(128))
    if fault.cause == "resolution" and format.fraction_bits < _FINE_FORMAT.fraction_bits:
        yield with_format(_FINE_FORMAT)
