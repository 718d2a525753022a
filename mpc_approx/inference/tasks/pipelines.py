"""`pipeline`: a task on a model whose weights are shared once."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpc_approx.errors import UsageError
from mpc_approx.inference.shared import SharedModel
from mpc_approx.inference.tasks.catalogue import TASKS, open_task, require_task
from mpc_approx.inference.tasks.options import Options
from mpc_approx.inference.tasks.plans import Plan, make_plan
from mpc_approx.inference.tasks.protocol import BatchRequest, Party, RankRequest, Spent
from mpc_approx.inference.tasks.ranking import TextRanking
from mpc_approx.inference.tasks.task import Revealed, Task
from mpc_approx.models import Model, load
from mpc_approx.policy.rules import Policy
from mpc_approx.runtime.session import Session

# Called with what is being done, the inputs done, and the inputs in all.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Outcome:
    """A result of JSON values for each input, their tokens without padding, and what the call cost."""

    results: list[Any]
    tokens: int
    bytes: int
    messages: int
    seconds: float
    setup_seconds: float


def pipeline(
    task: str | None = None,
    model: str | Path | Model | SharedModel | None = None,
    *,
    revision: str | None = None,
    policy: Policy | str | None = None,
    session: Session | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Pipeline:
    """A callable that runs a task on three SPU parties, with the inputs and the weights secret.

        with mpc_approx.pipeline(model="distilbert/distilbert-base-uncased-finetuned-sst-2-english") as classify:
            classify(["A warm film.", "Dull."])  # [{"label": "POSITIVE"}, {"label": "NEGATIVE"}]

    Args:
      task: text-classification, token-classification, fill-mask, question-answering, sentence-embeddings,
        text-ranking or image-classification. By default, the one that the model's class is for.
      model: a hub name, a folder, what `mpc_approx.load` returned, or a model that is shared already.
      revision: as for `mpc_approx.load`.
      policy: a `Policy` or a preset's name.
      session: where to run, if not on three parties on this machine. The caller closes it.
      progress: called with the current stage, the inputs done and the inputs in all.
      **options: defaults for each call. `Options` lists them.
    """
    if model is None:
        raise UsageError(f"Name a model, as in pipeline(model='dslim/bert-base-NER'), for one of: {', '.join(TASKS)}.")
    if task is not None:
        require_task(task)
    if isinstance(model, SharedModel):
        if (revision, policy, session) != (None, None, None):
            raise UsageError("A shared model has its own revision, policy and session. Leave these out.")
        return Pipeline(open_task(task, model.model), model, options, progress, owns_model=False)
    if isinstance(model, Model) and revision:
        raise UsageError("This model is loaded already. Pass the revision to mpc_approx.load.")
    chosen = open_task(task, model if isinstance(model, Model) else load(model, revision=revision))
    chosen.read_options(options)  # Refuses before any party is started.
    shared = SharedModel(chosen.model, policy=policy, session=session)
    return Pipeline(chosen, shared, options, progress, owns_model=True)


class Pipeline:
    """What `pipeline` returns. Threads may share it, and take turns batch by batch."""

    def __init__(
        self,
        task: Task,
        shared: SharedModel,
        defaults: Mapping[str, Any],
        progress: Progress | None,
        *,
        owns_model: bool,
    ) -> None:
        task.read_options(defaults)
        self.task, self.shared, self.model = task, shared, task.model
        self._defaults, self._progress, self._owns_model = dict(defaults), progress or (lambda *_: None), owns_model

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if self._owns_model:
            self.shared.__exit__(error, *details)

    def close(self) -> None:
        if self._owns_model:
            self.shared.close()

    def serve(self) -> int:
        """For the owner and the helper: takes part in each request until the client leaves. Returns how many."""
        return self.shared.serve()

    def __call__(self, inputs: Any = None, /, **options: Any) -> Any:
        """The result of one input or of a list, in transformers' shapes. Parts may be named: question=, context=."""
        names = self.task.fields + self.task.optional_fields
        named = {name: options.pop(name) for name in names if name in options}
        if (inputs is None) == (not named):
            raise UsageError(f"Give an input, a list of inputs, or else {'= and '.join(self.task.fields)}=.")
        if named:
            inputs = _from_keywords(named)
        is_single = self._is_single(inputs)
        plan = self.plan([inputs] if is_single else inputs, **options)
        return self.task.shaped(self._outcome(plan).results, plan.options, is_single=is_single)

    def run(self, inputs: Iterable[Any], **options: Any) -> Outcome:
        """One result for each input, whatever their number, and the cost."""
        return self._outcome(self.plan(inputs, **options))

    def plan(self, inputs: Iterable[Any], **options: Any) -> Plan:
        """Checks and tokenizes all inputs, and tells no other party."""
        if not _is_collection(inputs):
            raise UsageError("Give a list of inputs, even for one.")
        return make_plan(self.task, inputs, self._options(options))

    def stream(self, plan: Plan, spent: Spent | None = None) -> Iterator[tuple[int, Any]]:
        """Each input's index and result, as soon as its batch is done. Shorter buckets come first."""
        done, total = 0, len(plan.rows)
        party = Party(self.shared, self.task, lambda stage: self._progress(stage, done, total), spent or Spent())
        parts: dict[int, list[Revealed]] = collections.defaultdict(list)
        for batch in plan.batches:
            arrays = plan.arrays(batch)
            with self.shared.request("task", BatchRequest(batch.job)):
                revealed = party.run_batch(batch.job, arrays)
            for place, (index, _) in enumerate(batch.entries):
                parts[index].append({name: values[place] for name, values in revealed.items()})
                if len(parts[index]) == len(plan.rows[index]):
                    done += 1
                    yield index, self.task.result(plan.rows[index], parts.pop(index), plan.options)
        self._progress("Running", total, total)

    def rank(
        self, query: str, documents: Iterable[str], *, top_k: int | None = None, scores: bool = False, **options: Any
    ) -> list[dict[str, Any]]:
        """The best documents first, each as {"corpus_id": its index}. Only that order is revealed, unless `scores`."""
        task = self.task
        if not isinstance(task, TextRanking):
            raise UsageError(f"Only the task {TextRanking.name} ranks documents. Choose a cross-encoder.")
        if not _is_collection(documents):
            raise UsageError("Give a list of documents, even for one.")
        asked = Options.of({"top_k": top_k, "scores": scores}, task.name, ("top_k", "scores"))
        padding = self._options(options)
        if len(padding.pad_to) > 1:
            raise UsageError("A ranking pads all pairs alike. Give one length as pad_to.")
        plan = make_plan(task, [(query, document) for document in documents], padding)
        count = len(plan.rows)
        if not count:
            return []
        request = RankRequest(plan.batches[0].job, count, min(asked.top_k or count, count), asked.scores)
        request.check(self.model)
        party = Party(self.shared, task, lambda stage: self._progress(stage, 0, count))
        with self.shared.request("rank", request):
            revealed = party.rank(request, lambda number: plan.arrays(plan.batches[number]))
        ranked: list[dict[str, Any]] = [{"corpus_id": index} for index in revealed["indices"].tolist()]
        for entry, logit in zip(ranked, revealed.get("scores", ()), strict=False):
            entry["score"] = task.score(logit)
        return ranked

    def _options(self, given: Mapping[str, Any]) -> Options:
        return self.task.read_options(self._defaults | dict(given))

    def _is_single(self, inputs: Any) -> bool:
        """A task on pairs takes two bare strings as one pair."""
        if len(self.task.fields) == 2 and isinstance(inputs, list | tuple) and len(inputs) == 2:
            return all(isinstance(part, str) for part in inputs)
        return not _is_collection(inputs)

    def _outcome(self, plan: Plan) -> Outcome:
        spent = Spent()
        results = dict(self.stream(plan, spent))
        return Outcome([results[index] for index in sorted(results)], plan.tokens, **dataclasses.asdict(spent))


def _is_collection(inputs: object) -> bool:
    return isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Mapping)


def _from_keywords(named: dict[str, Any]) -> Any:
    """Lists go side by side, and a single value stands beside each of their items."""
    columns = {name: list(value) for name, value in named.items() if _is_collection(value)}
    if not columns:
        return named
    if len(set(map(len, columns.values()))) > 1:
        raise UsageError(f"The lists {' and '.join(columns)} differ in length. Give as many of each.")
    return [named | dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
