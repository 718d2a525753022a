"""The jobs that take one pass of a model: labels, entities, masks, answers, embeddings and rankings.

A `Task` turns inputs into rows, says what SPU computes and reveals of a batch, and words the results. A `Plan` holds a
call's checked rows in batches, and a `Pipeline` runs it on shared weights.
"""

from mpc_approx.inference.tasks.catalogue import TASKS, infer_task, open_task
from mpc_approx.inference.tasks.pipelines import Outcome, Pipeline, pipeline
from mpc_approx.inference.tasks.plans import InputError, Plan, make_plan

__all__ = ["TASKS", "InputError", "Outcome", "Pipeline", "Plan", "infer_task", "make_plan", "open_task", "pipeline"]
