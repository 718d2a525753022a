"""The tasks by name, and which of them a model is for."""

from __future__ import annotations

from mpc_approx.errors import UsageError, require_choice
from mpc_approx.inference.tasks.answers import QuestionAnswering
from mpc_approx.inference.tasks.classification import ImageClassification, TextClassification
from mpc_approx.inference.tasks.embeddings import SentenceEmbeddings
from mpc_approx.inference.tasks.entities import TokenClassification
from mpc_approx.inference.tasks.masks import FillMask
from mpc_approx.inference.tasks.ranking import TextRanking
from mpc_approx.inference.tasks.task import Task
from mpc_approx.models import Model

_CLASSES: tuple[type[Task], ...] = (
    TextClassification,
    TokenClassification,
    FillMask,
    QuestionAnswering,
    SentenceEmbeddings,
    TextRanking,
    ImageClassification,
)
TASKS = tuple(each.name for each in _CLASSES)
_BY_NAME = {name: each for each in _CLASSES for name in (each.name, *each.aliases)}


def require_task(name: object) -> None:
    if not (isinstance(name, str) and name in _BY_NAME):
        require_choice("task", name, TASKS)


def infer_task(model: Model) -> str | None:
    """The task of the model's class, if it has one. A classifier with one output ranks, unless it is a regression."""
    if TextRanking.suits(model) and model.config.problem_type != "regression":
        return TextRanking.name
    return next((each.name for each in _CLASSES if each.suits(model)), None)


def open_task(name: str | None, model: Model) -> Task:
    """The task of this name or alias, or without a name the model's own."""
    if name is not None:
        require_task(name)
        if _BY_NAME[name].suits(model):
            return _BY_NAME[name](model)
    own, architecture = infer_task(model), model.config.architectures[0]
    if own is None:
        remedy = "Use `generate` for it." if model.generates else "Run it as a function with mpc_approx.prepare."
        raise UsageError(f"{model.name} is a {architecture}, which is for none of the tasks. {remedy}")
    if name is not None:
        raise UsageError(f"{model.name} is a {architecture}, for {own} and not {name}. Leave the task out.")
    return _BY_NAME[own](model)
