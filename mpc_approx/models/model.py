"""A model, its tokenizer and its weights, each loaded only when it is needed."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mpc_approx.compiler.tracing import secrecy
from mpc_approx.errors import UsageError, require_choice
from mpc_approx.models import layouts, ports, reference, samples, text
from mpc_approx.models.backend import Backend, Weights
from mpc_approx.models.checkpoint import Checkpoint
from mpc_approx.models.flax_backend import FlaxBackend
from mpc_approx.models.layouts import Inputs
from mpc_approx.models.repository import Repository, require_torch
from mpc_approx.models.text import Prompt
from mpc_approx.support import versions

if TYPE_CHECKING:
    from transformers import FlaxPreTrainedModel, PretrainedConfig, PreTrainedTokenizerBase

DTYPES = ("float32", "float16", "bfloat16")
ROUTES = ("auto", "flax", "torch")
MAX_BATCH = 256
# For models with relative positions, which state no limit. Attention over this many would fill any machine's memory.
_MAX_RELATIVE_LENGTH = 8192


class Continuations(NamedTuple):
    """Inputs with room for new tokens. Those of row `r` go in `inputs[model.written][r]`, from `starts[r]` on."""

    inputs: Inputs
    starts: list[int]


def load(
    name: str | Path,
    *,
    dtype: str = "float32",
    weights: str | Path | None = None,
    revision: str | None = None,
    route: str = "auto",
) -> Model:
    """Opens a model or a LoRA adapter by hub name or folder. It computes what PyTorch would, or is refused.

    Args:
      name: where the configuration and the tokenizer are.
      dtype: what the blocks of a Flax model compute in on plain JAX. SPU computes them all alike.
      weights: where the weights are, if not with the configuration.
      revision: the branch, tag or commit of `name` on the hub.
      route: "flax" or "torch" insists on that framework's class. "auto" takes Flax where it is known to be faithful.
    """
    require_choice("dtype", dtype, DTYPES)
    require_choice("route", route, ROUTES)
    if not isinstance(name, str | os.PathLike):
        raise UsageError(
            f"Expected a hub name or a folder, not {type(name).__name__}. "
            "Save a model with save_pretrained(folder), or pass a PyTorch module to mpc_approx.from_torch."
        )
    if revision and Path(name).exists():
        raise UsageError(f"{str(name)!r} is a folder, and only a model on the hub has revisions. Leave revision out.")
    versions.require("transformers", "flax")

    public = Checkpoint.open(Repository(str(name), revision or None))
    config = public.read_config()
    if config is None:
        raise UsageError(
            f"Cannot load the model {str(name)!r}: it has no config.json. Give a folder that save_pretrained wrote."
        )
    private = Checkpoint.open(Repository(str(weights))) if weights and str(weights) != str(name) else public
    generation_config = public.read_json("generation_config.json")
    return Model(config, generation_config, public, private, dtype, route)


def _choose_backend(config: PretrainedConfig, dtype: str, route: str) -> Backend:
    if not config.architectures:
        raise UsageError('config.json names no class. Add one, as in "architectures": ["GPT2LMHeadModel"].')
    architecture = config.architectures[0]
    obstacle = 'The route is "torch"' if route == "torch" else ports.obstacle(config, architecture)
    if obstacle is None:
        return FlaxBackend(config, architecture, dtype)
    if route == "flax":
        raise UsageError(f'{obstacle}. Choose the route "torch" or "auto".')
    require_torch(obstacle)
    from mpc_approx.models.torch_backend import TorchBackend

    return TorchBackend(config, architecture)


class Model:
    """What `load` returns. Call it as `model(weights, *inputs)`, with the inputs of the transformers class.

    Only `weights` and `reference` open the weights' files, and pickling drops what they have read.

    Attributes:
      config: transformers' configuration.
      generation_config: the fields of generation_config.json, or without that file those of the configuration.
    """

    def __init__(
        self,
        config: PretrainedConfig,
        generation_config: dict[str, Any] | None,
        public: Checkpoint,
        private: Checkpoint,
        dtype: str,
        route: str,
    ) -> None:
        self.config, self.name, self.dtype = config, public.repository.name, dtype
        self.generation_config = config.to_diff_dict() if generation_config is None else generation_config
        self.files, self._private = public, private
        self.backend = _choose_backend(config, dtype, route)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.config, self.generation_config, self.files, self._private, self.dtype, self.route)

    # What the model is.

    @property
    def route(self) -> str:
        """Which framework's class defines it: "flax" or "torch"."""
        return self.backend.route

    @property
    def flax(self) -> FlaxPreTrainedModel:
        """The transformers model, without weights."""
        if not isinstance(self.backend, FlaxBackend):
            raise UsageError(
                f"{self.name} runs through PyTorch, and has no Flax model. Call it as model(weights, ...)."
            )
        return self.backend.model

    @functools.cached_property
    def layout(self) -> layouts.Encoder:
        # A classifier on an encoder-decoder makes its decoder's input itself.
        classifies = self.config.architectures[0].endswith(("Classification", "QuestionAnswering"))
        if self.config.is_encoder_decoder and self.accepts("decoder_input_ids") and not classifies:
            start = self.special_token("decoder_start_token_id", "bos_token_id", "pad_token_id")
            if start is None:
                raise UsageError(
                    f"{self.name} does not say how its texts start. Set decoder_start_token_id in config.json."
                )
            return layouts.EncoderDecoder(start)
        return layouts.Decoder() if self.generates else layouts.Encoder()

    @property
    def writer(self) -> layouts.Decoder:
        """The layout of a model that generates. Any other model is refused."""
        if not (self.generates and isinstance(self.layout, layouts.Decoder)):
            raise UsageError(
                f"{self.name} does not generate text from text. Choose a causal or an encoder-decoder language model."
            )
        return self.layout

    @property
    def generates(self) -> bool:
        return self.reads_text and self.backend.can_generate

    @property
    def reads_text(self) -> bool:
        return self.backend.input_names[0] == "input_ids"

    @property
    def gives_logits(self) -> bool:
        """False if the main output is a hidden state."""
        return self.backend.can_generate or "For" in self.config.architectures[0]

    @property
    def written(self) -> str:
        """The input whose next tokens the logits predict."""
        return self.layout.written

    def accepts(self, argument: str) -> bool:
        return argument in self.backend.input_names

    def special_token(self, *settings: str) -> Any:
        """The first of these settings that has a value. generation_config.json overrides config.json."""
        values = (
            value
            for name in settings
            for value in (self.generation_config.get(name), getattr(self.config, name, None))
            if value is not None
        )
        return next(values, None)

    @property
    def vocab_size(self) -> int:
        """How many tokens the logits cover."""
        return getattr(self.config, "decoder_vocab_size", None) or self.config.get_text_config(decoder=True).vocab_size

    @property
    def max_length(self) -> int:
        return self.backend.max_length or _MAX_RELATIVE_LENGTH

    @property
    def description(self) -> dict[str, Any]:
        """What parties must agree on."""
        fields = json.loads(self.config.to_json_string(use_diff=False))
        fields |= {f"{key} for generation": value for key, value in self.generation_config.items()}
        notes = "_", "transformers_version"
        return {"route": self.route} | {key: value for key, value in fields.items() if not key.startswith(notes)}

    # Its weights.

    @property
    def shapes(self) -> Weights:
        """The weights' shapes, from the configuration alone."""
        return self.backend.shapes

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes))

    @functools.cached_property
    def weights(self) -> Weights:
        tensors = self._private.read_weights(self.config, self.backend.expected)
        if self._private != self.files:
            self._private.require_same_settings(self.config)
        # Read while a function is traced, they would otherwise pass for tables that it has computed.
        return secrecy.secret(self.backend.arrange(tensors))

    # Running it.

    def __call__(self, weights: Weights, *args: Any, positions: int = 0, **kwargs: Any) -> Any:
        """The outputs, by name or by index. `positions` promises that all are below it, which keeps tables small."""
        named = dict(zip(self.backend.input_names, args, strict=False)) | kwargs
        lengths = [np.shape(named[key])[-1] for key in ("input_ids", "decoder_input_ids") if named.get(key) is not None]
        for length in lengths:
            self.require_length(length)
        counts_from_zero = named.get("position_ids") is None and lengths
        return self.backend.call(
            weights, args, kwargs, positions or (max(lengths) if counts_from_zero else self.max_length)
        )

    def forward(self, weights: Weights, inputs: Mapping[str, ArrayLike]) -> Array:
        """The main output: logits, or the last hidden state."""
        return self(weights, positions=0, **inputs)[0]

    def logits(
        self, weights: Weights, inputs: ArrayLike, decoder_ids: ArrayLike | None = None, mask: ArrayLike | None = None
    ) -> Array:
        """As `forward`, with the inputs by position. The first is token ids, images or audio."""
        named = {self.backend.input_names[0]: inputs, "decoder_input_ids": decoder_ids, "attention_mask": mask}
        return self.forward(weights, {name: x for name, x in named.items() if x is not None})

    def reference(self, inputs: Inputs) -> np.ndarray | None:
        """What `forward` should give, from PyTorch's own loading and float32 arithmetic. None if that cannot be had."""
        return reference.main_output(self._private, self.config, inputs)

    # Its inputs.

    def require_length(self, length: int, batch: int = 1) -> None:
        if not 1 <= length <= self.max_length:
            raise UsageError(f"The length must be from 1 to {self.max_length} tokens for this model, not {length}.")
        if not 1 <= batch <= MAX_BATCH:
            raise UsageError(f"The batch must be from 1 to {MAX_BATCH}, not {batch}.")

    def example_inputs(self, length: int = 32, batch: int = 1) -> Inputs:
        """Made-up text, images or audio, the same at each call. `length` counts only for text."""
        name = self.backend.input_names[0]
        self.require_length(length if self.reads_text else 1, batch)
        if self.reads_text:
            vocabulary = self.config.get_text_config().vocab_size
            main = np.random.default_rng(0).integers(vocabulary, size=(batch, length), dtype=np.int32)
        else:
            main = samples.signal(name, self.config, self.files.read_json("preprocessor_config.json") or {}, batch)
        return {name: main} | self.layout.first_decoder_inputs(batch)

    def text_inputs(self, rows: Iterable[np.ndarray]) -> Inputs:
        """Inputs that score these rows of token ids, which may differ in length."""
        rows = list(rows)
        length = max(map(len, rows), default=0)
        self.require_length(length, len(rows))
        return self.layout.scoring_inputs(layouts.pad(rows, length))

    def continuation_inputs(self, prompts: Sequence[Prompt], tokens: int) -> Continuations:
        """Inputs that score any continuation of the prompts by `tokens` tokens, in one pass and with no cache."""
        if tokens < 1:
            raise UsageError(f"The number of new tokens must be at least 1, not {tokens}.")
        rows = [self.encode(prompt) for prompt in prompts]
        self.require_length(self.writer.positions_needed(max(map(len, rows), default=0), tokens), len(rows))
        starts = [self.writer.opening_length(len(row)) for row in rows]
        return Continuations(self.writer.continuation_inputs(rows, tokens), starts)

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return text.open_tokenizer(self.files.home_of(*text.TOKENIZER_FILES), self.config)

    def encode(self, prompt: Prompt) -> np.ndarray:
        """The token ids of a text, or of a conversation in the model's chat template."""
        ids = np.array(text.token_ids(self.tokenizer, prompt, self.max_length), np.int32)
        if not ids.size or ids.max() >= self.config.get_text_config().vocab_size:
            raise UsageError(
                "The tokenizer gives no ids, or ids beyond the model's vocabulary. Use the model's own tokenizer."
            )
        return ids

    def encode_rows(self, document: str, length: int, count: int) -> np.ndarray:
        """The first `count` rows of `length` tokens, or as many as the document fills."""
        length = min(length, self.max_length)
        self.require_length(length, count)
        enough = document[: text.MAX_CHARACTERS_PER_TOKEN * length * count]
        ids = np.array(self.tokenizer(enough, verbose=False)["input_ids"], np.int32)
        if len(ids) < 2 or not document.strip():
            raise UsageError("The text is empty or a single token. Give a longer one.")
        length = min(length, len(ids))
        return ids[: min(count, len(ids) // length) * length].reshape(-1, length)

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def continuation(self, prompt: Prompt, ids: Iterable[int]) -> str:
        """The text that `ids` add to a prompt. Decoded alone, they would lose their first space under SentencePiece."""
        before = self.encode(prompt).tolist() if self.writer.continues_prompt else []
        whole = self.decode([*before, *ids])
        return whole[len(os.path.commonprefix([self.decode(before), whole])) :]  # noqa: RUF071
