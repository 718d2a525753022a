"""Private text generation: the weights are shared once, and serve any number of prompts."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpc_approx import DEFAULT_MODEL
from mpc_approx.circuit.cost import Cost, Network
from mpc_approx.errors import UsageError
from mpc_approx.inference.decoding import Decoder
from mpc_approx.inference.programs import Executables, set_up
from mpc_approx.inference.request import Job, Request, make_request
from mpc_approx.inference.shared import SharedModel, request_kind
from mpc_approx.models import Model, Prompt, load
from mpc_approx.policy.rules import Policy, as_policy
from mpc_approx.runtime.session import Session

# Called with what is being done, the tokens made, and the tokens asked for.
Progress = Callable[[str, int, int], None]
# Called with the text so far, or for a list of prompts with the texts. Under `stop_early`, it may return True to stop.
Stream = Callable[[Any], object]
# Where a serving party keeps its `Progress` in `SharedModel.kept`.
_PROGRESS = "progress"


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
    network: Network | str | None = None,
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
    generator = Generator(model, revision=revision, dtype=dtype, policy=policy, network=network, progress=progress)
    with generator:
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
      model: a hub name, a folder, what `mpc_approx.load` returned, or a `SharedModel`, which the caller closes.
      revision, dtype: as for `mpc_approx.load`.
      policy: a `Policy` or a preset's name.
      network: what to compile for: "local", "lan", "wan", or such as "25ms,1Gbit". By default, the policy's.
      session: where to run, if not on three parties on this machine. The caller closes it.
      progress: called with the current stage, the tokens made and the tokens asked for.
    """

    def __init__(
        self,
        model: str | Path | Model | SharedModel = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        dtype: str = "float32",
        policy: Policy | str | None = None,
        network: Network | str | None = None,
        session: Session | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._progress, self._owns_shared = progress or _quiet, not isinstance(model, SharedModel)
        if not isinstance(model, SharedModel):
            policy = as_policy(policy)  # A bad one is refused before the model is fetched.
            if network is not None:
                policy = policy.on_network(network)
            loaded = model if isinstance(model, Model) else load(model, dtype=dtype, revision=revision)
            model = SharedModel(loaded, policy=policy, session=session)
        elif any(option is not None for option in (policy, network, session)):
            raise UsageError("A shared model already has its policy, network and session. Leave those options out.")
        self.shared, self.model, self.session = model, model.model, model.session

    @property
    def policy(self) -> Policy:
        return self.shared.policy

    def __enter__(self) -> Generator:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._owns_shared:
            self.shared.__exit__(error)

    def close(self) -> None:
        if self._owns_shared:
            self.shared.close()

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
          stream: called with the text so far after each token. With `stop_early`, it may return True to stop.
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
        with self.shared.request("generate", request.job):
            outcome = _run(self.shared, decoder, request, stream, self._progress)
        text, token_ids = _continuation(decoder, request, outcome.steps)
        cost = outcome.cost
        return Generation(text, token_ids, int(cost.bytes), int(cost.messages), outcome.seconds, outcome.setup_seconds)

    def serve(self) -> int:
        """For the owner and the helper: takes part in each job until the client leaves. Returns how many."""
        self.shared.kept[_PROGRESS] = self._progress
        return self.shared.serve()

    def agree_on_setup(self) -> None:
        """Makes sure that all parties have the same versions, model shape and policy."""
        self.shared.agree_on_setup()


def _quiet(_stage: str, _made: int, _tokens: int) -> None:
    pass


@request_kind("generate", Job)
def _take_part(shared: SharedModel, job: Job) -> None:
    _run(shared, Decoder(shared.model, job), Request.blank(job), None, shared.kept.get(_PROGRESS, _quiet))


def _run(
    shared: SharedModel, decoder: Decoder, request: Request, stream: Stream | None, progress: Progress
) -> _Outcome:
    """What all three parties do for one request."""
    tokens = request.job.tokens
    began = time.perf_counter()
    executables = set_up(shared, decoder, lambda stage: progress(stage, 0, tokens))
    started, cost_before = time.perf_counter(), shared.session.cost
    steps = _make_tokens(executables, decoder, request, stream, progress)
    seconds = time.perf_counter() - started
    progress("Generating", tokens, tokens)
    return _Outcome(steps, shared.cost_since(cost_before), seconds, started - began)


def _make_tokens(
    executables: Executables, decoder: Decoder, request: Request, stream: Stream | None, progress: Progress
) -> list[np.ndarray]:
    job, session = request.job, executables.first.session
    random, prompt_lengths = np.random.default_rng(request.seed), request.mask.sum(1)
    state, unrevealed, steps = None, [], []
    for made in range(job.tokens):
        progress("Generating", made, job.tokens)
        noise = session.share(decoder.noise(request.temperature, random, request.top_p))
        if state is not None and executables.step:
            place = session.share(decoder.place(prompt_lengths, made), public=not decoder.hides_places)
            state = executables.step(state, place, noise)
        else:
            ids, mask = session.share((request.ids, request.mask if job.padded else None))
            state = executables.first(ids, mask, noise)
        if not job.streamed:
            unrevealed.append(state["token"])
            continue

        newest = session.reveal(state["token"])  # None but at the client.
        steps.append(newest)
        is_cancelled = stream is not None and stream(_continuation(decoder, request, steps).text) is True
        has_ended = newest is not None and bool(np.isin(newest, decoder.constraints.eos_token_id).all())
        if job.stop_early and session.exchange(is_cancelled or has_ended)["client"]:
            break
    return steps if job.streamed else session.reveal(unrevealed)


def _continuation(decoder: Decoder, request: Request, steps: list[np.ndarray]) -> _Continuation:
    """Each prompt's new tokens up to and including the one that ends it, and their text without that one."""
    ends, texts, rows = decoder.constraints.eos_token_id, [], []
    for prompt, row in zip(request.prompts, np.stack(steps, 1).tolist(), strict=True):
        end = next((i for i, token in enumerate(row) if token in ends), len(row))
        texts.append(decoder.model.continuation(prompt, row[:end]))
        rows.append(row[: end + 1])
    return _Continuation(texts, rows) if request.is_batch else _Continuation(texts[0], rows[0])
