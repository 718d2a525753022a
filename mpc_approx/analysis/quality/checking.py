"""`check`: compares each stage with exact float32, and explains a failure."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from mpc_approx.analysis.profiling import describe_remaining
from mpc_approx.analysis.quality import faults
from mpc_approx.analysis.quality.faults import Fault
from mpc_approx.analysis.quality.metrics import Metrics, compare
from mpc_approx.analysis.quality.stages import Run, Stages, Watch
from mpc_approx.circuit.format import Format
from mpc_approx.compiler import estimate
from mpc_approx.compiler.tracing.trace import is_array
from mpc_approx.errors import UsageError, require_choice
from mpc_approx.policy.recipes import as_recipe
from mpc_approx.policy.rules import Policy
from mpc_approx.support import scopes

MAX_KL = 1e-3
MAX_RELATIVE_ERROR = 0.02


@dataclass(frozen=True)
class Layer:
    """In emulated fixed point: a layer's error, and the value in it that comes closest to its limit."""

    name: str
    # The output's distance from exact, over its size. None where the rewrites left no output to compare.
    error: float | None
    operation: str
    largest: float
    limit: float
    headroom_bits: float
    bytes: float


@dataclass(frozen=True)
class Text:
    """One stage's continuation of one prompt, and where it first departs from the exact one."""

    stage: str
    prompt: str
    text: str
    first_difference: int | None = None
    # How far the exact model put the token that this stage chose below its own choice.
    margin: float | None = None
    verdict: str = "same"


@dataclass(frozen=True)
class Check:
    """`ok` judges the last stage, which is SPU or its emulation, and any fault that was found."""

    recipe: str
    ok: bool
    stages: dict[str, Metrics]
    faults: list[Fault]
    layers: list[Layer]
    replaced: dict[str, int]
    remaining: list[str]
    texts: list[Text] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Criteria:
    logits: bool = False
    targets: Any = None
    counted: Any = None
    max_kl: float = MAX_KL
    max_error: float = MAX_RELATIVE_ERROR

    def __post_init__(self) -> None:
        if not (self.max_kl >= 0 and self.max_error >= 0):
            raise UsageError("Thresholds must be numbers from 0 up.")

    def measure(self, exact: list[np.ndarray], got: list[np.ndarray]) -> Metrics:
        return compare(exact, got, self.logits, self.targets, self.counted)

    def passes(self, metrics: Metrics) -> bool:
        return metrics.relative_error <= self.max_error if metrics.mean_kl is None else metrics.mean_kl <= self.max_kl


def check(
    function: Callable[..., Any],
    weights: Any,
    *inputs: Any,
    policy: Policy | str | None = None,
    spu: bool = False,
    half: Sequence[str] = (),
    half_blocks: Sequence[str] = ("*",),
    logits: bool = False,
    targets: Any = None,
    max_kl: float = MAX_KL,
    max_error: float = MAX_RELATIVE_ERROR,
    public: Collection[int] = (),
    ring_bits: int = 64,
    fraction_bits: int = 0,
) -> Check:
    """Checks `function(weights, *inputs)` against exact float32. It reveals every value, so use test data.

    Args:
      function, weights, *inputs, public: as for `prepare`. `weights` may be None.
      policy: a `Policy`, a preset, a saved policy's path, or one of the recipes "stock", "tutorial", "puma", "best".
      spu: run on three real parties too, and not only in emulation.
      half: "float16", "bfloat16" or both, for a stage that shows what they alone do on plain JAX.
      half_blocks: globs over the module paths to put in half precision.
      logits: the first output holds logits along its last axis, so judge it by `max_kl`.
      targets: the true next token for each row of logits, for the perplexity; −1 skips a row.
      max_kl: the largest mean KL divergence that passes.
      max_error: for other outputs, the largest error that passes, over the largest exact value or 1.
      ring_bits, fraction_bits: SPU's number format.
    """
    criteria = Criteria(
        logits or targets is not None, None if targets is None else np.asarray(targets), None, max_kl, max_error
    )
    inputs = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, int | float) else x, inputs)
    stages = Stages(function, weights, inputs, as_recipe(policy, Format(ring_bits, fraction_bits)), public)
    with contextlib.ExitStack() as stack:
        return run_check(stages, stage_runs(stages, half, half_blocks, spu, stack), weights, inputs, criteria)


