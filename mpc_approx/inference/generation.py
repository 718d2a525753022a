"""Private text generation: the weights are shared once, and serve any number of prompts."""

from __future__ import annotations

import dataclasses
import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import psutil

from mpc_approx import DEFAULT_MODEL
from mpc_approx.circuit.cost import Cost
from mpc_approx.compiler.prepare import Prepared, prepare
from mpc_approx.errors import RunError, UsageError
from mpc_approx.inference.decoding import Decoder, Job, end_tokens
from mpc_approx.models import Model, load
from mpc_approx.policy.rules import Policy, as_policy
from mpc_approx.runtime import memory
from mpc_approx.runtime.compilation import Compilation
from mpc_approx.runtime.session import Session, Shared
from mpc_approx.support import files, versions

# Called with what is being done, the tokens made, and the tokens asked for.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Generation:
    """The continuation, without the prompt. For a list of prompts, `text` and `token_ids` have an entry for each."""

    text: Any
    token_ids: list[Any]
    bytes: int
    messages: int
    seconds: float
    setup_seconds: float


@dataclass(frozen=True)
class Request:
    """A checked request. All but `job` is the client's secret."""

    job: Job
    ids: np.ndarray
    mask: np.ndarray
    temperature: float = 0.0
    seed: int | None = None
    prompts: Sequence[str] = ()


def make_request(
    model: Model,
    prompts: str | Sequence[str],
    tokens: int = 10,
    *,
    temperature: float = 0.0,
    top_k: int = 0,
    seed: int | None = None,
    pad_to: int = 0,
    streamed: bool = False,
    stop_early: bool = False,
) -> Request:
    if not 0 <= temperature <= 100 or (seed is not None and seed < 0):
        raise UsageError("temperature must be from 0, which is greedy, to 100, and a seed must not be negative.")
    if top_k and not temperature:
        raise UsageError("top_k has no effect on greedy decoding. Give a temperature too, such as 1.")
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    Job(len(prompts), 1, 1).check(model)
    rows = [model.encode(prompt) for prompt in prompts]
    longest = max(map(len, rows))
    if pad_to and pad_to < longest:
        raise UsageError(
            f"The prompt has {longest} tokens, more than pad_to={pad_to}. Raise that, or shorten the prompt."
        )
    padded = bool(pad_to) or len(rows) > 1  # Equal lengths in a batch would be news too.
    job = Job(len(rows), pad_to or longest, tokens, padded, temperature > 0, top_k, streamed or stop_early, stop_early)
    job.check(model)
    side = -1 if model.config.is_encoder_decoder else 1
    ids, mask = (
        np.array([np.pad(fill(row), (job.length - len(row), 0)[::side]) for row in rows])
        for fill in (np.array, np.ones_like)
    )
    return Request(job, ids, mask, temperature, seed, prompts)


