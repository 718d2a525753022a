"""The steps of a task that all three parties take together. Only the client has arrays, and gets results."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.errors import UsageError
from mpc_approx.inference.shared import Announce, Executable, SharedModel, request_kind
from mpc_approx.inference.tasks.catalogue import open_task
from mpc_approx.inference.tasks.options import Job
from mpc_approx.inference.tasks.ranking import TextRanking
from mpc_approx.inference.tasks.task import Arrays, Task, best
from mpc_approx.models import Model

MAX_DOCUMENTS = 1000


@dataclass
class Spent:
    """Bytes sent by all parties, messages sent by the busiest, and the seconds of the runs and of their set-up."""

    bytes: int = 0
    messages: int = 0
    seconds: float = 0
    setup_seconds: float = 0


@dataclass(frozen=True)
class BatchRequest:
    job: Job

    def check(self, model: Model) -> None:
        open_task(self.job.task, model).check(self.job)


@dataclass(frozen=True)
class RankRequest:
    """Scores `documents` pairs in batches of `job`, and reveals only the best `top_k` of them all."""

    job: Job
    documents: int
    top_k: int
    scores: bool

    def check(self, model: Model) -> None:
        if self.job.task != TextRanking.name:
            raise UsageError(f"Only the task {TextRanking.name} ranks documents. Choose a cross-encoder.")
        if not 1 <= self.top_k <= self.documents <= MAX_DOCUMENTS:
            raise UsageError(f"A ranking takes from 1 to {MAX_DOCUMENTS:,} documents. Rank fewer at a time.")
        BatchRequest(self.job).check(model)


@dataclass(frozen=True)
class Party:
    """One party's side of requests for one task."""

    shared: SharedModel
    task: Task
    announce: Announce = lambda _: None
    spent: Spent = dataclasses.field(default_factory=Spent)

    def run_batch(self, job: Job, arrays: Arrays) -> dict[str, np.ndarray]:
        session, executable = self.shared.session, self._set_up_batch(job)
        with self._counting():
            return session.reveal(executable(session.share(arrays)))

    def rank(self, request: RankRequest, arrays_of_batch: Callable[[int], Arrays]) -> dict[str, np.ndarray]:
        session, score = self.shared.session, self._set_up_batch(request.job)
        batches = range(-(-request.documents // request.job.batch))
        order = self._set_up(request, functools.partial(_order, request), [score.result for _ in batches])
        with self._counting():
            return session.reveal(order([score(session.share(arrays_of_batch(number))) for number in batches]))

    def _set_up_batch(self, job: Job) -> Executable:
        return self._set_up(job, functools.partial(self.task.run, job), self.task.shapes(job))

    def _set_up(self, key: Job | RankRequest, function: Callable[..., Any], shapes: Any) -> Executable:
        began = time.perf_counter()
        executable = self.shared.executable(key, function, shapes, announce=self.announce)
        self.shared.wait(executable, announce=self.announce)
        self.spent.setup_seconds += time.perf_counter() - began
        return executable

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        self.announce("Running")
        began, before = time.perf_counter(), self.shared.session.cost
        yield
        self.spent.seconds += time.perf_counter() - began
        cost = self.shared.cost_since(before)
        self.spent.bytes += int(cost.bytes)
        self.spent.messages += int(cost.messages)


def _order(request: RankRequest, weights: object, batches: Sequence[dict[str, Array]]) -> dict[str, Array]:
    logits = jnp.concatenate([batch["logit"] for batch in batches])[: request.documents]
    return best(logits, request.job.changed(top_k=request.top_k, scores=request.scores), softmax=False)


@request_kind("task", BatchRequest)
def _take_part_in_batch(shared: SharedModel, request: BatchRequest) -> None:
    task = open_task(request.job.task, shared.model)
    Party(shared, task).run_batch(request.job, task.shapes(request.job))


@request_kind("rank", RankRequest)
def _take_part_in_ranking(shared: SharedModel, request: RankRequest) -> None:
    task = open_task(request.job.task, shared.model)
    Party(shared, task).rank(request, lambda _: task.shapes(request.job))
