"""Conversations whose key-value cache stays shared from one turn to the next.

At each turn the client renders and tokenizes the whole conversation, and sends only the tokens that the cache lacks.
Slots are never taken back, as that would tell how many were padding. The client's secret mask switches off those that
do not count: a turn's padding, what was made after a reply's end, and tokens that the template now writes otherwise.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpc_approx.errors import UsageError
from mpc_approx.inference import clear_prefix
from mpc_approx.inference.decoding import Decoder, Past, doubled_slots
from mpc_approx.inference.prefixes import chat_opening, common_length, message, require_text
from mpc_approx.inference.programs import resize_shared
from mpc_approx.inference.request import Job, Options, Request, max_slots_with_gaps, require_decoder
from mpc_approx.inference.shared import SharedModel, request_kind
from mpc_approx.inference.token_loop import (
    PROGRESS,
    Generation,
    OnTokens,
    Outcome,
    Progress,
    Stream,
    TokenLoop,
    quiet,
    text_length,
)
from mpc_approx.models import Model

# The parties keep the caches of this many conversations. An older one is computed again at its next turn.
MAX_CHATS = 4
# Where the owner keeps the tokens of its own system prompt in `SharedModel.kept`.
OWNERS_OPENING = "the owner's opening"
_CACHES = "chats"
_TURN_MULTIPLE = 16
# The client renders the template with one of these in the place of the owner's system prompt.
_STAND_IN, _OTHER_STAND_IN = "x", "y y y"


def check_system(model: Model, system: str) -> np.ndarray:
    """The tokens with which a system prompt opens a chat. Refuses one that does not suit the model."""
    require_text("system prompt", system)
    require_decoder(model)
    opening = chat_opening(model, system)
    _Start(0, len(opening)).check(model)
    return opening


# What all three parties do.


@dataclass(frozen=True)
class _Start:
    chat: int
    # The number of tokens that the client will tell the owner.
    prefix: int

    def check(self, model: Model) -> None:
        require_decoder(model)
        if not 0 <= self.prefix < max_slots_with_gaps(model):
            raise UsageError(
                f"The system prompt has {self.prefix} tokens, and a chat with {model.name} has room for "
                f"{max_slots_with_gaps(model)} in all. Shorten it."
            )


@dataclass(frozen=True)
class _Turn:
    chat: int
    job: Job

    def check(self, model: Model) -> None:
        job, room = self.job, max_slots_with_gaps(model)
        require_decoder(model)
        if job.batch != 1 or not job.padded:
            raise UsageError("A chat's turn is one padded message.")
        if job.past + job.length + job.tokens > room:
            raise UsageError(
                f"The conversation is too long: it fills {job.past} of {room} slots, and this turn needs {job.length} "
                f"and {job.tokens} for the reply. Shorten the message, ask for fewer tokens, or start a new chat."
            )
        job.check(model)


@dataclass(frozen=True)
class _End:
    chat: int

    def check(self, model: Model) -> None:
        """Any chat may end."""


class _Cache(NamedTuple):
    past: Past | None
    slots_used: int


class TurnDecoder(Decoder):
    """Its cache doubles when it is full, so that few programs serve all turns of all conversations."""

    def __init__(self, model: Model, job: Job) -> None:
        super().__init__(model, job)
        self.keeps_cache = True

    def slots(self, made: int) -> int:
        return doubled_slots(self.model, self.slots_used(made))

    @property
    def slots_before_prompt(self) -> int:
        return self.slots(1) - self.job.length if self.job.past else 0


def _caches(shared: SharedModel) -> dict[int, _Cache]:
    """By the chats' numbers, in order of last use."""
    return shared.kept.setdefault(_CACHES, {})


def _keep(shared: SharedModel, chat: int, cache: _Cache) -> None:
    caches = _caches(shared)
    caches.pop(chat, None)
    caches[chat] = cache
    if len(caches) > MAX_CHATS:
        del caches[next(iter(caches))]


