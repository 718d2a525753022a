"""`check` and `profile` for a task, on the function that a pipeline runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from mpc_approx.analysis.profiling import Profile, profile
from mpc_approx.analysis.quality.checking import Check, ExtraStages, examine_widening
from mpc_approx.analysis.quality.measures import MAX_KL, Criteria
from mpc_approx.analysis.quality.stages import Subject
from mpc_approx.circuit.cost import Network
from mpc_approx.circuit.format import Format
from mpc_approx.compiler.program import Under
from mpc_approx.errors import UsageError
from mpc_approx.inference.tasks import Plan
from mpc_approx.inference.tasks.options import Job
from mpc_approx.inference.tasks.task import Task
from mpc_approx.policy.recipes import as_recipe
from mpc_approx.policy.rules import Policy


def check_task(
    plan: Plan,
    *,
    policy: Policy | str | None = None,
    under: Under = "prepare",
    spu: bool = False,
    half: Sequence[str] = ("float16",),
    half_blocks: Sequence[str] = ("*",),
    max_kl: float = MAX_KL,
    max_error: float | None = None,
    ring_bits: int = 64,
    fraction_bits: int = 0,
) -> Check:
    """Judges the plan's first batch by what its results are chosen from. The options are those of `check`.

    That is the distribution over labels, fillings or an answer's ends, a ranker's score, or the pooled embedding.
    """
    if not plan.batches:
        raise UsageError("There is nothing to check. Give at least one input.")
    task, job, arrays = plan.task, plan.batches[0].job, plan.arrays(plan.batches[0])
    criteria = Criteria(task.gives_logits, None, task.counted(arrays), max_kl, max_error, kind="embedding")
    recipe = as_recipe(policy, Format(ring_bits, fraction_bits))
    subject = Subject(functools.partial(task.evaluate, job), task.model.weights, (arrays,), (), under, recipe)
    with examine_widening(subject, ExtraStages(spu, half, half_blocks)) as examination:
        return examination.result(criteria, task.reference(job, arrays), "the PyTorch model")


def typical_job(task: Task, length: int, batch: int) -> Job:
    """What a call with default options would make of inputs of this size. It opens no tokenizer."""
    model = task.model
    return task.job(task.read_options({})).changed(
        batch=batch,
        length=length if model.reads_text else 0,
        has_segments=len(task.fields) == 2 and getattr(model.config, "type_vocab_size", 0) > 1,
    )


def profile_task(
    task: Task,
    job: Job,
    *,
    policy: Policy | str | None = None,
    baseline: Policy | str = "stock",
    under: Under = "prepare",
    network: Network | str | None = None,
    measure: bool = False,
    ring_bits: int = 64,
    fraction_bits: int = 0,
) -> Profile:
    """One batch, up to what is revealed. It reads no weights. The options are those of `profile`."""
    task.check(job)
    return profile(
        functools.partial(task.run, job),
        task.model.shapes,
        task.shapes(job),
        policy=policy,
        baseline=baseline,
        under=under,
        network=network,
        measure=measure,
        ring_bits=ring_bits,
        fraction_bits=fraction_bits,
    )
