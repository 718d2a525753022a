"""`check`: compares each stage with the untouched function, and explains a failure."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from mpc_approx.analysis.profiling import describe_remaining
from mpc_approx.analysis.quality import faults
from mpc_approx.analysis.quality.blame import blame
from mpc_approx.analysis.quality.faults import Fault
from mpc_approx.analysis.quality.layers import Layer, LayerWatch
from mpc_approx.analysis.quality.measures import MAX_KL, Criteria, Metrics
from mpc_approx.analysis.quality.remedies import with_tried_remedy
from mpc_approx.analysis.quality.stages import Run, Stages, Subject
from mpc_approx.circuit.format import Format
from mpc_approx.compiler.program import Under, trace_model
from mpc_approx.compiler.tracing.trace import require_jax_function
from mpc_approx.errors import RangeError, RunError, UsageError, require_choice
from mpc_approx.hijack import Approximated
from mpc_approx.policy.recipes import as_recipe
from mpc_approx.policy.rules import Policy

PLAIN_JAX, EMULATION, SPU = "plain JAX", "fixed point", "SPU"
_REFUSALS = (UsageError, jax.errors.JAXTypeError, jax.errors.JAXIndexError)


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
    layers: list[Layer] = field(default_factory=list)
    replaced: dict[str, int] = field(default_factory=dict)
    remaining: list[str] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    under: str = "prepare"
    # What the stage "exact" is.
    reference: str = "the function on plain JAX"

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class ExtraStages:
    """The stages that run only on request. See `check` for the fields."""

    spu: bool = False
    half: Sequence[str] = ()
    half_blocks: Sequence[str] = ("*",)


def check(
    function: Callable[..., Any],
    weights: Any,
    *inputs: Any,
    policy: Policy | str | None = None,
    under: Under | None = None,
    reference: Callable[..., Any] | None = None,
    spu: bool = False,
    half: Sequence[str] = (),
    half_blocks: Sequence[str] = ("*",),
    logits: bool = False,
    targets: ArrayLike | None = None,
    kind: str | None = None,
    max_kl: float = MAX_KL,
    max_error: float | None = None,
    public: Collection[int] = (),
    ring_bits: int = 64,
    fraction_bits: int = 0,
) -> Check:
    """Checks that `function(weights, *inputs)` is right on SPU. It reveals every value, so use test data.

    Args:
      function, weights, *inputs, public: as for `prepare`. `weights` may be None.
      policy: a `Policy`, a preset, a saved policy's path, or one of the recipes "stock", "tutorial", "puma", "best".
      under: how you will run it, "prepare" or "approximate". The default is "prepare", but a function that
        `approximate()` has wrapped is checked as it is, with its policy.
      reference: gives the right outputs as `reference(*inputs)`. The default is the function itself on plain JAX.
      spu: run on three real parties too, and not only in emulation.
      half: "float16", "bfloat16" or both, for a stage that shows what they alone do on plain JAX.
      half_blocks: globs over the module paths to put in half precision.
      logits: the first output holds logits along its last axis, so judge it by `max_kl`.
      targets: the true next token for each row of logits, for the perplexity; −1 skips a row.
      kind: judge other floats as "values" or as an "embedding". By default their shape and contents decide.
      max_kl: the largest mean KL divergence that passes.
      max_error: the threshold for other floats. The default is 0.02, or 0.045 for an embedding.
      ring_bits, fraction_bits: SPU's number format.
    """
    require_jax_function(function)
    if isinstance(function, Approximated):
        policy, under = policy or function.approximation.policy, under or "approximate"
        function = function.function
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((weights, inputs))):
        raise UsageError("check needs values, and was given only shapes. Pass the weights and some test data.")
    targets = None if targets is None else np.asarray(targets)
    criteria = Criteria(logits or targets is not None, targets, None, max_kl, max_error, kind)
    recipe = as_recipe(policy, Format(ring_bits, fraction_bits))
    subject = Subject(function, weights, inputs, public, under or "prepare", recipe)
    with Examination(subject, ExtraStages(spu, half, half_blocks)) as examination:
        return examination.result(criteria, None if reference is None else reference(*inputs))


class Examination(contextlib.ExitStack):
    """Holds a subject's stages, and SPU's parties if they are needed.

    Attributes:
      runs: by name, each stage after plain JAX. There is none if the program is refused.
      refusal: why it is refused, if it is.
    """

    def __init__(self, subject: Subject, extra: ExtraStages) -> None:
        super().__init__()
        require_choice("way to run", subject.under, ("prepare", "approximate"))
        half, blocks = ([each] if isinstance(each, str) else each for each in (extra.half, extra.half_blocks))
        for dtype in half:
            require_choice("half-precision dtype", dtype, ("float16", "bfloat16"))
        self.subject = subject
        self.runs: dict[str, Run] = {}
        self.refusal: Exception | None = None
        try:
            self._stages = stages = Stages(subject)
            stages.operands(subject.inputs)
        except _REFUSALS as error:
            self.refusal = error
            return
        self.runs = {dtype: stages.half(dtype, blocks) for dtype in half}
        self.runs |= {"approximations": stages.approximated, EMULATION: stages.emulated}
        # Only SPU itself can vouch for an operation that the emulator does not know.
        if extra.spu or stages.emulator.unmodelled:
            self.runs[SPU] = self.enter_context(stages.on_spu())

    def result(self, criteria: Criteria, expected: Any = None, reference: str = "the given reference") -> Check:
        """Compares each stage with `expected`, the outputs of `reference`, or else with plain JAX."""
        subject = self.subject
        names, plain = _named_outputs(subject.plain(subject.inputs))
        exact = plain if expected is None else _like(plain, expected)

        def measure(got: list[np.ndarray]) -> Metrics:
            return criteria.measure(exact, got, names)

        metrics = {"exact": measure(exact)} | ({} if expected is None else {PLAIN_JAX: measure(plain)})
        result = Check(subject.recipe.name, False, metrics, self._bad_arguments(), under=subject.under)
        if expected is not None:
            result = dataclasses.replace(result, reference=reference)
        found = result.faults
        if self.refusal:
            return dataclasses.replace(result, faults=found or [faults.refusal(self.refusal)])

        stages, watch = self._stages, LayerWatch(subject.recipe.settings)
        stages.traced(subject.inputs, watch.exact)
        for name, run in self.runs.items():
            try:
                got = stages.emulated(subject.inputs, watch.emulated) if name == EMULATION else run(subject.inputs)
            except (RunError, UsageError) as error:
                if name != SPU:
                    raise
                found = found or [self._at_unmodelled(faults.refusal(error))]
            else:
                metrics[name] = measure(got)
        found = found or [*watch.misused_fits.values()] or self._diagnose(metrics, exact, measure, reference)
        found += [*stages.missed_patches, *faults.unused_rules(stages.ledger)]
        return dataclasses.replace(
            result,
            ok=not found,
            faults=found,
            layers=watch.layers(stages.program.graph),
            replaced=stages.ledger.counts,
            remaining=describe_remaining(stages.ledger),
        )

    def _bad_arguments(self) -> list[Fault]:
        subject = self.subject
        try:
            model = self._stages.model if self.runs else trace_model(subject.function, subject.weights, subject.inputs)
        except _REFUSALS:
            return []
        return list(faults.non_finite_arguments(model.graph, len(model.weight_nodes), subject.weights, subject.inputs))

    def _diagnose(
        self,
        metrics: dict[str, Metrics],
        exact: list[np.ndarray],
        measure: Callable[[list[np.ndarray]], Metrics],
        reference: str,
    ) -> list[Fault]:
        stages = self._stages
        if all(metrics[name].passes for name in (EMULATION, SPU) if name in metrics):
            return []
        if any(np.isnan(y).any() or (y == np.inf).any() for y in exact):
            what = "The reference itself gives NaN or infinity, which SPU cannot hold."
            return [Fault("nan", "", "", None, what, "Keep divisors and the inputs of roots and logarithms above 0.")]
        if PLAIN_JAX in metrics and not metrics[PLAIN_JAX].passes:
            what = f"Even on plain JAX, with nothing replaced, the output differs from that of {reference}."
            remedy = "The model was not loaded or ported faithfully. Compare its weights and its settings."
            return [Fault("differs-from-reference", "", "", None, what, remedy)]
        if not metrics[EMULATION].passes:
            fault = blame(stages.emulator, stages.operands(self.subject.inputs), measure)
            if not (fault.cause == "rewritten-differs" and stages.emulator.unmodelled):
                return [with_tried_remedy(fault, stages, measure)]
        if stages.emulator.unmodelled:
            what = "The output is wrong, and the emulator does not know what SPU makes of this operation."
            remedy = "Compute it in the clear, or replace it by a fit on the range that you need: see mpc_approx.fit."
        else:
            what = "SPU's output is wrong although its emulation is right."
            remedy = "SPU rounds at random, so run it again if the error is near the threshold, and else report it."
        return [self._at_unmodelled(Fault("unmodelled", "", "", None, what, remedy))]

    def _at_unmodelled(self, fault: Fault) -> Fault:
        """Places a fault that only SPU showed at the first operation that the emulator does not know."""
        node = next(iter(self._stages.emulator.unmodelled), None)
        return dataclasses.replace(fault, layer=node.path, operation=node.kind) if node else fault


def examine_widening(subject: Subject, extra: ExtraStages) -> Examination:
    """For generation and tasks, which take the wide circuits by themselves if the weights need them."""
    examination, recipe = Examination(subject, extra), subject.recipe
    if not isinstance(examination.refusal, RangeError):
        return examination
    wide = dataclasses.replace(recipe, name=f"{recipe.name} with wide circuits", policy=recipe.policy.widened())
    return Examination(dataclasses.replace(subject, recipe=wide), extra)


def _named_outputs(tree: Any) -> tuple[list[str], list[np.ndarray]]:
    pairs = jax.tree_util.tree_leaves_with_path(tree)
    return ["output" + jax.tree_util.keystr(path) for path, _ in pairs], [np.asarray(y) for _, y in pairs]


def _like(plain: list[np.ndarray], expected: Any) -> list[np.ndarray]:
    outputs = [np.asarray(y) for y in jax.tree.leaves(expected)]
    shapes, wanted = ([y.shape for y in each] for each in (outputs, plain))
    if shapes != wanted:
        raise UsageError(f"The reference gives outputs of shapes {shapes}, and the function {wanted}. Make them agree.")
    return outputs
