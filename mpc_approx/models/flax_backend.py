"""A model as its Flax class in transformers defines it, with that class's known faults mended."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array
from jax.typing import ArrayLike

from mpc_approx.models.backend import Cache, Encoded, Weights
from mpc_approx.models.checkpoint import EMBEDDING, Expected
from mpc_approx.models.repository import explained
from mpc_approx.models.tensors import Tensors, torch_axes, torch_name
from mpc_approx.support.arrays import AnyArray
from mpc_approx.support.interception import swapped_attribute

if TYPE_CHECKING:
    from transformers import FlaxPreTrainedModel, PretrainedConfig

_HEAD = ("lm_head", "kernel")
# PyTorch's names for an output layer that is tied to the embedding.
_TIED_HEADS = ("lm_head.weight", "lm_head.decoder.weight", "cls.predictions.decoder.weight", "vocab_projector.weight")
# Weights that PyTorch has under further names, whatever the configuration says.
_FURTHER_NAMES = {
    "cls.predictions.bias": ("cls.predictions.decoder.bias",),
    "lm_head.bias": ("lm_head.decoder.bias",),
    "shared.weight": ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    "model.shared.weight": ("model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"),
}
_patching = threading.RLock()


def _embed_from_start(call: Callable[..., Array], args: Any, kwargs: Any, site: Any) -> Array:
    """Flax counts a negative id from the table's end, which costs a comparison. Generation has no such ids."""
    if type(site.module) is not nn.Embed or site.method_name != "__call__" or not args:
        return call(*args, **kwargs)
    table = jnp.asarray(site.module.embedding, site.module.dtype)
    return jnp.take(table, args[0], axis=0, mode="clip")


