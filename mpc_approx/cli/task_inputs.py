"""The inputs of a task, which `run`, `check` and `profile` take alike."""

from __future__ import annotations

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any

from mpc_approx.cli import common
from mpc_approx.errors import UsageError

if TYPE_CHECKING:
    from mpc_approx.inference.tasks import Plan
    from mpc_approx.inference.tasks.options import Job
    from mpc_approx.inference.tasks.task import Task
    from mpc_approx.models import Model
    from mpc_approx.support.records import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs of a task")
    group.add_argument(
        "--task",
        help="text-classification, token-classification, fill-mask, question-answering, sentence-embeddings, "
        "text-ranking or image-classification (default: the model's own)",
    )
    group.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="FILE",
        help="a UTF-8 file of inputs, or - for standard input; unlike arguments, it stays out of the process list",
    )
    group.add_argument(
        "--input-format",
        choices=("text", "csv", "tsv", "jsonl", "json"),
        help="default: by the file's suffix, and else text, with an input on each line",
    )
    group.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="NAME",
        help="the column or key to read, twice for pairs (default: text, image, question and context, or query and "
        "document)",
    )
    group.add_argument("--question", metavar="TEXT", help="ask this of every input, which is then a context")
    group.add_argument("--query", metavar="TEXT", help="rank the inputs, which are then documents, for this query")
    group.add_argument(
        "--pad-to",
        type=_lengths,
        metavar="N[,N...]",
        help="the public length in tokens, or several (default: the first of 16, 24, 32, 48, ... that holds them all)",
    )
    group.add_argument(
        "--truncate", dest="truncation", action="store_true", default=None, help="cut inputs that are too long"
    )
    group.add_argument("--batch-size", type=int, metavar="N", help="inputs in one run (default: up to 512 tokens)")


def _lengths(text: str) -> list[int]:
    try:
        return [int(length) for length in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("expected a number of tokens such as 64, or several as in 16,64") from None


def settings(options: argparse.Namespace) -> dict[str, Any]:
    """The pipeline's options that were given."""
    from mpc_approx.inference.tasks.options import Options

    given = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(Options)}
    chosen = {name: value for name, value in given.items() if value is not None}
    return chosen | {"top_k": None} if chosen.get("top_k") == 0 else chosen


def read(task: Task, words: list[str], options: argparse.Namespace) -> list[Record]:
    from mpc_approx.support import records

    fields = task.fields[len(_opening(task, options)) :]
    columns = records.Columns(fields, task.optional_fields)
    if options.column:
        if not len(fields) <= len(options.column) <= len(fields + task.optional_fields):
            raise UsageError(f"Give one --column for each of: {', '.join(fields)}.")
        columns = records.Columns(tuple(options.column))
    found = records.from_arguments(words, columns)
    for path in options.input:
        found += records.read(path, columns, options.input_format, must_have_columns=bool(options.column))
    return found


def _opening(task: Task, options: argparse.Namespace) -> tuple[str, ...]:
    """The first part of every input, if an option gives it."""
    for name in "question", "query":
        if getattr(options, name) is not None and task.fields[0] != name:
            raise UsageError(f"The task {task.name} takes no {name}. Leave --{name} out.")
    return tuple(text for text in (options.question, options.query) if text is not None)


def plan(task: Task, records: list[Record], options: argparse.Namespace, chosen: dict[str, Any]) -> Plan:
    from mpc_approx.inference.tasks import InputError, make_plan

    opening = _opening(task, options)
    try:
        return make_plan(task, [opening + record.parts for record in records], task.read_options(chosen))
    except InputError as error:
        raise UsageError(f"{records[error.index].place}: {error.problem}") from None


def task_to_examine(model: Model, options: argparse.Namespace, *, by_default: bool) -> Task | None:
    """For `check` and `profile`: the task that the options imply, or `by_default` the model's own, if it has one."""
    from mpc_approx.inference.tasks import infer_task, open_task

    is_implied = options.task or options.input or options.question or options.query or options.pad_to
    if is_implied and getattr(options, "text", None):
        raise UsageError("Give a task's inputs or --text, not both.")
    return open_task(options.task, model) if is_implied or (by_default and infer_task(model)) else None


def plan_to_examine(task: Task, words: list[str], options: argparse.Namespace) -> Plan:
    """For `check` and `profile`, which take the first batch: the given inputs, or else made-up ones."""
    from mpc_approx.inference.tasks import make_plan

    records = read(task, words, options)
    if not records:
        return make_plan(task, task.examples(), task.read_options(settings(options)))
    made = plan(task, records, options, settings(options))
    if len(made.batches) > 1:
        common.say(f"This covers the first of {len(made.batches)} batches, of {made.batches[0].job.batch} rows.")
    return made


def job_to_profile(model: Model, options: argparse.Namespace) -> tuple[Task, Job] | None:
    """The first batch of the inputs, or without any a batch of the given size. None if the model has no task."""
    from mpc_approx.analysis.tasks import typical_job

    task = task_to_examine(model, options, by_default=True)
    if task is None:
        if options.prompt:
            raise UsageError(f"{model.name} is for no task, so it is profiled by size. Give --length, and no inputs.")
        return None
    if options.prompt or options.input:
        return task, plan_to_examine(task, options.prompt, options).batches[0].job
    return task, typical_job(task, max(options.pad_to or [options.length]), options.batch_size or options.batch)
