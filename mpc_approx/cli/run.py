"""Classify, tag, fill masks, answer questions, embed or rank on three SPU parties, with inputs and weights secret.

The task follows from the model. Inputs come from the arguments, from --input, or else from standard input.
Only the result is revealed: ask for more with --scores and --top-k. Examples:

  mpc-approx run --model distilbert/distilbert-base-uncased-finetuned-sst-2-english "A warm film." "Dull."
  mpc-approx run --model sentence-transformers/all-MiniLM-L6-v2 --input notes.csv --column body -o vectors.jsonl
  mpc-approx run --cluster cluster.toml --key client.key --input reviews.txt --pad-to 64
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpc_approx.cli import common, party, task_inputs
from mpc_approx.errors import UsageError

if TYPE_CHECKING:
    from mpc_approx.inference.shared import SharedModel
    from mpc_approx.inference.tasks.pipelines import Progress
    from mpc_approx.inference.tasks.protocol import Spent
    from mpc_approx.models import Model
    from mpc_approx.reports.results import ResultWriter
    from mpc_approx.runtime.cluster import Cluster

_FORMAT_OF_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt", nargs="*", metavar="INPUT", help="texts or images' paths; for a task on pairs, two at a time"
    )
    parser.add_argument("--model", help="a hub name or a folder")
    parser.add_argument("--revision", help="the model's branch, tag or commit on the hub")
    parser.add_argument("--policy", help="fast, default, precise, or a saved policy")
    party.add_cluster(parser)
    task_inputs.add_arguments(parser)

    group = parser.add_argument_group("results")
    group.add_argument("--scores", action="store_true", default=None, help="reveal scores too")
    group.add_argument("--top-k", type=int, metavar="K", help="reveal the K best results, or with 0 all")
    group.add_argument(
        "--aggregation-strategy", choices=("none", "simple", "first"), help="join tokens into entities (default: none)"
    )
    group.add_argument("--max-answer-len", type=int, metavar="N", help="the most tokens in an answer (default: 15)")
    group.add_argument("--handle-impossible-answer", action="store_true", default=None, help="allow the empty answer")
    group.add_argument("--pooling", help="of embeddings, if not the checkpoint's: mean, cls, max, lasttoken, ...")
    group.add_argument(
        "--normalize", action=argparse.BooleanOptionalAction, help="scale embeddings to length 1, or do not"
    )
    group.add_argument("-o", "--output", metavar="FILE", help="write the results here, and not to standard output")
    group.add_argument("--overwrite", action="store_true", help="replace that file, once all results are there")
    group.add_argument(
        "--format", choices=("table", "jsonl", "csv"), help="default: by the output's suffix, and else a table"
    )
    group.add_argument("--json", dest="format", action="store_const", const="jsonl", help="the same as --format jsonl")
    group.add_argument("--quiet", action="store_true", help="show no progress")


def run(options: argparse.Namespace) -> None:
    _check_options(options)
    from mpc_approx.inference.tasks import open_task, pipeline
    from mpc_approx.inference.tasks.protocol import Spent
    from mpc_approx.runtime.cluster import Cluster

    cluster = Cluster.load(options.cluster) if options.cluster else None
    task = open_task(options.task, _load(cluster, options))
    settings = task_inputs.settings(options)
    # With one query, the result is the documents' order. These two then apply to that, and not to each pair.
    ranks = options.query is not None
    ranking = {name: settings.pop(name) for name in ("top_k", "scores") if ranks and name in settings}
    records = task_inputs.read(task, options.prompt, options)
    plan = task_inputs.plan(task, records, options, settings)

    columns = ["rank", *(["score"] if options.scores else [])] if ranks else task.columns(plan.options)
    # A table would fold a vector over many lines.
    default = "table" if task.gives_logits and not options.output else "jsonl"
    format = options.format or _FORMAT_OF_SUFFIX.get(Path(options.output or "").suffix.lower(), default)
    spent = Spent()
    with (
        _writer(options.output, format, [record.cells for record in records], columns) as writer,
        _progress(options, format) as progress,
        _shared(task.model, cluster, options, progress) as shared,
    ):
        pipe = pipeline(task.name, shared, progress=progress)
        if ranks:
            documents = [record.parts[0] for record in records]
            for rank, entry in enumerate(pipe.rank(options.query, documents, **ranking, **settings), 1):
                writer.write(entry.pop("corpus_id"), {"rank": rank, **entry})
        else:
            for index, result in pipe.stream(plan, spent):
                writer.add(index, result)
    if not (options.quiet or ranks):
        _report(spent, {batch.job.length for batch in plan.batches})


def _check_options(options: argparse.Namespace) -> None:
    from mpc_approx.reports import results

    if options.cluster and (options.model or options.revision or options.policy):
        raise UsageError("The cluster file names the model, its revision and the policy. Leave those options out.")
    if not (options.cluster or options.model):
        raise UsageError("Name a model with --model, such as dslim/bert-base-NER, or a cluster file with --cluster.")
    if not (options.prompt or options.input):
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("There are no inputs. Give them as arguments, with --input FILE, or on standard input.")
        options.input = ["-"]
    if options.output:
        results.require_free(options.output, overwrite=options.overwrite, inputs=[*options.input, *options.prompt])


def _load(cluster: Cluster | None, options: argparse.Namespace) -> Model:
    from mpc_approx import models
    from mpc_approx.party import load_model

    return load_model(cluster, "client") if cluster else models.load(options.model, revision=options.revision)


def _shared(
    model: Model, cluster: Cluster | None, options: argparse.Namespace, progress: Progress
) -> contextlib.AbstractContextManager[SharedModel]:
    from mpc_approx.inference.shared import SharedModel
    from mpc_approx.party import join_model
    from mpc_approx.policy.recipes import read_policy

    if cluster is None:
        return SharedModel(model, policy=read_policy(options.policy or "default"))
    progress("Waiting for the other parties", 0, 0)
    return join_model(cluster, "client", model, key=options.key)


@contextlib.contextmanager
def _writer(path: str | None, format: str, inputs: list[dict[str, Any]], columns: list[str]) -> Iterator[ResultWriter]:
    from mpc_approx.reports import results

    with results.draft_of(path) if path else contextlib.nullcontext(sys.stdout) as out:
        writer = results.ResultWriter(out, format, inputs, columns)
        try:
            with writer:
                yield writer
        except BaseException:
            if path and writer.written:
                common.say(f"The results of {writer.written} of {len(inputs)} inputs are in {os.fspath(out.name)}")
            raise


@contextlib.contextmanager
def _progress(options: argparse.Namespace, format: str) -> Iterator[Progress]:
    """A bar on a terminal, unless results are printed there as they come."""
    would_garble = format != "table" and not options.output and sys.stdout.isatty()
    has_bar = sys.stderr.isatty() and not would_garble
    with common.progress(options.quiet, bar=has_bar) as show:

        def as_line(stage: str, done: int, total: int) -> None:
            show(f"{stage}, with {done} of {total} inputs done" if done else stage, 0, total)

        yield show if has_bar else as_line


def _report(spent: Spent, lengths: set[int]) -> None:
    from mpc_approx.reports import tables

    if any(lengths):
        common.say(f"Inputs were padded to {' or '.join(map(str, sorted(lengths)))} tokens, which all parties know.")
    traffic = f"{tables.size(spent.bytes)} sent by all parties, {spent.messages:,} messages"
    common.say(f"{traffic}, {spent.seconds:.1f} seconds, after {spent.setup_seconds:.1f} seconds of set-up")
