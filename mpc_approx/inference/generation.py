"""Private text generation: the weights are shared once, and serve any number of prompts."""

from __future__ import annotations

import dataclasses
import hashlib
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpc_approx import DEFAULT_MODEL
from mpc_approx.circuit.cost import Cost
from mpc_approx.inference.decoding import Decoder
from mpc_approx.inference.programs import Executables, SharedModel
from mpc_approx.inference.request import Job, Request, make_request
from mpc_approx.models import Model, Prompt, load
from mpc_approx.policy.rules import Policy, as_policy
from mpc_approx.runtime.session import Session
from mpc_approx.support import files, versions

# Called with what is being done, the tokens made, and the tokens asked for.
Progress = Callable[[str, int, int], None]
# Called with the text so far, or for a list of prompts with the texts.
Stream = Callable[[Any], None]


@dataclass(frozen=True)
class Generation:
    """The continuation, without the prompt. For a list of prompts, `text` and `token_ids` have an entry for each."""

    text: str | list[str]
    token_ids: list[int] | list[list[int]]
    bytes: int
    messages: int
    seconds: float
    setup_seconds: float


class _Continuation(NamedTuple):
    text: str | list[str]
    token_ids: list[int] | list[list[int]]


class _Outcome(NamedTuple):
    # For each step, every prompt's new token. Only the client has them.
    steps: list[np.ndarray]
    cost: Cost
    seconds: float
    setup_seconds: float


def generate(
    prompt: Prompt | Sequence[Prompt],
    tokens: int = 10,
    *,
    model: str | Path | Model = DEFAULT_MODEL,
    revision: str | None = None,
    dtype: str = "float32",
    policy: Policy | str | None = None,
    progress: Progress | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    pad_to: int = 0,
    stream: Stream | None = None,
    stop_early: bool = False,
    ignore: Collection[str] = (),
) -> Generation:
    """Continues a prompt on three SPU parties. The options are those of `Generator` and of its `generate`."""
    with Generator(model, revision=revision, dtype=dtype, policy=policy, progress=progress) as generator:
        return generator.generate(
            prompt,
            tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            pad_to=pad_to,
            stream=stream,
            stop_early=stop_early,
            ignore=ignore,
        )


