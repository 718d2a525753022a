"""Completions and chat completions, whole or streamed."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from mpc_approx.inference.endpoint import bodies
from mpc_approx.inference.endpoint.engine import Ticket
from mpc_approx.inference.endpoint.problems import Problem
from mpc_approx.inference.endpoint.settings import Settings
from mpc_approx.inference.generation import Generator
from mpc_approx.inference.shared import SharedModel
from mpc_approx.models import Model, Prompt

# OpenAI's default for completions. For a chat it has none, but here every token that is asked for is paid for.
_DEFAULT_TOKENS, _DEFAULT_CHAT_TOKENS = 16, 64
_HALF_A_CHARACTER = "\ufffd"


def before_stop(text: str, stops: Sequence[str]) -> str:
    """The text as it stood when the first stop string was complete, less that string."""
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    return text[: min(found)[1]] if found else text


def settled(text: str, stops: Sequence[str]) -> str:
    """The part of an unfinished text that later tokens cannot take back."""
    if (cut := before_stop(text, stops)) != text:
        return cut
    text = text.rstrip(_HALF_A_CHARACTER)
    begun = [size for stop in stops for size in range(1, len(stop) + 1) if text.endswith(stop[:size])]
    return text[: len(text) - max(begun, default=0)]


class Writer:
    """One request for text. Calling it does the work, and returns the reply, or None after sending it as a stream."""

    def __init__(self, body: bodies.Completion | bodies.ChatCompletion, settings: Settings) -> None:
        self._body, self._settings = body, settings
        self._is_chat = isinstance(body, bodies.ChatCompletion)
        self._stops = [body.stop] if isinstance(body.stop, str) else body.stop
        self._asked: list[Prompt]
        if isinstance(body, bodies.ChatCompletion):
            self._asked = [[message.for_template() for message in body.messages]]
            self._max_tokens = body.max_completion_tokens or body.max_tokens
        else:
            self._asked = [body.prompt] if isinstance(body.prompt, str) else [*body.prompt]
            self._max_tokens = body.max_tokens
        self._prompts = [prompt for prompt in self._asked for _ in range(body.n)]
        if len(self._prompts) > bodies.MAX_CHOICES:
            raise Problem(400, f"The prompts times n may be at most {bodies.MAX_CHOICES}.", parameter="n")
        if (self._max_tokens or 0) > settings.max_tokens:
            raise Problem(400, f"This server makes at most {settings.max_tokens} tokens.", parameter="max_tokens")
        self._id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        # What a stream has carried of each text.
        self._sent: dict[int, str] = {}

    def __call__(self, shared: SharedModel, ticket: Ticket) -> dict[str, Any] | None:
        model, body, settings = shared.model, self._body, self._settings
        _ = model.writer  # Refuses a model that does not generate.
        lengths = [len(model.encode(prompt)) for prompt in self._asked]
        tokens = self._max_tokens or self._default_tokens(model, max(lengths))
        is_sampled = body.temperature > 0

        def on_token(texts: list[str]) -> bool:
            if body.stream:
                for index, text in enumerate(texts):
                    self._send(ticket, index, settled(text, self._stops))
            return ticket.is_abandoned or all(before_stop(text, self._stops) != text for text in texts)

        generation = Generator(shared).generate(
            self._prompts,
            tokens,
            temperature=body.temperature,
            top_k=body.top_k if is_sampled else None,
            top_p=body.top_p if is_sampled else None,
            seed=None if body.seed is None else body.seed % 2**64,
            pad_to=settings.padded_length(max(lengths), _room(model, tokens)),
            # The other parties need not know whether the caller streams.
            stream=on_token,
            stop_early=settings.stop_early,
            ignore=settings.ignore,
        )
        texts, rows = cast(list[str], generation.text), cast(list[list[int]], generation.token_ids)
        made = sum(self._tokens_used(model, prompt, row) for prompt, row in zip(self._prompts, rows, strict=True))
        usage = {"prompt_tokens": sum(lengths), "completion_tokens": made, "total_tokens": sum(lengths) + made}
        reasons = [self._finish_reason(model, text, row) for text, row in zip(texts, rows, strict=True)]
        return self._finish(ticket, [before_stop(text, self._stops) for text in texts], reasons, usage)

    def _default_tokens(self, model: Model, length: int) -> int:
        tokens = min(_DEFAULT_CHAT_TOKENS if self._is_chat else _DEFAULT_TOKENS, self._settings.max_tokens)
        # The number is public. Taking all that fit would tell the others the prompt's very length.
        while tokens > 1 and length > _room(model, tokens):
            tokens //= 2
        return tokens

    def _tokens_used(self, model: Model, prompt: Prompt, row: list[int]) -> int:
        """Those up to the end of the first stop string."""
        for count in range(1, len(row)) if self._stops else ():
            if any(stop in model.continuation(prompt, row[:count]) for stop in self._stops):
                return count
        return len(row)

    def _finish_reason(self, model: Model, text: str, row: list[int]) -> str:
        has_ended = row[-1] in np.atleast_1d(model.special_token("eos_token_id"))
        return "stop" if has_ended or before_stop(text, self._stops) != text else "length"

    def _finish(
        self, ticket: Ticket, texts: list[str], reasons: list[str], usage: dict[str, int]
    ) -> dict[str, Any] | None:
        if not self._body.stream:
            choices = [self._choice(index, text, reasons[index]) for index, text in enumerate(texts)]
            return self._reply(choices) | {"usage": usage}
        for index, text in enumerate(texts):
            self._send(ticket, index, text, reasons[index])
        if self._body.stream_options.include_usage:
            ticket.send(self._reply([]) | {"usage": usage})
        return None

    def _send(self, ticket: Ticket, index: int, text: str, reason: str | None = None) -> None:
        sent = self._sent.get(index, "")
        if reason or (text != sent and text.startswith(sent)):
            ticket.send(self._reply([self._choice(index, text[len(sent) :], reason)]))
            self._sent[index] = text

    def _choice(self, index: int, text: str, reason: str | None) -> dict[str, Any]:
        content: dict[str, Any] = {"text": text}
        if self._is_chat:
            message = {"content": text} if index in self._sent else {"role": "assistant", "content": text}
            content = {"delta" if self._body.stream else "message": message}
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _reply(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        chat = "chat.completion.chunk" if self._body.stream else "chat.completion"
        kind = chat if self._is_chat else "text_completion"
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._settings.name,
            "choices": choices,
        }


def _room(model: Model, tokens: int) -> int:
    """The longest prompt that leaves positions for this many new tokens."""
    excess = model.writer.positions_needed(model.max_length, tokens) - model.max_length
    return model.max_length - max(excess, 0)
