"""A call's inputs, checked and laid out in batches. It takes no session, so bad input disturbs no other party."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpc_approx.errors import UsageError
from mpc_approx.inference.tasks.options import Job, Options
from mpc_approx.inference.tasks.task import Row, Task, TextTask

_SHORTEST_LENGTH = 16
# A batch shares its messages among its rows. At these sizes BERT's working arrays take about 1 GiB.
_TOKENS_PER_BATCH, _MOST_ROWS, _IMAGES_PER_BATCH = 512, 64, 2


class InputError(UsageError):
    """One input is bad. The message never quotes it."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index, self.problem = index, problem

    def __str__(self) -> str:
        return f"Input {self.index + 1}: {self.problem}"


class Entry(NamedTuple):
    # Of the input that the row belongs to.
    input: int
    row: Row


class Batch(NamedTuple):
    job: Job
    # There may be fewer than the job's batch size.
    entries: list[Entry]


@dataclass(frozen=True)
class Plan:
    task: Task
    options: Options
    # For each input.
    rows: list[list[Row]]
    batches: list[Batch]

    @property
    def tokens(self) -> int:
        """Without the padding."""
        return sum(rows[0].length for rows in self.rows)

    def arrays(self, batch: Batch) -> dict[str, np.ndarray]:
        """A short batch repeats its last row, which reveals nothing new, and needs no program of its own."""
        rows = [entry.row for entry in batch.entries]
        return self.task.arrays(batch.job, rows + rows[-1:] * (batch.job.batch - len(rows)))


def make_plan(task: Task, inputs: Iterable[Any], options: Options) -> Plan:
    job = task.job(options)
    if isinstance(task, TextTask):
        for length in options.pad_to:
            task.model.require_length(length)
        _ = task.max_length  # Opens the tokenizer, whose faults are no input's.
    rows = []
    for index, given in enumerate(inputs):
        try:
            rows.append(task.rows(given, options))
        except UsageError as error:
            raise InputError(index, str(error)) from None

    entries = [Entry(index, row) for index, own in enumerate(rows) for row in own]
    job = job.changed(has_segments=any("token_type_ids" in entry.row.per_token for entry in entries))
    lengths = options.pad_to or (_default_length(task, entries, options),)
    by_length: dict[int, list[Entry]] = {length: [] for length in lengths}
    for entry in entries:
        by_length[next(length for length in lengths if length >= entry.row.length)].append(entry)
    batches = [
        batch
        for length, members in by_length.items()
        if members
        for batch in _batches(job.changed(length=length), members, options)
    ]
    for each in {batch.job for batch in batches}:
        task.check(each)
    return Plan(task, options, rows, batches)


def _default_length(task: Task, entries: list[Entry], options: Options) -> int:
    """One for the whole call: the first of 16, 24, 32, 48, 64, ... that holds its longest input."""
    if not isinstance(task, TextTask):
        return 0
    longest = max([_SHORTEST_LENGTH, *(entry.row.length for entry in entries)])
    length = _power_of_two(longest)
    if longest <= length * 3 // 4 and not options.pad_batch:
        length = length * 3 // 4
    return min(length, task.max_length)


def _batches(job: Job, entries: list[Entry], options: Options) -> Iterator[Batch]:
    """All of one size: the least that needs no more batches than the largest would, which leaves few rows idle."""
    by_default = int(np.clip(_TOKENS_PER_BATCH // job.length, 1, _MOST_ROWS)) if job.length else _IMAGES_PER_BATCH
    most = options.batch_size or by_default
    size = math.ceil(len(entries) / math.ceil(len(entries) / most))
    if options.pad_batch:
        size = min(_power_of_two(size), most)
    for start in range(0, len(entries), size):
        yield Batch(job.changed(batch=size), entries[start : start + size])


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
