"""Reads weights in PyTorch's or Flax's layout, without PyTorch and without a random initialisation first."""

from __future__ import annotations

import json
import types
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from safetensors import safe_open

from mpc_approx.errors import UsageError


def read(source: str, model: Any, shapes: Any) -> Any:
    paths = _pytorch_safetensors(source)
    if paths:
        from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

        tensors: dict[str, np.ndarray] = {}
        for path in paths:
            with safe_open(path, "numpy") as file:
                tensors.update((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118
        layout = types.SimpleNamespace(base_model_prefix=model.base_model_prefix, params=model.params_shape_tree)
        tree = convert_pytorch_state_dict_to_flax(tensors, layout)
    else:
        _, tree = type(model).from_pretrained(source, config=model.config, _do_init=False)
    found, needed = traverse_util.flatten_dict(tree), traverse_util.flatten_dict(shapes)

    # transformers would fill the first kind with random numbers, and drop the second.
    missing = [key for key in needed if key not in found or found[key].shape != needed[key].shape]
    ignored = [key for key in found if key not in needed and key[-1] == "bias" and (*key[:-1], "kernel") in needed]
    for keys, problem in (missing, "lacks"), (ignored, "has a weight that Flax would ignore:"):
        if keys:
            raise UsageError(
                f"The checkpoint {source!r} {problem} {'/'.join(keys[0])}. Use weights that match the configuration."
            )
    return traverse_util.unflatten_dict(
        {key: np.asarray(jnp.asarray(found.pop(key), needed[key].dtype)) for key in needed}
    )


def _pytorch_safetensors(source: str) -> list[str]:
    from transformers.utils import cached_file

    index = cached_file(source, "model.safetensors", _raise_exceptions_for_missing_entries=False)
    paths = [index] if index else []
    if not paths and (
        index := cached_file(source, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
    ):
        paths = [
            cached_file(source, name)
            for name in sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        ]
    if not paths:
        return []
    with safe_open(paths[0], "numpy") as file:
        return [] if (file.metadata() or {}).get("format") == "flax" else paths
