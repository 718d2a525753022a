"""Fits each layer's activation to the inputs that it really sees."""

from __future__ import annotations

import collections
import dataclasses
import glob
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mpc_approx import fitting
from mpc_approx.compiler import pipeline
from mpc_approx.compiler.graph import Node
from mpc_approx.compiler.prepare import trace_model
from mpc_approx.errors import UsageError
from mpc_approx.functions import FUNCTIONS
from mpc_approx.kernels.elementwise import Activation
from mpc_approx.policy import Policy
from mpc_approx.quality.stages import evaluate_exactly
from mpc_approx.solver.target import Target

# Rare inputs may be this many times further off than under the default, so that common ones can be closer.
_SLACK = (1, 1.5, 2, 3, 4)
_MAX_SAMPLES = 2**18


@dataclass(frozen=True)
class Observed:
    """One activation's inputs, and the root-mean-square error on them before and after."""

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


def calibrate(function: Callable[..., Any], weights: Any, *inputs: Any) -> Calibration:
    """A policy that is more accurate on data like `inputs`, at no more bytes than the default.

    Its fits keep their tails, so they hold on any input. Every party sees the policy, and learns from it roughly where
    each layer's activation inputs fall, which depends on the weights and on the sample.
    """
    graph = pipeline.recognize(trace_model(function, weights, inputs).graph)
    arrays = list(filter(pipeline.is_array, jax.tree.leaves((weights, inputs))))
    seen: dict[tuple[str, Activation], list[np.ndarray]] = collections.defaultdict(list)
    random = np.random.default_rng(0)

    def watch(node: Node, operands: list[Any], _: Any) -> None:
        if type(node.kernel) is Activation and node.kernel.pending and node.kernel.name != "exp" and node.size:
            x = np.asarray(operands[0]).ravel()
            seen[node.path, node.kernel].append(np.append(random.choice(x, min(x.size, _MAX_SAMPLES), False), [x.min(), x.max()]))

    evaluate_exactly(graph, [jax.numpy.asarray(x, node.dtype) for x, node in zip(arrays, graph.inputs, strict=True)], watch)
    if not seen:
        raise UsageError("The function calls no activation that can be calibrated. Use the default policy.")
    modules: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    layers = []
    for (path, kernel), parts in seen.items():
        x, default = np.concatenate(parts), kernel.fit
        target = Target(FUNCTIONS[kernel.function], -(2.0**25), 2.0**25, default.max_error, samples=fitting.histogram(x))
        fits = [fitting.search(dataclasses.replace(target, budget=default.max_error * slack)) for slack in _SLACK]
        errors = {each: fitting.sample_error(each, target) for each in (default, *fits) if each and each.cost.bytes <= default.cost.bytes}
        best = min(errors, key=errors.__getitem__)
        modules[glob.escape(path) or "*"][kernel.name] = dataclasses.replace(best, gradient=default.gradient)
        quartiles = tuple(np.quantile(x, (0.25, 0.5, 0.75)).tolist())
        layers.append(Observed(path, kernel.name, float(x.min()), float(x.max()), quartiles, math.sqrt(errors[default]), math.sqrt(errors[best]), best.max_error))
    # A rule also covers the modules below its own, so the deepest come first.
    return Calibration(Policy(modules=dict(sorted(modules.items(), key=lambda item: (item[0] == "*", -item[0].count("/"))))), layers)


def calibrate_model(model: Any, text: str) -> Calibration:
    """Calibrates a hub model on the first 1,024 tokens of a text."""
    if not model.reads_text:
        raise UsageError(f"{model.name} does not read text. Call mpc_approx.calibrate with sample inputs instead.")
    ids = model.encode_rows(text, 128, 8)
    return calibrate(model.logits, model.weights, ids, *[ids] * model.config.is_encoder_decoder)