class FlaxBackend:
    route = "flax"

    def __init__(self, config: PretrainedConfig, architecture: str, dtype: str) -> None:
        import transformers

        self._config, self._dtype = config, dtype
        with explained(architecture):
            self._class = getattr(transformers, f"Flax{architecture}")

    @functools.cached_property
    def model(self) -> FlaxPreTrainedModel:
        """The transformers model, without weights."""
        with explained(self._class.__name__):
            return self._class(self._config, dtype=jnp.dtype(self._dtype), _do_init=False)

    @functools.cached_property
    def input_names(self) -> Sequence[str]:
        return list(inspect.signature(self._class.__call__).parameters)[1:]

    @property
    def can_generate(self) -> bool:
        return self._class.can_generate()

    @property
    def max_length(self) -> int | None:
        rows = getattr(self._config, "max_position_embeddings", None)
        if "roberta" in self._config.model_type:  # Its positions start after the id of the padding token.
            return rows - self._config.pad_token_id - 1
        return rows

    @functools.cached_property
    def shapes(self) -> Weights:
        flat = traverse_util.flatten_dict(self.model.params_shape_tree)
        if self._ignores_tying:
            del flat[_HEAD]
        return traverse_util.unflatten_dict(flat)

    @property
    def expected(self) -> Expected:
        shapes = {
            torch_name(path): jax.ShapeDtypeStruct([x.shape[axis] for axis in torch_axes(path, x.ndim)], x.dtype)
            for path, x in traverse_util.flatten_dict(self.shapes).items()
        }
        aliases = {alias: name for name in shapes for alias in _FURTHER_NAMES.get(name, ())}
        if self._config.tie_word_embeddings:
            aliases |= {head: name for name in filter(EMBEDDING.search, shapes) for head in _TIED_HEADS}
        in_blocks = [name for name in shapes if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))]
        defaults = {}
        if bias := shapes.get("final_logits_bias"):
            defaults["final_logits_bias"] = functools.partial(np.zeros, bias.shape, bias.dtype)
        return Expected(shapes, aliases, self._class.base_model_prefix, transposed=in_blocks, defaults=defaults)

    def arrange(self, tensors: Tensors) -> Weights:
        flat = {}
        for path, like in traverse_util.flatten_dict(self.shapes).items():
            flax_axes = np.argsort(torch_axes(path, like.ndim))
            flat[path] = np.ascontiguousarray(tensors.pop(torch_name(path)).transpose(flax_axes))
        return traverse_util.unflatten_dict(flat)

    def call(self, weights: Weights, args: Sequence[Any], kwargs: Mapping[str, Any], positions: int) -> Any:
        options = {"return_dict": True, **kwargs}
        method = getattr(self.model, options.pop("method", "__call__"))
        with self._true_rotary(positions):
            return method(*args, params=self._with_tied_head(weights), **options)

    def encode(self, weights: Weights, ids: ArrayLike, mask: ArrayLike) -> Array:
        with nn.intercept_methods(_embed_from_start):
            return self.model.encode(ids, mask, params=weights, return_dict=True)[0]

    def decode(
        self, weights: Weights, ids: AnyArray, mask: AnyArray, positions: AnyArray, cache: Cache
    ) -> tuple[Array, Cache]:
        encoded, slots = cache.encoded, mask.shape[1]
        options: dict[str, Any] = {"past_key_values": self._flax_cache(cache.past, *ids.shape)}
        prefix = ""
        if encoded:
            prefix, encoded = "decoder_", encoded._replace(projections=dict(encoded.projections))
            options.update(method="decode", encoder_outputs=(encoded.hidden,), encoder_attention_mask=encoded.mask)
        options[f"{prefix}attention_mask"] = mask
        if f"{prefix}position_ids" in self.input_names:  # The others take positions from the mask, or need none.
            options[f"{prefix}position_ids"] = positions
        with (
            nn.intercept_methods(_embed_from_start),
            nn.intercept_methods(functools.partial(self._project_once, encoded)),
        ):
            output = self.call(weights, [ids], options, slots)
        past = [x for x in jax.tree.leaves(output.past_key_values) if x.ndim]
        return output.logits, Cache(past, encoded)

    def _project_once(
        self, encoded: Encoded | None, call: Callable[..., Array], args: Any, kwargs: Any, site: Any
    ) -> Array:
        """Keeps cross-attention's keys and values in `encoded`. Flax models would compute them again at each step."""
        if not (encoded and isinstance(site.module, nn.Dense) and args and args[0] is encoded.hidden):
            return call(*args, **kwargs)
        path = "/".join(site.module.path)
        if path not in encoded.projections:
            encoded.projections[path] = call(*args, **kwargs)
        return encoded.projections[path].astype(self._dtype)

    def _flax_cache(self, past: list[Array], batch: int, new_tokens: int) -> Any:
        """The cache as transformers wants it: `past`, free slots for the new tokens, and where those start."""
        leaves, structure = jax.tree.flatten(self._cache_shapes)
        filled, remaining = past[0].shape[1] if past else 0, iter(past)

        def fill(like: jax.ShapeDtypeStruct) -> Array:
            if not like.ndim:
                return jnp.asarray(filled, like.dtype)
            free = jnp.zeros((batch, new_tokens, *like.shape[2:]), like.dtype)
            return jnp.concatenate([next(remaining).astype(like.dtype), free], 1) if past else free

        return structure.unflatten(map(fill, leaves))

    @functools.cached_property
    def _cache_shapes(self) -> Any:
        arguments = {}
        if "encoder_outputs" in inspect.signature(self.model.init_cache).parameters:
            arguments["encoder_outputs"] = (np.zeros((1, 1, self._config.hidden_size), np.float32),)
        return jax.eval_shape(lambda: self.model.init_cache(1, 1, **arguments))

    @property
    def _ignores_tying(self) -> bool:
        """Flax's Llama has an output layer of its own, whatever the configuration says."""
        return self._config.tie_word_embeddings and self._class.__name__ == "FlaxLlamaForCausalLM"

    def _with_tied_head(self, weights: Weights) -> Weights:
        if not self._ignores_tying:
            return weights
        return {**weights, "lm_head": {"kernel": weights["model"]["embed_tokens"]["embedding"].T}}

    @contextlib.contextmanager
    def _true_rotary(self, positions: int) -> Iterator[None]:
        """Flax's Llama fixes the rotary base at 10,000, whatever `rope_theta` says."""
        if self._config.model_type != "llama":
            yield
            return

        def table(_original: object, _length: int, width: int) -> Array:
            frequencies = self._config.rope_theta ** -(np.arange(0, width, 2) / width)
            angles = np.tile(np.outer(np.arange(positions), frequencies), 2)
            return jnp.asarray(np.concatenate([np.sin(angles), np.cos(angles)], -1)[:, None], np.float32)

        with _patching, swapped_attribute(inspect.getmodule(self._class), "create_sinusoidal_positions", table):
            yield
