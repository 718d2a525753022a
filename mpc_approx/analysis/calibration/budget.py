"""Fits each layer's activation to its inputs, and moves bytes from softmax to the activations that matter most."""

from __future__ import annotations

import collections
import dataclasses
import glob
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx import fitting
from mpc_approx.analysis.calibration.sensitivity import BINS, Sensitivity, as_rows, binned_form
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler import estimate, pipeline
from mpc_approx.compiler.graph import Graph, Node
from mpc_approx.compiler.passes import fuse
from mpc_approx.compiler.prepare import trace_model
from mpc_approx.compiler.tracing.trace import is_array
from mpc_approx.errors import UsageError
from mpc_approx.fits.functions import FUNCTIONS
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.fits.solver.target import Target
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.softmax import Softmax
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.rules import Policy

# Budgets to try, relative to the default's. Looser ones let rare inputs be further off, so that the rest can be closer.
_BUDGETS = (0.7, 1, 1.5, 2, 2.5)
# A pass that keeps only the last token prunes the last layer, and with it part of what its softmax would save.
_SPENT_SHARE = 0.9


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


@dataclass(frozen=True)
class _Option:
    damage: float
    extra_bytes: float
    fit: Piecewise = dataclasses.field(compare=False)


def calibrate(function: Callable[..., Any], weights: Any, *inputs: Any, logits: bool = True) -> Calibration:
    """A policy that is more accurate on data like `inputs`, and costs no more bytes than the default on their shapes.

    Its fits keep their tails, so they hold on any input. Every party sees the policy, and learns from it roughly where
    each layer's activation inputs fall and which layers matter most, which depends on the weights and on the sample.

    Args:
      function, weights, *inputs: as for `prepare`, with real sample data. The function must be differentiable.
      logits: the first output holds logits along its last axis. If not, its mean square error is minimised.
    """
    traced = trace_model(function, weights, inputs).graph
    graph = pipeline.recognize(traced)
    sites = [
        node
        for node in graph.nodes
        if type(node.kernel) in (Activation, Softmax) and node.kernel.pending and node.kind != "exp" and node.size
    ]
    if all(node.kind == "softmax" for node in sites) or not graph.outputs[0].is_float:
        raise UsageError("Calibration needs a function that calls an activation and returns floats, such as logits.")
    arrays = filter(is_array, jax.tree.leaves((weights, inputs)))
    sensitivity = Sensitivity(
        graph, sites, [jnp.asarray(x, node.dtype) for x, node in zip(arrays, graph.inputs, strict=True)], logits
    )

    forms: dict[tuple[str, Activation], Any] = collections.defaultdict(float)
    harm: dict[str, float] = collections.defaultdict(float)
    for node, gradient in sensitivity.gradients():
        operands = sensitivity.operands[node]
        if node.kind == "softmax":
            change = dataclasses.replace(node.kernel, choice="fast")(*operands) - node.kernel(*operands)
            harm[node.path] += np.sum((gradient * as_rows(change)).sum(-1) ** 2)
        else:
            forms[node.path, node.kernel] += binned_form(operands[0], gradient)

    members = {site: [node for node in sites if (node.path, node.kernel) == site] for site in forms}
    options = {site: _options(*site, forms[site], members[site]) for site in forms}
    # Try the fast softmax in the layers that mind it least, one more each time, and keep the best outcome.
    before, after = (_softmax_bytes(traced, preset) for preset in ("default", "fast"))
    order = sorted(
        (path for path in harm if path and before[path] > after[path]),
        key=lambda path: harm[path] / (before[path] - after[path]),
    )
    plans = [
        (order[:n], _spend(options, _SPENT_SHARE * sum(before[path] - after[path] for path in order[:n])))
        for n in range(len(order) + 1)
    ]
    cheapened, fits = min(
        plans, key=lambda plan: sum(map(harm.__getitem__, plan[0])) + sum(each.damage for each in plan[1].values())
    )

    modules: dict[str, dict[str, Any]] = collections.defaultdict(
        dict, {glob.escape(path): {"softmax": "fast"} for path in cheapened}
    )
    layers = []
    for (path, kernel), chosen in fits.items():
        modules[glob.escape(path) or "*"][kernel.name] = dataclasses.replace(chosen.fit, gradient=kernel.fit.gradient)
        x = np.concatenate([np.ravel(sensitivity.operands[node][0]) for node in members[path, kernel]])
        quartiles = tuple(np.quantile(x[:: x.size // 100_000 + 1], (0.25, 0.5, 0.75)).tolist())
        errors = options[path, kernel][0].damage, chosen.damage, chosen.fit.max_error
        layers.append(Observed(path, kernel.name, float(x.min()), float(x.max()), quartiles, *errors))
    # A rule also covers the modules below its own, so the deepest come first.
    ordered = dict(sorted(modules.items(), key=lambda item: (item[0] == "*", -item[0].count("/"))))
    return Calibration(Policy(modules=ordered), layers)


def _options(path: str, kernel: Activation, form: np.ndarray, nodes: list[Node]) -> list[_Option]:
    """The default fit, then those made for this site."""
    if not np.isfinite(form).all():
        raise UsageError(
            f"The sample gives NaN or infinity at {path or 'the top level'}. Run check() to find the cause."
        )
    values, vectors = np.linalg.eigh(form)
    default, total = kernel.fit, max(values.sum(), 1e-300)
    samples = BINS, np.sqrt(values.clip(0) / total)[:, None] * vectors.T
    target = Target(FUNCTIONS[kernel.function], -(2.0**25), 2.0**25, default.max_error, samples=samples)
    found = (fitting.search(dataclasses.replace(target, budget=default.max_error * factor)) for factor in _BUDGETS)
    fits = [dataclasses.replace(fit, max_error=fit.max_error * fuse.ROUNDING_ROOM) for fit in (default, *found) if fit]

    def sent(choice: Piecewise | str) -> float:
        chosen = dataclasses.replace(kernel, choice=choice)
        return sum(fuse.cheapest(chosen, *node.inputs).bill([node.aval], [True]).bytes for node in nodes)

    return [_Option(fitting.sample_error(fit, target) * total, sent(fit) - sent("default"), fit) for fit in fits]


def _spend(options: dict[Any, list[_Option]], allowance: float) -> dict[Any, _Option]:
    """The best free option at each site, then the upgrades that do most per byte while the allowance lasts."""

    def best(candidates: list[_Option], limit: float) -> _Option:
        return min((each for each in candidates if each.extra_bytes <= limit), key=lambda each: each.damage)

    chosen = {site: best(candidates, 0) for site, candidates in options.items()}
    upgrades = {
        site: upgrade
        for site, candidates in options.items()
        if (upgrade := best(candidates, allowance)).extra_bytes > 0
    }
    for site in sorted(
        upgrades, key=lambda site: (upgrades[site].damage - chosen[site].damage) / upgrades[site].extra_bytes
    ):
        if upgrades[site].extra_bytes <= allowance:
            chosen[site], allowance = upgrades[site], allowance - upgrades[site].extra_bytes
    return chosen


def _softmax_bytes(traced: Graph, preset: str) -> dict[str, float]:
    sent: dict[str, float] = collections.defaultdict(float)
    for node in pipeline.optimize(traced, Ledger(Policy(softmax=preset))).nodes:
        sent[node.path] += estimate.node_cost(node, SpuSettings()).bytes if node.kind == "softmax" else 0
    return sent


def calibrate_model(model: Any, text: str) -> Calibration:
    """Calibrates a hub model on the first 1,024 tokens of a text."""
    if not model.reads_text:
        raise UsageError(f"{model.name} does not read text. Call mpc_approx.calibrate with sample inputs instead.")
    ids = model.encode_rows(text, 128, 8)
    return calibrate(model.logits, model.weights, ids, *[ids] * model.config.is_encoder_decoder)