class Generator:
    """Holds a model's shared weights between prompts.

    Args:
      model: a hub name, a folder, or what `mpc_approx.load` returned.
      revision, dtype: as for `mpc_approx.load`.
      policy: a `Policy` or a preset's name.
      session: where to run, if not on three parties on this machine. The caller closes it.
      progress: called with the current stage, the tokens made and the tokens asked for.
    """

    def __init__(
        self,
        model: str | Path | Model = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        dtype: str = "float32",
        policy: Policy | str | None = None,
        session: Session | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.policy, self._progress = as_policy(policy), progress or (lambda *_: None)
        self.model = model if isinstance(model, Model) else load(model, dtype=dtype, revision=revision)
        self.session, self._owns_session = session or Session(), session is None
        self._shared_model = SharedModel(self.model, self.policy, self.session)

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
        prompt: Prompt | Sequence[Prompt],
        tokens: int = 10,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        pad_to: int = 0,
        stream: Stream | None = None,
        stop_early: bool = False,
        ignore: Collection[str] = (),
    ) -> Generation:
        """Continues one prompt, or a batch of them.

        Args:
          prompt: a text, a list of chat messages, or a list of such prompts of any lengths.
          tokens: how many tokens to make. A text that ends sooner is cut there, but the work goes on.
          temperature: 0 is greedy. Above it, tokens are sampled with randomness that stays the client's secret.
          top_k: sample among only this many tokens, or with 0 among all. By default, as generation_config.json says.
          top_p: sample among the fewest tokens that hold this much of the probability. Its default is from there too.
          seed: makes sampling repeatable.
          pad_to: pads prompts to this many tokens, so that their true lengths stay secret.
          stream: called with the text so far after each token.
          stop_early: stop once every text has ended, which tells the other parties when that was.
          ignore: settings of generation_config.json that we lack, such as "num_beams", to go on without.
        """
        request = make_request(
            self.model,
            prompt,
            tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            pad_to=pad_to,
            streamed=stream is not None,
            stop_early=stop_early,
            ignore=ignore,
        )
        decoder = Decoder(self.model, request.job)
        self.session.exchange(dataclasses.asdict(request.job))
        outcome = self._run(decoder, request, stream)
        text, token_ids = _continuation(decoder, request, outcome.steps)
        cost = outcome.cost
        return Generation(text, token_ids, int(cost.bytes), int(cost.messages), outcome.seconds, outcome.setup_seconds)

    def serve(self) -> int:
        """For the owner and the helper: takes part in each job until the client leaves. Returns how many."""
        served = 0
        while (message := self.session.exchange(None)["client"]) is not None:
            job = files.validate(Job, message, "The client's request")
            job.check(self.model)
            self._run(Decoder(self.model, job), Request.blank(job), stream=None)
            served += 1
        return served

    def agree_on_setup(self) -> None:
        """Makes sure that all parties have the same versions, model shape and policy."""
        from mpc_approx import __version__

        facts = {f"the version of {name}": versions.installed(name) for name in ("spu", "jax", "flax", "transformers")}
        facts |= {f"the model's {key}": value for key, value in self.model.description.items()}
        policy = hashlib.sha256(self.policy.to_json().encode()).hexdigest()[:12]
        self.session.agree({"the version of mpc-approx": __version__, "the policy": policy, **facts})

    def _run(self, decoder: Decoder, request: Request, stream: Stream | None) -> _Outcome:
        tokens = request.job.tokens
        began = time.perf_counter()
        executables = self._shared_model.executables(decoder, lambda stage: self._progress(stage, 0, tokens))
        started, cost_before = time.perf_counter(), self.session.cost
        steps = self._make_tokens(decoder, executables, request, stream)
        seconds = time.perf_counter() - started
        self._progress("Generating", tokens, tokens)
        return _Outcome(steps, self._cost_since(cost_before), seconds, started - began)

    def _make_tokens(
        self, decoder: Decoder, executables: Executables, request: Request, stream: Stream | None
    ) -> list[np.ndarray]:
        """The loop that all three parties run in step."""
        job, session = request.job, self.session
        random, prompt_lengths = np.random.default_rng(request.seed), request.mask.sum(1)
        state, unrevealed, steps = None, [], []
        for made in range(job.tokens):
            self._progress("Generating", made, job.tokens)
            noise = session.share(decoder.noise(request.temperature, random, request.top_p))
            if state is not None and executables.step:
                place = session.share(decoder.place(prompt_lengths, made), public=not decoder.hides_places)
                state = session.run(executables.step.program, executables.step.weights, state, place, noise)
            else:
                ids, mask = session.share((request.ids, request.mask if job.padded else None))
                state = session.run(executables.first.program, executables.first.weights, ids, mask, noise)
            if not job.streamed:
                unrevealed.append(state["token"])
                continue
            steps.append(session.reveal(state["token"]))
            if stream:
                stream(_continuation(decoder, request, steps).text)
            if job.stop_early and self._client_says_all_ended(decoder, steps[-1]):
                break
        return steps if job.streamed else session.reveal(unrevealed)

    def _client_says_all_ended(self, decoder: Decoder, newest: np.ndarray | None) -> bool:
        ended = newest is not None and bool(np.isin(newest, decoder.constraints.eos_token_id).all())
        return self.session.exchange(ended)["client"]

    def _cost_since(self, before: Cost) -> Cost:
        """The bytes of all three parties, and the messages of the busiest. In a cluster, each has counted its own."""
        cost = Cost(self.session.cost.bytes - before.bytes, self.session.cost.messages - before.messages)
        if len(self.session.roles) > 1:
            return cost
        costs = [Cost(*each) for each in self.session.exchange(dataclasses.astuple(cost)).values()]
        return Cost(sum(each.bytes for each in costs), max(each.messages for each in costs))


def _continuation(decoder: Decoder, request: Request, steps: list[np.ndarray]) -> _Continuation:
    """Each prompt's new tokens up to and including the one that ends it, and their text without that one."""
    ends, texts, rows = decoder.constraints.eos_token_id, [], []
    for prompt, row in zip(request.prompts, np.stack(steps, 1).tolist(), strict=True):
        end = next((i for i, token in enumerate(row) if token in ends), len(row))
        texts.append(decoder.model.continuation(prompt, row[:end]))
        rows.append(row[: end + 1])
    return _Continuation(texts, rows) if request.is_batch else _Continuation(texts[0], rows[0])
