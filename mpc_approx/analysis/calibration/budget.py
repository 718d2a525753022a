"""Fits each layer's activation to its inputs, and moves bytes from softmax to the activations that matter most."""

from __future__ import annotations

import collections
import dataclasses
import glob
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mpc_approx import fitting
from mpc_approx.analysis.calibration.sensitivity import BINS, Sensitivity, as_rows, binned_form
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler import estimate, pipeline
from mpc_approx.compiler.graph import Node
from mpc_approx.compiler.passes import fuse
from mpc_approx.compiler.program import TracedModel, optimize_model, trace_model
from mpc_approx.errors import UsageError
from mpc_approx.fits.functions import LIMITS
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.fits.solver.search import blurred_if_free, sample_error, search
from mpc_approx.fits.solver.target import EVERYWHERE, Samples
from mpc_approx.kernels.activation import ROUNDING_ROOM, Activation
from mpc_approx.kernels.softmax import Softmax
from mpc_approx.models.model import Model
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.rules import Choice, Function, Policy

# Budgets to try, relative to the default's. Looser ones let rare inputs be further off, so that the rest can be closer.
_BUDGETS = (0.7, 1, 1.5, 2, 2.5)
# A pass that keeps only the last token prunes the last layer, and with it part of what its softmax would save.
_SPENT_SHARE = 0.9
# The first promises a relative error. One rule could not tell apart the alphas of the others.
_LEFT_ALONE = ("log_sigmoid", "elu", "celu")


@dataclass(frozen=True)
class Observed:
    """One activation's inputs, and its estimated share of the output's KL divergence before and after."""

    path: str
    function: str
    lowest: float
    highest: float
    quartiles: tuple[float, ...]
    default_error: float
    calibrated_error: float
    max_error: float


@dataclass(frozen=True)
class Calibration:
    policy: Policy
    layers: list[Observed]


class _Site(NamedTuple):
    """The calls of one activation in one module, which share a rule."""

    path: str
    kernel: Activation


class _Option(NamedTuple):
    damage: float
    extra_bytes: float
    fit: Piecewise


class _Plan(NamedTuple):
    damage: float
    fast_softmax: list[str]
    chosen: dict[_Site, _Option]


def calibrate(function: Callable[..., Any], weights: Any, *inputs: Any, logits: bool = True) -> Calibration:
    """A policy that is more accurate on data like `inputs`, and costs no more bytes than the default on their shapes.

    Its fits keep their tails, so they hold on any input. Every party sees the policy, and learns from it roughly where
    each layer's activation inputs fall and which layers matter most, which depends on the weights and on the sample.

    Args:
      function, weights, *inputs: as for `prepare`, with real sample data. The function must be differentiable.
      logits: the first output holds logits along its last axis. If not, its mean square error is minimised.
    """
    model = trace_model(function, weights, inputs)
    graph = pipeline.recognize(model.graph)
    sites = [node for node in graph.nodes if _can_calibrate(node)]
    if all(node.kind == "softmax" for node in sites) or not graph.outputs[0].is_float:
        raise UsageError("Calibration needs a function that calls an activation and returns floats, such as logits.")
    operands = zip(model.operands(weights, inputs), graph.inputs, strict=True)
    sensitivity = Sensitivity(graph, sites, [jnp.asarray(x, node.dtype) for x, node in operands], logits=logits)

    forms, softmax_damage = _measure_damage(sensitivity)
    nodes_at = {site: [node for node in sites if (node.path, node.kernel) == site] for site in forms}
    options = {site: _options(site, forms[site], nodes_at[site]) for site in forms}
    plan = min(_plans(options, softmax_damage, _softmax_savings(model)), key=lambda plan: plan.damage)

    layers = []
    for site, chosen in plan.chosen.items():
        x = np.concatenate([np.ravel(sensitivity.operands[node][0]) for node in nodes_at[site]])
        layers.append(_observed(site, x, default=options[site][0], chosen=chosen))
    return Calibration(_as_policy(plan), layers)


def _can_calibrate(node: Node) -> bool:
    is_open = type(node.kernel) in (Activation, Softmax) and node.kernel.pending
    return is_open and node.kind not in _LEFT_ALONE and node.size > 0


def _measure_damage(sensitivity: Sensitivity) -> tuple[dict[_Site, np.ndarray], dict[str, float]]:
    """Each activation's `binned_form`, and for each module the damage that the fast softmax would do there."""
    forms: dict[_Site, np.ndarray] = {}
    softmax_damage: dict[str, float] = collections.defaultdict(float)
    for node, gradient in sensitivity.gradients():
        operands = sensitivity.operands[node]
        if node.kind == "softmax":
            change = dataclasses.replace(node.kernel, choice="fast")(*operands) - node.kernel(*operands)
            softmax_damage[node.path] += np.sum((gradient * as_rows(change)).sum(-1) ** 2)
        else:
            site = _Site(node.path, node.kernel)
            forms[site] = forms.get(site, 0) + binned_form(operands[0], gradient)
    return forms, softmax_damage


