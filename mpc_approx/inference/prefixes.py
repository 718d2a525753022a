"""Where the tokens that the owner may know end, and the private ones begin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpc_approx.errors import UsageError
from mpc_approx.models import Model, Prompt
from mpc_approx.models.text import is_conversation


class Split(NamedTuple):
    # These depend on the prefix alone, so they say nothing about a prompt.
    known: np.ndarray
    # Each prompt with the prefix before it, and the tokens of that which follow the known ones.
    prompts: list[Prompt]
    rows: list[np.ndarray]


def split(model: Model, prefix: str, prompts: Sequence[Prompt]) -> Split:
    """Divides the very tokens that the whole texts have, so that naming a prefix changes no result."""
    require_text("prefix", prefix)
    for prompt in prompts:
        model.encode(prompt)  # Refuses what is no prompt.
    if len({is_conversation(prompt) for prompt in prompts}) > 1:
        raise UsageError("With a prefix, give only texts or only lists of messages.")
    whole: list[Prompt] = [
        prefix + prompt if isinstance(prompt, str) else [message("system", prefix), *prompt] for prompt in prompts
    ]
    opening = chat_opening(model, prefix) if is_conversation(prompts[0]) else model.encode(prefix.rstrip())
    known = opening[:-1]  # The last token may merge with what follows.
    rows = [model.encode(each) for each in whole]
    if any(common_length(known, row[:-1]) < len(known) for row in rows):
        raise UsageError(
            "The prefix has other tokens when the prompt follows it. End it at the end of a word or a line, or make it "
            "part of the prompt."
        )
    return Split(known, whole, [row[len(known) :] for row in rows])


def chat_opening(model: Model, system: str) -> np.ndarray:
    """The tokens that come before the first message of a conversation with this system prompt."""
    # The two differ in length too, for a tokenizer that knows neither word.
    one, other = (model.encode([message("system", system), message("user", text)]) for text in ("a", "b b"))
    return one[: common_length(one, other)]


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def require_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise UsageError(f"The {name} must be a text, not {type(value).__name__}.")
    if not value.strip():
        raise UsageError(f"The {name} is empty. Give some text.")


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """How many tokens the two have in common at their start."""
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if differences.size else length
