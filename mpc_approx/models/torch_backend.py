"""A model as its PyTorch class in transformers defines it, converted by `from_torch`.

The functions at the end of this file run in PyTorch while it is recorded. Each gets a fresh copy of the module, and
so may change it.
"""

from __future__ import annotations

import copy
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import torch
import transformers
from jax import Array
from jax.typing import ArrayLike
from torch import Tensor, nn

from mpc_approx.compiler.tracing.pytorch import from_torch, without_weights
from mpc_approx.errors import UsageError
from mpc_approx.models.backend import Cache, Outputs, Weights
from mpc_approx.models.checkpoint import Expected
from mpc_approx.models.repository import explained
from mpc_approx.models.tensors import Tensors
from mpc_approx.support.arrays import AnyArray, shapes_of

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# These take no positions, and need none: their attention sees only distances between tokens.
_RELATIVE = ("bloom", "longt5", "mpt", "mt5", "t5", "umt5")
# Mixtures of experts whose routing `_all_experts` reproduces. Others branch on secrets, and `from_torch` refuses them.
_MIXTURES = ("MixtralSparseMoeBlock", "OlmoeSparseMoeBlock", "Qwen3MoeSparseMoeBlock")
# Zeros where a checkpoint omits them: what only training uses, and the pooler of an encoder that feeds a decoder.
_OPTIONAL = re.compile(r"(final_logits_bias|num_batches_tracked|masked_spec_embed)$|^encoder\.pooler\.")