def _options(site: _Site, form: np.ndarray, nodes: list[Node]) -> list[_Option]:
    """The default fit, then those made for this site."""
    if not np.isfinite(form).all():
        raise UsageError(
            f"The sample gives NaN or infinity at {site.path or 'the top level'}. Run check() to find the cause."
        )
    # The damage δᵀ·form·δ is total·|mixing·δ|², which the solver can minimise.
    values, vectors = np.linalg.eigh(form)
    total = max(values.sum(), 1e-300)
    mixing = np.sqrt(values.clip(0) / total)[:, None] * vectors.T

    kernel, default = site.kernel, site.kernel.fit
    target = fitting.as_target(kernel.reference, None, default.max_error, None, default.format)
    target = dataclasses.replace(target, samples=Samples(BINS, mixing), limits=LIMITS.get(kernel.function, EVERYWHERE))
    targets = [dataclasses.replace(target, budget=default.max_error * factor) for factor in _BUDGETS]
    found = [blurred_if_free(fit, each) for each in targets if (fit := search(each))]
    fits = [dataclasses.replace(fit, max_error=fit.max_error * ROUNDING_ROOM) for fit in (default, *found)]

    def sent(choice: Piecewise | str) -> float:
        chosen = dataclasses.replace(kernel, choice=choice)
        return sum(fuse.cheapest(chosen, *node.inputs).bill([node.aval], [True]).bytes for node in nodes)

    return [_Option(sample_error(fit, target) * total, sent(fit) - sent("default"), fit) for fit in fits]


def _plans(
    options: dict[_Site, list[_Option]], softmax_damage: dict[str, float], savings: dict[str, float]
) -> Iterator[_Plan]:
    """The fast softmax in no module, and then in one more each time, from those that mind it least for each byte."""
    # A rule for the top level, whose path is empty, would cover every module.
    paths = [path for path in softmax_damage if path and savings.get(path, 0) > 0]
    paths.sort(key=lambda path: softmax_damage[path] / savings[path])
    for count in range(len(paths) + 1):
        fast = paths[:count]
        chosen = _spend(options, _SPENT_SHARE * sum(savings[path] for path in fast))
        damage = sum(softmax_damage[path] for path in fast) + sum(option.damage for option in chosen.values())
        yield _Plan(damage, fast, chosen)


def _spend(options: dict[_Site, list[_Option]], allowance: float) -> dict[_Site, _Option]:
    """The best free option at each site, then the upgrades that do most per byte while the allowance lasts."""

    def best(candidates: list[_Option], limit: float) -> _Option:
        return min((each for each in candidates if each.extra_bytes <= limit), key=lambda each: each.damage)

    chosen = {site: best(candidates, 0) for site, candidates in options.items()}
    affordable = {site: best(candidates, allowance) for site, candidates in options.items()}
    upgrades = {site: option for site, option in affordable.items() if option.extra_bytes > 0}

    def gain_per_byte(site: _Site) -> float:
        return (chosen[site].damage - upgrades[site].damage) / upgrades[site].extra_bytes

    for site in sorted(upgrades, key=gain_per_byte, reverse=True):
        if upgrades[site].extra_bytes <= allowance:
            chosen[site] = upgrades[site]
            allowance -= upgrades[site].extra_bytes
    return chosen


def _softmax_savings(model: TracedModel) -> dict[str, float]:
    """The bytes that the fast softmax saves in each module, in the program that would run."""
    savings: dict[str, float] = collections.defaultdict(float)
    for preset, sign in ("default", 1), ("fast", -1):
        for node in optimize_model(model, Ledger(Policy(softmax=preset))).graph.nodes:
            if node.kind == "softmax":
                savings[node.path] += sign * estimate.node_cost(node, SpuSettings()).bytes
    return savings


def _as_policy(plan: _Plan) -> Policy:
    modules: dict[str, dict[Function, Choice]] = {glob.escape(path): {"softmax": "fast"} for path in plan.fast_softmax}
    for (path, kernel), option in plan.chosen.items():
        fit = dataclasses.replace(option.fit, gradient=kernel.fit.gradient)
        modules.setdefault(glob.escape(path) or "*", {})[kernel.name] = fit
    # A rule also covers the modules below its own, so the deepest come first.
    deepest_first = sorted(modules, key=lambda path: (path == "*", -path.count("/")))
    return Policy(modules={path: modules[path] for path in deepest_first})


def _observed(site: _Site, x: np.ndarray, *, default: _Option, chosen: _Option) -> Observed:
    thinned = x[:: x.size // 100_000 + 1]
    return Observed(
        path=site.path,
        function=site.kernel.name,
        lowest=float(x.min()),
        highest=float(x.max()),
        quartiles=tuple(np.quantile(thinned, (0.25, 0.5, 0.75)).tolist()),
        default_error=default.damage,
        calibrated_error=chosen.damage,
        max_error=chosen.fit.max_error,
    )


def calibrate_model(model: Model, text: str) -> Calibration:
    """Calibrates a hub model on the first 1,024 tokens of a text."""
    if not model.reads_text:
        raise UsageError(f"{model.name} does not read text. Call mpc_approx.calibrate with sample inputs instead.")
    ids = model.encode_rows(text, 128, 8)
    return calibrate(model.forward, model.weights, model.text_inputs(ids))
