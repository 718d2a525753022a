"""Private text generation: the weights are shared once, and serve any number of prompts."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpc_approx import DEFAULT_MODEL
from mpc_approx.circuit.cost import Network
from mpc_approx.errors import UsageError
from mpc_approx.inference import drafts
from mpc_approx.inference.chat import OWNERS_OPENING, Chat, check_system
from mpc_approx.inference.decoding import Decoder
from mpc_approx.inference.guess_checking import DraftedJob, GuessLoop
from mpc_approx.inference.request import Job, Request, check_options, make_request
from mpc_approx.inference.shared import SharedModel, request_kind
from mpc_approx.inference.token_loop import (
    PROGRESS,
    Generation,
    Progress,
    Stream,
    TokenLoop,
    quiet,
    text_length,
)
from mpc_approx.models import Model, Prompt, load
from mpc_approx.policy.rules import Policy, as_policy
from mpc_approx.runtime.session import Session


class _Continuation(NamedTuple):
    text: str | list[str]
    token_ids: list[int] | list[list[int]]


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
    prefix: str | None = None,
    draft: str | Path | Model | None = None,
    guesses: int | None = None,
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
            prefix=prefix,
            draft=draft,
            guesses=guesses,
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
        self._progress, self._owns_shared = progress or quiet, not isinstance(model, SharedModel)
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
        prefix: str | None = None,
        draft: str | Path | Model | None = None,
        guesses: int | None = None,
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
          prefix: text before each prompt, which the owner gets to read, and computes in the clear. Before chat
            messages, it is their system prompt.
          draft: a public model with the same tokenizer, or "prompt". It guesses tokens, and one pass checks several.
            The text is the same, but the other parties learn the number of passes, which says something about it.
          guesses: how many tokens `draft` guesses for each pass. The default is 7.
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
            prefix=prefix,
            streamed=stream is not None,
            stop_early=stop_early,
            ignore=ignore,
        )
        decoder = Decoder(self.model, request.job)

        def show(made: np.ndarray) -> object:
            return stream and stream(_continuation(decoder, request, made).text)

        if draft is None:
            if guesses is not None:
                raise UsageError('guesses has no effect without a draft. Name a model as the draft, or "prompt".')
            with self.shared.request("generate", request.job):
                outcome = TokenLoop(self.shared, decoder, request, self._progress).run(show)
        else:
            drafted = DraftedJob.of(self.model, request.job, guesses)
            guess = drafts.open_draft(draft, self.model, request.job, drafted.guesses)
            request = dataclasses.replace(request, job=drafted.job)
            with self.shared.request("generate with guesses", drafted):
                outcome = GuessLoop(self.shared, drafted, request, self._progress, guess).run(show)
        return outcome.as_generation(*_continuation(decoder, request, outcome.tokens))

    def chat(
        self,
        system: str | None = None,
        *,
        prefix: str | None = None,
        tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        pad_to: int = 0,
        stop_early: bool = False,
        ignore: Collection[str] = (),
    ) -> Chat:
        """Starts a conversation in the model's chat template. The other options are `generate`'s, for each turn.

        Args:
          system: a system prompt, as secret as the messages.
          prefix: in its place, a system prompt that the owner gets to read, and computes in the clear.
        """
        options = check_options(
            self.model,
            tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            pad_to=pad_to,
            stop_early=stop_early,
            ignore=ignore,
        )
        return Chat(self.shared, options, system=system, prefix=prefix, progress=self._progress)

    def serve(self, *, system: str | None = None) -> int:
        """For the owner and the helper: takes part in each job until the client leaves. Returns how many.

        Args:
          system: the owner's system prompt for every chat. The others learn only its length.
        """
        if system is not None:
            if "owner" not in self.session.roles:
                raise UsageError("Only the owner serves with a system prompt. Leave it out here.")
            self.shared.kept[OWNERS_OPENING] = check_system(self.model, system)
        self.shared.kept[PROGRESS] = self._progress
        return self.shared.serve()

    def agree_on_setup(self) -> None:
        """Makes sure that all parties have the same versions, model shape and policy."""
        self.shared.agree_on_setup()


@request_kind("generate", Job)
def _take_part(shared: SharedModel, job: Job) -> None:
    progress = shared.kept.get(PROGRESS, quiet)
    TokenLoop(shared, Decoder(shared.model, job), Request.blank(job), progress).run()


@request_kind("generate with guesses", DraftedJob)
def _take_part_with_guesses(shared: SharedModel, drafted: DraftedJob) -> None:
    progress = shared.kept.get(PROGRESS, quiet)
    GuessLoop(shared, drafted, Request.blank(drafted.job), progress, drafts.no_guesses).run()


def _continuation(decoder: Decoder, request: Request, tokens: np.ndarray) -> _Continuation:
    """Each prompt's new tokens up to and including the one that ends it, and their text without that one."""
    texts, rows = [], []
    for prompt, row in zip(request.prompts, tokens.tolist(), strict=True):
        end = text_length(decoder, row)
        texts.append(decoder.model.continuation(prompt, row[:end]))
        rows.append(row[: end + 1])
    return _Continuation(texts, rows) if request.is_batch else _Continuation(texts[0], rows[0])