def generate(
    prompt: str | Sequence[str],
    tokens: int = 10,
    *,
    model: str | Model = DEFAULT_MODEL,
    dtype: str = "float32",
    policy: Policy | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Generation:
    """Continues a prompt on three SPU parties. `options` are those of `Generator.generate`."""
    with Generator(model, dtype=dtype, policy=policy, progress=progress) as generator:
        return generator.generate(prompt, tokens, **options)


@dataclass(frozen=True)
class _Program:
    compiled: Compilation
    weights: dict[str, Shared]


class Generator:
    """Holds a model's shared weights between prompts.

    Args:
      model: a hub name, a folder, or what `mpc_approx.load` returned.
      dtype: the dtype of the model's blocks. SPU computes them all alike.
      policy: a `Policy` or a preset's name.
      session: where to run, if not on three parties on this machine. The caller closes it.
      progress: called with the current stage, the tokens made and the tokens asked for.
    """

    def __init__(
        self,
        model: str | Model = DEFAULT_MODEL,
        *,
        dtype: str = "float32",
        policy: Policy | str | None = None,
        session: Session | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.policy, self._progress = as_policy(policy), progress or (lambda *_: None)
        self.model = model if isinstance(model, Model) else load(model, dtype=dtype)
        self.session, self._owns_session = session or Session(), session is None
        self._shared: dict[str, Shared] = {}
        self._programs: dict[Job, list[_Program]] = {}

    def __enter__(self) -> Generator:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if not error:
            self.close()
        elif self._owns_session:
            self.session.abort()

    def close(self) -> None:
        if self._owns_session:
            self.session.close()
        elif self.session.roles == ("client",):
            self.session.exchange(None)  # Tells the others that no more prompts come.

    def generate(
        self,
        prompt: str | Sequence[str],
        tokens: int = 10,
        *,
        stream: Callable[[Any], None] | None = None,
        **options: Any,
    ) -> Generation:
        """Continues one prompt, or a batch of them.

        Args:
          prompt: a text, or a list of texts of any lengths.
          tokens: how many tokens to make. A text that ends sooner is cut there, but the work goes on.
          stream: called with the text so far after each token.
          **options:
            temperature: 0 is greedy. Above it, tokens are sampled with randomness that stays the client's secret.
            top_k: sample among only this many tokens.
            seed: makes sampling repeatable.
            pad_to: pads prompts to this many tokens, so that their true lengths stay secret.
            stop_early: stop once every text has ended, which tells the other parties when that was.
        """
        request = make_request(self.model, prompt, tokens, streamed=stream is not None, **options)
        self.session.exchange(dataclasses.asdict(request.job))

        def read(columns: list[np.ndarray]) -> tuple[Any, list[Any]]:
            ends, rows = end_tokens(self.model), np.stack(columns, 1).tolist()
            rows = [row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)] for row in rows]
            texts = [
                self.model.continuation(start, [token for token in row if token not in ends])
                for start, row in zip(request.prompts, rows, strict=True)
            ]
            return (texts[0], rows[0]) if isinstance(prompt, str) else (texts, rows)

        columns, cost, seconds, setup_seconds = self._run(
            request, stream and (lambda columns: stream(read(columns)[0]))
        )
        return Generation(*read(columns), int(cost.bytes), int(cost.messages), seconds, setup_seconds)

    def serve(self) -> int:
        """For the owner and the helper: takes part in each job until the client leaves. Returns how many."""
        served = 0
        while (message := self.session.exchange(None)["client"]) is not None:
            job = files.validate(Job, message, "The client's request")
            job.check(self.model)
            blank = np.ones((job.batch, job.length), np.int32)
            self._run(Request(job, blank, blank), None)
            served += 1
        return served

    def agree_on_setup(self) -> None:
        """Makes sure that all parties have the same versions, model shape and policy."""
        from mpc_approx import __version__

        facts = {f"the version of {name}": versions.installed(name) for name in ("spu", "jax", "flax", "transformers")}
        facts |= {f"the model's {key}": value for key, value in self.model.description.items()}
        policy = hashlib.sha256(self.policy.to_json().encode()).hexdigest()[:12]
        self._agree({"the version of mpc-approx": __version__, "the policy": policy, **facts})

    def _agree(self, facts: dict[str, Any]) -> None:
        said = self.session.exchange(facts)
        differences = [
            f"{fact} ({', '.join(f'{role}: {theirs.get(fact)!r}' for role, theirs in said.items())})"
            for fact in dict.fromkeys(key for theirs in said.values() for key in theirs)
            if any(theirs.get(fact) != said["owner"].get(fact) for theirs in said.values())
        ]
        if differences:
            self.session.close()  # In good order, so that every party gets to say why.
            raise RunError(f"The parties disagree on {'; and on '.join(differences)}. Make these the same everywhere.")

    def _run(
        self, request: Request, on_token: Callable[[list[np.ndarray]], None] | None
    ) -> tuple[list[np.ndarray], Cost, float, float]:
        job, session, decoder = request.job, self.session, Decoder(self.model, request.job)
        began = time.perf_counter()
        shape = dataclasses.replace(job, streamed=False, stop_early=False)
        if shape not in self._programs:
            self._programs[shape] = self._set_up(decoder)
        first, *later = self._programs[shape]
        started, before = time.perf_counter(), session.cost

        random, lengths = np.random.default_rng(request.seed), request.mask.sum(1)
        made, columns = [], []
        for count in range(job.tokens):
            self._progress("Generating", count, job.tokens)
            noise = session.share(decoder.noise(request.temperature, random))
            if not count:
                prompt = session.share((request.ids, request.mask if job.padded else None))
                state = session.run(first.compiled, first.weights, *prompt, noise)
            else:
                place = session.share(decoder.place(lengths, count), public=not decoder.hides_places)
                state = session.run(later[0].compiled, later[0].weights, state, place, noise)
            made.append(state["token"])
            if job.streamed:
                columns.append(session.reveal(made[-1]))
                if on_token:
                    on_token(columns)
                ended = columns[-1] is not None and bool(np.isin(columns[-1], end_tokens(self.model)).all())
                if job.stop_early and session.exchange(ended)["client"]:
                    break
        columns = columns or session.reveal(made)
        seconds = time.perf_counter() - started
        self._progress("Generating", job.tokens, job.tokens)

        cost = Cost(session.cost.bytes - before.bytes, session.cost.messages - before.messages)
        if len(session.roles) == 1:
            costs = [Cost(*each) for each in session.exchange(dataclasses.astuple(cost)).values()]
            cost = Cost(sum(each.bytes for each in costs), max(each.messages for each in costs))
        return columns, cost, seconds, started - began

    def _set_up(self, decoder: Decoder) -> list[_Program]:
        """Shares the weights that are not shared yet, and compiles while the parties do that."""
        job, model, session = decoder.job, self.model, self.session
        self._progress("Tracing the model", 0, job.tokens)
        self._require_memory(None)
        session.expect(model.parameters)
        ids, noise = np.zeros((job.batch, job.length), np.int32), decoder.noise(0, np.random.default_rng(0))
        inputs = ids, ids if job.padded else None, noise
        prepared = [prepare(decoder.first, model.shapes, *inputs, policy=self.policy)]
        self._require_memory(prepared[0])
        compiled = [session.compile(prepared[0].run, prepared[0].plan.shared, *inputs)]
        self._progress("Sharing the weights", 0, job.tokens)
        self._share(prepared[0])

        if job.tokens > 1:
            state, public = prepared[0].result, not decoder.hides_places
            place = decoder.place(np.ones(job.batch, np.int32), 1)
            prepared.append(
                prepare(decoder.step, model.shapes, state, place, noise, policy=self.policy, public=[1] * public)
            )
            handles = tuple(Shared("", x.shape, x.dtype, public) for x in place)
            compiled.append(session.compile(prepared[1].run, prepared[1].plan.shared, state, handles, noise))
            self._share(prepared[1])
        self._progress("Compiling", 0, job.tokens)
        self._agree({"the program": [each.digest[:12] for each in compiled]})
        self._progress("Sharing the weights", 0, job.tokens)
        session.wait()
        return [
            _Program(code, {name: self._shared[name] for name in each.plan.shared})
            for code, each in zip(compiled, prepared, strict=True)
        ]

    def _share(self, prepared: Prepared) -> None:
        new = {name: node for name, node in prepared.plan.shared.items() if name not in self._shared}
        if "owner" in self.session.roles and new:
            arrays: Any = (array for _, array in prepared.plan.derive(self.model.weights, new))
        else:
            arrays = (jax.ShapeDtypeStruct(node.shape, node.dtype) for node in new.values())
        self._shared.update(zip(new, self.session.share_each(arrays, "owner"), strict=True))

    def _require_memory(self, prepared: Prepared | None) -> None:
        session, graph = self.session, prepared.plan.graph if prepared else None
        held = psutil.Process(session.process.pid).memory_info().rss
        memory.require(memory.needed(self.model.parameters, graph, session.settings, len(session.roles)), held)