def stage_runs(
    stages: Stages, half: Sequence[str], blocks: Sequence[str], spu: bool, stack: contextlib.ExitStack
) -> dict[str, Run]:
    half, blocks = ([each] if isinstance(each, str) else each for each in (half, blocks))
    for dtype in half:
        require_choice("half-precision dtype", dtype, ("float16", "bfloat16"))
    runs: dict[str, Run] = {"exact": stages.exact, **{dtype: stages.half(dtype, blocks) for dtype in half}}
    runs |= {"approximations": stages.approximated, "fixed point": stages.emulated}
    return runs | ({"SPU": stack.enter_context(stages.on_spu())} if spu else {})


def run_check(stages: Stages, runs: dict[str, Run], weights: Any, inputs: tuple[Any, ...], criteria: Criteria) -> Check:
    named = [
        (path, leaf)
        for path, leaf in jax.tree_util.tree_leaves_with_path({"a": weights, "b": inputs})
        if is_array(leaf)
    ]
    names = [("weights" if path[0].key == "a" else "inputs") + jax.tree_util.keystr(path[1:]) for path, _ in named]
    arrays = [leaf for _, leaf in named]
    given = arrays[len(stages.weights) :]
    found = list(faults.non_finite_inputs(stages.traced, arrays, names))

    outputs: dict[str, dict[Any, np.ndarray]] = {"exact": {}, "fixed point": {}}

    def keep(stage: str) -> Watch:
        # A layer's last sum is its output, and no rewrite changes what that means.
        return lambda node, _, y: outputs[stage].update(
            {scopes.layer_of(node.path): y} if node.op == "add" and node.is_float else {}
        )

    exact = stages.exact(given, keep("exact"))
    metrics = {}
    for name, run in runs.items():
        got = exact if name == "exact" else stages.emulated(given, keep(name)) if name == "fixed point" else run(given)
        metrics[name] = criteria.measure(exact, got)

    verdicts = {name: criteria.passes(each) for name, each in metrics.items()}
    if not found and not verdicts["fixed point"]:
        fault = faults.first_fault(
            stages.emulator, stages.operands(given), lambda got: not criteria.passes(criteria.measure(exact, got))
        )
        if fault is None or (fault.cause == "approximation" and not verdicts["approximations"]):
            fault = _coarse(stages, fault)
        found.append(fault)
    if not found and not verdicts.get("SPU", True):
        what = "SPU's output is wrong although its emulation is right, so an operation that we do not model failed."
        found.append(Fault("unmodelled", "", "", None, what, "Look at the operations that were not replaced."))
    found += stages.missed_patches
    for rule in stages.ledger.unused_rules if stages.recipe.name not in ("tutorial", "puma", "best") else ():
        what = f"The policy's rule for {rule.function} in {rule.path!r} never fired."
        found.append(
            Fault(
                "patch-never-fired", rule.path, rule.function, None, what, "Correct its path or function, or remove it."
            )
        )
    layers = _layers(stages, outputs["exact"], outputs["fixed point"])
    return Check(
        stages.recipe.name, not found, metrics, found, layers, stages.ledger.counts, describe_remaining(stages.ledger)
    )


def _coarse(stages: Stages, fault: Fault | None) -> Fault:
    """The output is wrong even in floats, so fixed point is not to blame."""
    chosen = [node for node in stages.graph.nodes if node.part_of in stages.ledger.counts]
    if fault and not chosen:
        return fault
    layer, operation = (chosen[0].path, chosen[0].kind) if chosen else ("", "")
    what = "The approximations alone, in floats, already miss the threshold."
    return Fault("approximation", layer, operation, None, what, 'Choose the preset "default" or "precise".')


def _layers(stages: Stages, exact: dict[str, Any], emulated: dict[str, Any]) -> list[Layer]:
    tightest: dict[str, Any] = {}
    for node, step in stages.emulator.steps.items():
        name = scopes.layer_of(node.path)
        if step.largest > 0 and (
            name not in tightest or step.largest / step.limit > tightest[name][1] / tightest[name][2]
        ):
            tightest[name] = node.kind, step.largest, step.limit

    sent: dict[str, float] = collections.defaultdict(float)
    for node in stages.graph.nodes:
        sent[scopes.layer_of(node.path)] += estimate.node_cost(node, stages.recipe.settings).bytes

    def error(name: str) -> float | None:
        if name not in exact or name not in emulated or exact[name].shape != emulated[name].shape:
            return None
        a, b = np.asarray(exact[name], np.float64), np.asarray(emulated[name])
        return float(np.linalg.norm(a - b) / (np.linalg.norm(a) + 1e-30))

    return [
        Layer(name, error(name), kind, largest, limit, math.log2(limit / largest), sent[name])
        for name, (kind, largest, limit) in tightest.items()
    ]