@request_kind("start chat", _Start)
def _start(shared: SharedModel, start: _Start, prefix: np.ndarray | None = None) -> int:
    """Returns the length of the owner's own opening. If it has one, the client's prefix is not even told."""
    ids = shared.kept.get(OWNERS_OPENING)
    owners_length = shared.session.exchange(0 if ids is None else len(ids))["owner"]
    with shared.session.all_or_none():
        _Start(start.chat, owners_length).check(shared.model)
    if start.prefix and not owners_length:
        ids = clear_prefix.tell_owner(shared, prefix, start.prefix)
    length = owners_length or start.prefix
    _keep(shared, start.chat, _Cache(clear_prefix.compute(shared, ids, length) if length else None, length))
    return owners_length


@request_kind("chat", _Turn)
def _take_part(shared: SharedModel, turn: _Turn) -> None:
    _take_turn(shared, turn, Request.blank(turn.job), shared.kept.get(PROGRESS, quiet), None)


def _take_turn(
    shared: SharedModel, turn: _Turn, request: Request, progress: Progress, on_tokens: OnTokens | None
) -> Outcome:
    with shared.session.all_or_none():
        cache = _caches(shared).get(turn.chat)
        if cache is None or cache.slots_used != turn.job.past:
            raise UsageError("The parties no longer hold this conversation as it was. Send the message again.")
    decoder = TurnDecoder(shared.model, turn.job)
    loop = TokenLoop(shared, decoder, request, progress)
    past = None if cache.past is None else resize_shared(shared.session, cache.past, decoder.slots(1))
    outcome = loop.run(on_tokens, past=past)
    _keep(shared, turn.chat, _Cache(outcome.past, decoder.slots_used(outcome.made - 1)))
    return outcome


@request_kind("end chat", _End)
def _end(shared: SharedModel, end: _End) -> None:
    _caches(shared).pop(end.chat, None)


# What the client does.


class _Held(NamedTuple):
    """What the client knows of the shared cache."""

    # The tokens that count, with a stand-in for the owner's system prompt.
    ids: np.ndarray
    # Which slots hold them.
    mask: np.ndarray

    def cut_to(self, length: int) -> _Held:
        # Counted from the end, as the stand-in has another length than what it stands for.
        counting, mask = np.flatnonzero(self.mask), self.mask.copy()
        mask[counting[len(counting) - (len(self.ids) - length) :]] = 0
        return _Held(self.ids[:length], mask)

    def extended(self, ids: np.ndarray, mask: np.ndarray) -> _Held:
        return _Held(np.concatenate([self.ids, ids]), np.concatenate([self.mask, mask]))


