"""Where transformers' Flax classes depart from the checkpoint without saying so: we mend it, or refuse."""

from __future__ import annotations

import contextlib
import inspect
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from mpc_approx.errors import UsageError
from mpc_approx.support.interception import swapped_attribute

# Settings that do not change a forward pass, or that this module takes care of.
_HARMLESS = re.compile(
    r"^_|drop|^use_|^output_|return_dict|^summary_|_token_id$|^init|label|problem_type|chunk|checkpointing|dtype"
    r"|^tie_|^rope_theta$|^head_dim$|^reorder_and_upcast_attn$|^pretraining_tp$|^is_decoder$|^is_encoder_decoder$"
)
_HEAD = ("lm_head", "kernel")
_patching = threading.RLock()


def require_faithful(config: Any, flax_class: type) -> None:
    """Refuses a setting that is off its default, and that the PyTorch source reads but the Flax source does not."""
    flax_file = Path(inspect.getfile(flax_class))
    torch_file = flax_file.with_name(flax_file.name.replace("_flax", ""))
    read_by_torch = (
        set(re.findall(r"config(?:\.|, \")(\w+)", torch_file.read_text("utf-8"))) if torch_file.exists() else set()
    )
    unread = read_by_torch - set(re.findall(r"config(?:\.|, \")(\w+)", flax_file.read_text("utf-8")))
    defaults, given = type(config)().to_dict(), config.to_dict()
    changed = [
        key
        for key in sorted(unread)
        if not _HARMLESS.search(key)
        and given.get(key) != defaults.get(key)
        and key not in config.attribute_map.values()
    ]
    if "head_dim" in unread and given.get("head_dim") not in (None, config.hidden_size // config.num_attention_heads):
        changed.append("head_dim")
    changed += [key for key in ("rope_scaling", "quantization_config") if given.get(key) and key not in changed]
    if changed:
        settings = ", ".join(f"{key}={given[key]!r}" for key in changed)
        raise UsageError(
            f"{flax_class.__name__} ignores {settings}, so its output would be wrong. Choose a checkpoint without that."
        )


@contextlib.contextmanager
def true_rotary(config: Any, module: Any, positions: int) -> Iterator[None]:
    """Flax's Llama, Mistral and Gemma fix the rotary base at 10,000, whatever `rope_theta` says."""
    if not hasattr(config, "rope_theta") or not hasattr(module, "create_sinusoidal_positions"):
        yield
        return

    def table(_original: Any, _length: int, width: int) -> Any:
        angles = np.tile(np.outer(np.arange(positions), config.rope_theta ** -(np.arange(0, width, 2) / width)), 2)
        return jnp.asarray(np.concatenate([np.sin(angles), np.cos(angles)], -1)[:, None], np.float32)

    with _patching, swapped_attribute(module, "create_sinusoidal_positions", table):
        yield


def _untied_embedding(config: Any, shapes: Any) -> tuple[str, ...] | None:
    """The embedding that the checkpoint ties to the output layer, if the Flax class does not tie them."""
    flat = traverse_util.flatten_dict(shapes)
    if not config.tie_word_embeddings or _HEAD not in flat:
        return None
    return next((key for key in flat if key[-1] == "embedding" and flat[key].shape == flat[_HEAD].shape[::-1]), None)


def without_tied(config: Any, shapes: Any) -> Any:
    flat = traverse_util.flatten_dict(shapes)
    if _untied_embedding(config, shapes):
        del flat[_HEAD]
    return traverse_util.unflatten_dict(flat)


def with_tied(config: Any, shapes: Any, weights: Any) -> Any:
    flat = traverse_util.flatten_dict(weights)
    if embedding := _untied_embedding(config, shapes):
        flat[_HEAD] = flat[embedding].T
    return traverse_util.unflatten_dict(flat)
