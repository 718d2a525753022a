"""A Flax model, its tokenizer and its weights, each loaded only when it is needed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx.errors import UsageError, require_choice
from mpc_approx.models import checkpoint, fidelity
from mpc_approx.support import versions

DTYPES = ("float32", "float16", "bfloat16")
MAX_BATCH = 256


def load(name: str | Path, *, dtype: str = "float32", weights: str | Path | None = None) -> Model:
    """Opens a model by hub name or folder, and refuses one that Flax would silently misread.

    Args:
      name: where the configuration and the tokenizer are.
      dtype: what the model's blocks compute in on plain JAX.
      weights: where the weights are, if not with the configuration.
    """
    require_choice("dtype", dtype, DTYPES)
    if hasattr(name, "state_dict"):
        raise UsageError("This is a PyTorch module. Save it with save_pretrained(folder), and pass that folder.")
    versions.require("transformers", "flax")
    import transformers

    with _explained(name):
        config = transformers.AutoConfig.from_pretrained(str(name), trust_remote_code=False)
    return Model(config, str(name), dtype, str(weights or name))


@contextlib.contextmanager
def _explained(name: str | Path) -> Iterator[None]:
    """Quiets transformers, and shortens its errors."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Its readers of weights and vocabularies raise many kinds, down to `Exception`.
        remedy = "Give a hub name such as openai-community/gpt2, or a folder that save_pretrained wrote."
        raise UsageError(
            f"Cannot load the model {str(name)!r}: {str(error).strip().splitlines()[0][:200]} {remedy}"
        ) from None
    finally:
        logging.set_verbosity(verbosity)


class Model:
    """Call it as `model(weights, *inputs)`, with the inputs of the transformers class. Pickling drops the weights."""

    def __init__(self, config: Any, name: str, dtype: str, weights_from: str) -> None:
        import transformers

        self.config, self.name, self.dtype, self._weights_from = config, name, dtype, weights_from
        with _explained(name):
            classes = [getattr(transformers, f"Flax{each}", None) for each in config.architectures or ()]
        self._class: Any = next(filter(None, classes), None)
        if self._class is None:
            raise UsageError(
                f"transformers has no Flax version of {config.architectures or config.model_type}. "
                "Choose a model that has one."
            )
        fidelity.require_faithful(config, self._class)

    def __reduce__(self) -> Any:
        return Model, (self.config, self.name, self.dtype, self._weights_from)

    @functools.cached_property
    def flax(self) -> Any:
        """The transformers model, without weights."""
        with _explained(self.name):
            return self._class(self.config, dtype=jnp.dtype(self.dtype), _do_init=False)

    @functools.cached_property
    def shapes(self) -> Any:
        """The weights' shapes, from the configuration alone."""
        return fidelity.without_tied(self.config, self.flax.params_shape_tree)

    @functools.cached_property
    def weights(self) -> Any:
        with _explained(self._weights_from):
            return checkpoint.read(self._weights_from, self.flax, self.shapes)

    @functools.cached_property
    def tokenizer(self) -> Any:
        import transformers

        with _explained(self.name):
            return transformers.AutoTokenizer.from_pretrained(self.name, config=self.config, trust_remote_code=False)

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes))

    @property
    def generates(self) -> bool:
        return hasattr(self._class, "init_cache") and self._class.can_generate() and self.reads_text

    @property
    def reads_text(self) -> bool:
        return self.accepts("input_ids")

    def accepts(self, argument: str) -> bool:
        return argument in inspect.signature(self._class.__call__).parameters

    @property
    def max_length(self) -> int:
        # Models with relative positions state no limit. Attention over this many would fill any machine's memory.
        return getattr(self.config, "max_position_embeddings", None) or 8192

    @property
    def description(self) -> dict[str, Any]:
        """What parties must agree on."""
        fields = json.loads(self.config.to_json_string(use_diff=False))
        return {key: value for key, value in fields.items() if key not in ("_name_or_path", "transformers_version")}

    def __call__(self, weights: Any, *args: Any, method: str = "__call__", positions: int = 0, **kwargs: Any) -> Any:
        """`positions` promises that all positions are below it, which keeps rotary tables small."""
        with fidelity.true_rotary(self.config, sys.modules[self._class.__module__], positions or self.max_length):
            return getattr(self.flax, method)(
                *args, params=fidelity.with_tied(self.config, self.flax.params_shape_tree, weights), **kwargs
            )

    def logits(self, weights: Any, inputs: Any, decoder_ids: Any = None, mask: Any = None) -> Any:
        """The main output for token ids or images."""
        extra = {key: x for key, x in (("decoder_input_ids", decoder_ids), ("attention_mask", mask)) if x is not None}
        return self(weights, inputs, positions=inputs.shape[1], return_dict=True, **extra)[0]

    def require_length(self, length: int, batch: int = 1) -> None:
        if not (1 <= length <= self.max_length and 1 <= batch <= MAX_BATCH):
            raise UsageError(
                f"The length must be from 1 to {self.max_length} tokens, and the batch from 1 to {MAX_BATCH}."
            )

    def encode(self, text: str) -> np.ndarray:
        if not isinstance(text, str) or not text.strip():
            raise UsageError("The prompt is empty. Give some text.")
        if len(text) > 100 * self.max_length:
            raise UsageError(
                f"The prompt is too long: {len(text):,} characters, "
                f"and the model takes {self.max_length} tokens. Shorten it."
            )
        if any(0xD800 <= ord(character) < 0xE000 for character in text):
            raise UsageError("The prompt is not valid UTF-8. Check your terminal's encoding.")
        ids = np.array(self.tokenizer(text, verbose=False)["input_ids"], np.int32)
        if not ids.size or ids.max() >= self.config.vocab_size:
            raise UsageError(
                "The tokenizer gives no ids, or ids beyond the model's vocabulary. Use the model's own tokenizer."
            )
        return ids

    def encode_rows(self, text: str, length: int, count: int) -> np.ndarray:
        """The first `count` rows of `length` tokens, or as many as the text fills."""
        length = min(length, self.max_length)
        self.require_length(length, count)
        ids = np.array(self.tokenizer(text[: 100 * length * count], verbose=False)["input_ids"], np.int32)
        if len(ids) < 2 or not text.strip():
            raise UsageError("The text is empty or a single token. Give a longer one.")
        length = min(length, len(ids))
        return ids[: min(count, len(ids) // length) * length].reshape(-1, length)

    def decode(self, ids: Any) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def continuation(self, prompt: str, ids: Any) -> str:
        """The text that `ids` add to a prompt. Decoded alone, they would lose their first space under SentencePiece."""
        before = [] if self.config.is_encoder_decoder else self.encode(prompt).tolist()
        whole = self.decode([*before, *ids])
        return whole[len(os.path.commonprefix([self.decode(before), whole])) :]  # noqa: RUF071
