"""What all three parties do to continue a text: run one program for the prompt, and then one for each token."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpc_approx.circuit.cost import Cost
from mpc_approx.inference import clear_prefix
from mpc_approx.inference.decoding import Decoder, Past, State, past_of, with_past
from mpc_approx.inference.programs import first_executable, resize_shared, step_executable
from mpc_approx.inference.request import Request
from mpc_approx.inference.shared import Executable, SharedModel

# Called with what is being done, the tokens made, and the tokens asked for.
Progress = Callable[[str, int, int], None]
# Called with the text so far, or for a list of prompts with the texts. Under `stop_early`, it may return True to stop.
Stream = Callable[[Any], object]
# Called at the client with the new tokens so far, of the shape (batch, tokens). It may return True likewise.
OnTokens = Callable[[np.ndarray], object]
# Where a serving party keeps its `Progress` in `SharedModel.kept`.
PROGRESS = "progress"


@dataclass(frozen=True)
class Generation:
    """The continuation, without the prompt. For a list of prompts, `text` and `token_ids` have an entry for each."""

    text: str | list[str]
    token_ids: list[int] | list[list[int]]
    bytes: int
    messages: int
    seconds: float
    setup_seconds: float


class Outcome(NamedTuple):
    # The new tokens, of the shape (batch, made). Only the client has them.
    tokens: Any
    made: int
    # It holds all tokens but the newest.
    past: Past
    cost: Cost
    seconds: float
    setup_seconds: float

    def as_generation(self, text: str | list[str], token_ids: list[int] | list[list[int]]) -> Generation:
        traffic = int(self.cost.bytes), int(self.cost.messages)
        return Generation(text, token_ids, *traffic, self.seconds, self.setup_seconds)


def quiet(_stage: str, _made: int, _tokens: int) -> None:
    pass


def text_length(decoder: Decoder, row: list[int]) -> int:
    """How many of these new tokens come before the one that ends the text."""
    return next((i for i, token in enumerate(row) if token in decoder.constraints.eos_token_id), len(row))


class TokenLoop:
    """One party's part in one request. Its set-up is timed from when it is made."""

    def __init__(self, shared: SharedModel, decoder: Decoder, request: Request, progress: Progress) -> None:
        self._shared, self._decoder, self._request, self._progress = shared, decoder, request, progress
        self._random = np.random.default_rng(request.seed)
        self._began, self._setup_seconds = time.perf_counter(), 0.0
        self._made = 0

    def run(self, on_tokens: OnTokens | None = None, *, past: Past | None = None) -> Outcome:
        """Makes the tokens. Unless `past` is given, the job's past is the request's prefix."""
        session, job = self._shared.session, self._request.job
        if past is None and job.past:
            self._announce("Computing the prefix")
            known = clear_prefix.tell_owner(self._shared, self._request.prefix, job.past)
            past = clear_prefix.compute(self._shared, known, job.past)
        cost_before = session.cost
        tokens, past = self._continue(self._read_prompts(past), on_tokens)
        self._progress("Generating", job.tokens, job.tokens)
        revealed = np.stack(tokens, 1) if "client" in session.roles else None
        seconds = time.perf_counter() - self._began - self._setup_seconds
        return Outcome(revealed, self._made, past, self._shared.cost_since(cost_before), seconds, self._setup_seconds)

    def _read_prompts(self, past: Past | None) -> State:
        shared, decoder, request = self._shared, self._decoder, self._request
        first = first_executable(shared, decoder, past, self._announce)
        self._state_shapes = first.result
        if request.job.tokens > 1:  # The two compile side by side.
            self._step_program = self._set_up_step(1)
            shared.wait(first, self._step_program, announce=self._announce)
        else:
            shared.wait(first, announce=self._announce)
        self._setup_seconds = time.perf_counter() - self._began
        self._announce("Generating")
        ids, mask = shared.session.share((request.ids, decoder.first_mask(request.mask, request.past_mask)))
        return first(ids, mask, self._noise(), past)

    def _continue(self, state: State, on_tokens: OnTokens | None) -> tuple[list[Any], Past]:
        """Each step's tokens, from the first state's on, and the last past."""
        session, job = self._shared.session, self._request.job
        tokens: list[Any] = []
        while True:
            self._made += 1
            tokens.append(session.reveal(state["token"]) if job.streamed else state["token"])
            if (job.streamed and self._stops(tokens, on_tokens)) or self._made == job.tokens:
                return tokens if job.streamed else session.reveal(tokens), past_of(state)
            state = self._step(state)

    def _step(self, state: State) -> State:
        session, decoder, request = self._shared.session, self._decoder, self._request
        slots = decoder.slots(self._made)
        if past_of(state).slots != slots:  # Not set up sooner, as a text that stops early never gets here.
            with self._setting_up():
                self._step_program = self._set_up_step(self._made)
                self._shared.wait(self._step_program, announce=self._announce)
                state = with_past(state, resize_shared(session, past_of(state), slots))
        self._announce("Generating")
        place = decoder.place(request.mask.sum(1), self._made, request.past_mask)
        return self._step_program(state, session.share(place, public=not decoder.hides_places), self._noise())

    def _set_up_step(self, made: int) -> Executable:
        return step_executable(self._shared, self._decoder, self._state_shapes, made, self._announce)

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._setup_seconds += time.perf_counter() - began

    def _noise(self) -> Any:
        request = self._request
        return self._shared.session.share(self._decoder.noise(request.temperature, self._random, request.top_p))

    def _stops(self, tokens: list[np.ndarray], on_tokens: OnTokens | None, *, is_full: bool = False) -> bool:
        session, wants_to_stop = self._shared.session, False
        if "client" in session.roles:
            is_cancelled = on_tokens is not None and on_tokens(np.stack(tokens, 1)) is True
            has_ended = bool(np.isin(tokens[-1], self._decoder.constraints.eos_token_id).all())
            wants_to_stop = is_cancelled or has_ended or is_full
        return self._request.job.stop_early and session.exchange(wants_to_stop)["client"]

    def _announce(self, stage: str) -> None:
        self._progress(stage, self._made, self._request.job.tokens)