class TorchBackend:
    route = "torch"

    def __init__(self, config: PretrainedConfig, architecture: str) -> None:
        self._config = config
        with explained(architecture):
            self._class: Any = getattr(transformers, architecture, None)
        if not (isinstance(self._class, type) and issubclass(self._class, transformers.PreTrainedModel)):
            raise UsageError(
                f"transformers {transformers.__version__} has no class {architecture}, and a checkpoint's own code is "
                "never run. Correct `architectures` in config.json, or pass the module to mpc_approx.from_torch."
            )

    @functools.cached_property
    def _module(self) -> PreTrainedModel:
        """Without weights. Eager attention is a plain softmax, which our kernels replace."""
        with explained(self._class.__name__), without_weights():
            config = copy.deepcopy(self._config)
            module = self._class._from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
        module.forward = functools.partial(_perform, module)
        return module

    @functools.cached_property
    def _converted(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return from_torch(self._module)

    def _run(self, task: Callable[..., Any], weights: Weights, **arguments: Any) -> Any:
        function, _ = self._converted
        return function(weights, task, **arguments)

    @functools.cached_property
    def input_names(self) -> Sequence[str]:
        """The main input and the mask come first, as they do in Flax."""
        names = list(inspect.signature(self._class.forward).parameters)[1:]
        return sorted(names, key=lambda name: (name != self._class.main_input_name, name != "attention_mask"))

    @property
    def can_generate(self) -> bool:
        return self._class.can_generate()

    @functools.cached_property
    def max_length(self) -> int | None:
        config = self._config.get_text_config()
        scaling = getattr(config, "rope_scaling", None) or {}
        if scaling.get("rope_type", scaling.get("type")) == "longrope":
            # Past this, all positions get other frequencies, and so the cache would no longer hold.
            return getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
        rows = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return rows and rows - _first_position(self._module)

    @functools.cached_property
    def shapes(self) -> Weights:
        _, weights = self._converted
        return shapes_of(weights)

    @property
    def expected(self) -> Expected:
        module, (_, initial) = self._module, self._converted
        saved = module.state_dict(keep_vars=True)
        names = {id(saved[name]): name for name in self.shapes if name in saved}
        aliases = {alias: names[id(x)] for alias, x in saved.items() if alias not in self.shapes}

        defaults: dict[str, Callable[[], np.ndarray]] = {}
        for name, like in self.shapes.items():
            owner = module.get_submodule(name.rpartition(".")[0]) if name in saved else None
            if _OPTIONAL.search(name):
                defaults[name] = functools.partial(np.zeros, like.shape, like.dtype)
            elif "Sinusoidal" in type(owner).__name__ and isinstance(owner, nn.Embedding):
                defaults[name] = functools.partial(_initial_weight, module, owner)
            elif owner is None and not isinstance(initial[name], jax.ShapeDtypeStruct):  # A table that is never saved.
                defaults[name] = functools.partial(np.asarray, initial[name])

        layers = module.named_modules()
        unsaved_buffers = [rf"^{name}$" for name, _ in module.named_buffers() if name not in saved]
        return Expected(
            self.shapes,
            aliases,
            module.base_model_prefix,
            transposed=[f"{name}.weight" for name, layer in layers if isinstance(layer, transformers.Conv1D)],
            ignorable=[*(module._keys_to_ignore_on_load_unexpected or ()), *unsaved_buffers],
            renamed=module._checkpoint_conversion_mapping,
            defaults=defaults,
        )

    def arrange(self, tensors: Tensors) -> Weights:
        return tensors

    def call(self, weights: Weights, args: Sequence[Any], kwargs: Mapping[str, Any], positions: int) -> Outputs:
        inputs = dict(zip(self.input_names, args, strict=False)) | dict(kwargs) | {"return_dict": True}
        inputs = {name: value for name, value in inputs.items() if value is not None}
        if "use_cache" in self.input_names:
            inputs["use_cache"] = False
        outputs = self._run(_forward, weights, inputs=inputs, limit=positions)
        return Outputs((name, value) for (_, name), value in sorted(outputs.items()))

    def encode(self, weights: Weights, ids: ArrayLike, mask: ArrayLike) -> Array:
        return self._run(_encode, weights, ids=ids, mask=mask)

    def decode(
        self, weights: Weights, ids: AnyArray, mask: AnyArray, positions: AnyArray, cache: Cache
    ) -> tuple[Array, Cache]:
        if "past_key_values" not in self.input_names or not self._class._supports_default_dynamic_cache():
            raise _cannot_generate(self._module, "it keeps a state other than a key-value cache")
        if hasattr(self._module.base_model, "encoder") and not (cache.encoded or self._config.is_decoder):
            raise _cannot_generate(self._module, "is_decoder is false in config.json, so its tokens see later ones")
        logits, past, projections = self._run(_decode, weights, ids=ids, mask=mask, positions=positions, cache=cache)
        return logits, Cache(past, cache.encoded and cache.encoded._replace(projections=projections))


def _initial_weight(module: PreTrainedModel, layer: nn.Embedding) -> np.ndarray:
    layer = copy.deepcopy(layer).to_empty(device="cpu")
    module._init_weights(layer)
    return layer.weight.detach().numpy()


def _first_position(module: PreTrainedModel) -> int:
    """RoBERTa and its kin number their positions from just after the id of the padding token."""
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def _cannot_generate(module: PreTrainedModel, reason: str) -> UsageError:
    return UsageError(
        f"{type(module).__name__} cannot generate here: {reason}. "
        "Choose another model, or run single passes of this one with mpc_approx.prepare."
    )


def _perform(module: PreTrainedModel, task: Callable[..., Any], **arguments: Any) -> Any:
    """Stands in for `forward`, so that one converted function serves all tasks, with the class's names for layers."""
    del module.forward
    for layer in module.modules():
        if type(layer).__name__ in _MIXTURES:
            layer.forward = functools.partial(_all_experts, layer)
    return task(module, **arguments)


def _all_experts(block: nn.Module, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Runs every expert on every token, and weights the unchosen by 0, so that the routing stays secret."""
    scores = block.gate(hidden)
    best, chosen = scores.topk(block.top_k, -1)
    is_normalised = getattr(block, "norm_topk_prob", True)
    is_chosen = (chosen[..., None] == torch.arange(scores.shape[-1])).to(scores.dtype)
    if is_normalised:
        shares = (best.softmax(-1)[..., None] * is_chosen).sum(-2)
    else:
        shares = scores.softmax(-1) * is_chosen.sum(-2)
    outputs = torch.stack([expert(hidden) for expert in block.experts], -2)
    return (shares[..., None, :] @ outputs).squeeze(-2), scores.flatten(0, 1)


def _forward(module: PreTrainedModel, inputs: dict[str, Any], limit: int) -> dict[tuple[int, str], Any]:
    if "position_ids" in inputs:
        _tabulate_rotary(module, limit)
    # While they are recorded, the decoders of BART and its kin make a mask that is one too wide unless given one.
    written = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    accepted = inspect.signature(module.forward).parameters
    mask = "decoder_attention_mask" if "decoder_input_ids" in accepted else "attention_mask"
    if written is not None and mask in accepted and ("decoder_input_ids" in accepted or module.can_generate()):
        inputs = {mask: torch.ones(written.shape, dtype=torch.long)} | inputs
    # JAX sorts a dictionary by its keys, and the outputs' order has a meaning.
    return {(place, name): value for place, (name, value) in enumerate(module.forward(**inputs).items())}


def _encode(module: PreTrainedModel, ids: Tensor, mask: Tensor) -> Tensor:
    return module.get_encoder()(input_ids=ids, attention_mask=mask, return_dict=True)[0]


def _decode(
    module: PreTrainedModel, ids: Tensor, mask: Tensor, positions: Tensor, cache: Any
) -> tuple[Tensor, list[Tensor], dict[str, Tensor]]:
    """`cache` is a `Cache` of tensors. Returns the logits, and the new `past` and `projections`."""
    # Given no configuration, it keeps all slots even for layers with a window, which their masks then apply.
    own, cross = _filled_cache([x.transpose(1, 2) for x in cache.past]), _filled_cache([])
    inputs: dict[str, Any]
    if encoded := cache.encoded:
        cross = _filled_cache([encoded.projections[key] for key in sorted(encoded.projections, key=int)])
        inputs = {
            "decoder_input_ids": ids,
            "decoder_attention_mask": mask,
            "encoder_outputs": (encoded.hidden,),
            "attention_mask": encoded.mask,
            "past_key_values": transformers.EncoderDecoderCache(own, cross),
        }
    else:
        inputs = {"input_ids": ids, "attention_mask": mask, "past_key_values": own}
    inputs |= _position_inputs(module, positions, has_encoder=bool(encoded))
    _tabulate_rotary(module, mask.shape[1])

    output = module.forward(**inputs, use_cache=True, return_dict=True)
    past = _contents(own)
    if not past or any(x is None or x.shape[2] != mask.shape[1] for x in past):
        raise _cannot_generate(module, "it does not fill a key-value cache")
    return output.logits, [x.transpose(1, 2) for x in past], {str(i): x for i, x in enumerate(_contents(cross))}


def _filled_cache(contents: list[Tensor]) -> transformers.DynamicCache:
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(contents[::2], contents[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def _contents(cache: transformers.DynamicCache) -> list[Tensor]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def _position_inputs(module: PreTrainedModel, positions: Tensor, *, has_encoder: bool) -> dict[str, Tensor]:
    """Tells the model the new tokens' positions. It would take them from the cache's length, and count empty slots."""
    if module.config.model_type in _RELATIVE:
        return {}
    if not has_encoder and _takes_positions(module):
        return {"position_ids": positions + _first_position(module)}
    table = getattr(module.get_decoder(), "embed_positions", None) if has_encoder else None
    if table is None or not _takes_positions(table):
        raise _cannot_generate(module, "it cannot be told its tokens' positions")

    def with_positions(_table: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"position_ids": positions[0]}  # All texts of a batch start together.

    table.register_forward_pre_hook(with_positions, with_kwargs=True)
    return {}


def _takes_positions(module: nn.Module) -> bool:
    return "position_ids" in inspect.signature(module.forward).parameters


def _tabulate_rotary(module: PreTrainedModel, limit: int) -> None:
    """Makes rotary embeddings read from a table of positions below `limit`, since sines on SPU are dear and inexact."""

    def from_table(compute: Callable[..., Any], x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        cos, sin = compute(x, torch.arange(limit)[None])
        return nn.functional.embedding(position_ids, torch.cat([cos[0], sin[0]], -1)).chunk(2, -1)

    for layer in module.modules():
        if hasattr(layer, "inv_freq") and _takes_positions(layer):
            layer.forward = functools.partial(from_table, layer.forward)
