"""Tokenizers, and prompts as token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jinja2

from mpc_approx.errors import UsageError
from mpc_approx.models.repository import Repository, explained, first_line

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

# A text, or a conversation: messages such as {"role": "user", "content": "Hello"}.
Prompt = str | Sequence[Mapping[str, str]]

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
# No tokenizer packs more characters than this into a token on average, so longer texts need not be tokenized.
MAX_CHARACTERS_PER_TOKEN = 100


def open_tokenizer(repository: Repository, config: PretrainedConfig) -> PreTrainedTokenizerBase:
    import transformers

    settings = repository.read_json("tokenizer_config.json") or {}
    options: dict[str, Any] = {"revision": repository.revision}
    if isinstance(extra := settings.get("extra_special_tokens"), list):  # As transformers 5 writes them.
        options.update(extra_special_tokens={}, additional_special_tokens=extra)
    with explained(repository.name):
        # In transformers 5, tokenizer.json says everything. The classes of version 4 would override parts of it, such
        # as the first token, with defaults for settings that are no longer saved.
        if settings.get("backend") == "tokenizers" or settings.get("tokenizer_class") == "TokenizersBackend":
            return transformers.PreTrainedTokenizerFast.from_pretrained(repository.name, **options)
        try:
            return transformers.AutoTokenizer.from_pretrained(
                repository.name, config=config, trust_remote_code=False, **options
            )
        except (ImportError, ValueError) as error:
            if "sentencepiece" not in str(error).lower():
                raise
            raise UsageError(
                f"The tokenizer of {repository.name!r} needs SentencePiece. Run: pip install sentencepiece protobuf"
            ) from None


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(message, Mapping) for message in value)


def token_ids(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, max_length: int) -> list[int]:
    text = _rendered(tokenizer, prompt) if is_conversation(prompt) else prompt
    if not isinstance(text, str):
        raise UsageError(
            f"A prompt is a text or a list of messages, not {type(text).__name__}. "
            'A message looks like {"role": "user", "content": "Hello"}.'
        )
    if not text.strip():
        raise UsageError("The prompt is empty. Give some text.")
    if len(text) > MAX_CHARACTERS_PER_TOKEN * max_length:
        raise UsageError(
            f"The prompt is too long: {len(text):,} characters, and the model takes {max_length} tokens. Shorten it."
        )
    if any(0xD800 <= ord(character) < 0xE000 for character in text):
        raise UsageError("The prompt is not valid UTF-8. Check your terminal's encoding.")

    bare = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if is_conversation(prompt):  # A template writes all the special tokens itself.
        return bare
    ids = tokenizer(text, verbose=False)["input_ids"]
    # So does one that the caller has applied, and the tokenizer must not add the first token again.
    first = tokenizer.bos_token_id
    return ids[1:] if bare[:1] == [first] and ids[: len(bare) + 1] == [first, *bare] else ids


def _rendered(tokenizer: PreTrainedTokenizerBase, messages: Any) -> str:
    for message in messages:
        if not (isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise UsageError('Each message needs a role and a text, as in {"role": "user", "content": "Hello"}.')
    if not tokenizer.chat_template:
        raise UsageError("This model has no chat template for messages. Give it a text, or choose a chat model.")
    try:
        return tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)
    except jinja2.TemplateError as error:
        raise UsageError(f"The model's chat template refuses these messages: {first_line(error)}") from None