class Chat:
    """A conversation, as `Generator.chat` starts it, for one thread. `close` or a `with` block frees its cache."""

    def __init__(
        self, shared: SharedModel, options: Options, *, system: str | None, prefix: str | None, progress: Progress
    ) -> None:
        if system is not None and prefix is not None:
            raise UsageError("A chat's prefix is a system prompt that the owner may know. Give it or system, not both.")
        self._shared, self._model, self._options, self._progress = shared, shared.model, options, progress
        self._messages: list[dict[str, str]] = []
        self._prefix = np.zeros(0, np.int32)
        if prefix is not None:
            self._prefix = check_system(self._model, prefix)
            self._messages.append(message("system", prefix))
        elif system is not None:
            check_system(self._model, system)
            self._messages.append(message("system", system))
        else:
            self._model.encode([message("user", _STAND_IN)])  # Refuses a model without a template.
        # The others see the number. Counted for each session, it tells them nothing of the client's other sessions.
        self._number = next(shared.kept.setdefault("chat numbers", itertools.count()))
        self._seeds = np.random.default_rng(options.seed)
        self._start()

    def __enter__(self) -> Chat:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if not error:
            self.close()

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of the conversation so far."""
        return [dict(each) for each in self._messages]

    def send(
        self, text: str, *, tokens: int | None = None, pad_to: int | None = None, stream: Stream | None = None
    ) -> Generation:
        """The reply to a message. One that is refused leaves the conversation as it was.

        Args:
          text: the message, of any number of lines.
          tokens, pad_to: for this turn, in the place of the chat's.
          stream: as for `generate`.
        """
        require_text("message", text)
        options = self._options.changed(tokens=tokens, pad_to=pad_to)
        messages = [*self._messages, message("user", text)]
        if self._number not in _caches(self._shared):
            self._start()
        held, new = self._lacking(messages)
        length = options.padded_length(len(new)) if options.pad_to else self._rounded(len(new), options.tokens)
        turn = _Turn(self._number, options.job(1, length, past=len(held.mask), padded=True, streamed=bool(stream)))
        turn.check(self._model)
        ids, mask = self._model.writer.pad_prompts([new], length)
        seed = None if options.seed is None else int(self._seeds.integers(2**63))
        request = Request(
            turn.job, ids, mask, temperature=options.temperature, top_p=options.top_p, seed=seed, past_mask=held.mask
        )
        decoder = TurnDecoder(self._model, turn.job)

        def reply(made: np.ndarray) -> str:
            return self._model.decode(made[0, : text_length(decoder, made[0].tolist())].tolist())

        with self._shared.request("chat", turn):
            outcome = _take_turn(self._shared, turn, request, self._progress, stream and (lambda x: stream(reply(x))))
        made = outcome.tokens[0]
        self._held = held.extended(new, mask[0]).extended(made[:-1], np.ones(len(made) - 1, np.int32))
        self._messages = [*messages, message("assistant", reply(outcome.tokens))]
        token_ids = made[: text_length(decoder, made.tolist()) + 1].tolist()
        return outcome.as_generation(self._messages[-1]["content"], token_ids)

    def close(self) -> None:
        """Frees the cache. A further message would compute the conversation again."""
        if self._number in _caches(self._shared) and self._shared.session.is_alive:
            with self._shared.request("end chat", _End(self._number)):
                _end(self._shared, _End(self._number))

    def _start(self) -> None:
        start = _Start(self._number, len(self._prefix))
        start.check(self._model)
        with self._shared.request("start chat", start):
            owners_length = _start(self._shared, start, self._prefix)
        self._owner_opens = owners_length > 0
        if not self._owner_opens:
            self._held = _Held(self._prefix, np.ones(len(self._prefix), np.int32))
        elif self._messages and self._messages[0]["role"] == "system":
            self.close()
            raise UsageError("The owner gives every chat its own system prompt. Leave out system and prefix.")
        else:
            self._held = _Held(chat_opening(self._model, _STAND_IN), np.ones(owners_length, np.int32))

    def _lacking(self, messages: list[dict[str, str]]) -> tuple[_Held, np.ndarray]:
        """What the cache holds of this conversation, and the tokens that follow that: at least one."""
        opening = [message("system", _STAND_IN)] if self._owner_opens else []
        whole = self._model.encode([*opening, *messages])
        kept = common_length(self._held.ids, whole[:-1])
        new = whole[kept:]
        if self._owner_opens:
            other = self._model.encode([message("system", _OTHER_STAND_IN), *messages])
            if not np.array_equal(other[-len(new) :], new):
                raise UsageError(
                    "This model's chat template does not keep the system prompt at the start, so the owner's cannot "
                    "be used here. Ask the owner to serve without one."
                )
        return self._held.cut_to(kept), new

    def _rounded(self, length: int, tokens: int) -> int:
        """A turn's length, padded to one of a few sizes so that it rarely compiles, as far as there is room."""
        multiple = max(_TURN_MULTIPLE, (1 << (length - 1).bit_length()) // 8)
        room = max_slots_with_gaps(self._model) - len(self._held.mask) - tokens
        return max(length, min(-(-length // multiple) * multiple, room))
