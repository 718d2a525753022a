"""Reads a checkpoint's files into arrays with PyTorch's names and axes. No file can make it run code."""

from __future__ import annotations

import pickle
from pathlib import Path

import numpy as np
import safetensors
from flax import serialization, traverse_util

from mpc_approx.errors import UsageError
from mpc_approx.models.repository import Repository, explained, require_torch

Tensors = dict[str, np.ndarray]

# In order of preference. Each may instead be in shards, which `NAME.index.json` lists.
MODEL_FILES = ("model.safetensors", "flax_model.msgpack", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def find(repository: Repository, filenames: tuple[str, ...]) -> list[str]:
    """The paths of the first of these files that is there, or of its shards."""
    for filename in filenames:
        if path := repository.find(filename):
            return [path]
        if index := repository.read_json(f"{filename}.index.json"):
            with explained(repository.name):
                shards = {name: repository.find(name) for name in sorted(set(index["weight_map"].values()))}
            if missing := [name for name, path in shards.items() if path is None]:
                raise UsageError(f"The checkpoint {repository.name!r} lacks the file {missing[0]}. Restore it.")
            return [path for path in shards.values() if path]
    return []


def read(paths: list[str]) -> Tensors:
    tensors: Tensors = {}
    for path in paths:
        with explained(path):
            tensors |= _READERS[Path(path).suffix](path)
    return tensors


def is_from_flax(path: str) -> bool:
    if not path.endswith(".safetensors"):
        return path.endswith(".msgpack")
    with safetensors.safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("format") == "flax"


def torch_name(flax_path: tuple[str, ...]) -> str:
    *modules, leaf = flax_path
    return ".".join([*modules, "weight" if leaf in ("kernel", "scale", "embedding") else leaf])


def torch_axes(flax_path: tuple[str, ...], rank: int) -> tuple[int, ...]:
    """The transposition that takes a Flax weight to PyTorch's layout, where a kernel is (outputs, inputs, *window)."""
    return (rank - 1, rank - 2, *range(rank - 2)) if flax_path[-1] == "kernel" else tuple(range(rank))


def _from_flax(flat: dict[tuple[str, ...], np.ndarray]) -> Tensors:
    return {torch_name(path): array.transpose(torch_axes(path, array.ndim)) for path, array in flat.items()}


def _read_safetensors(path: str) -> Tensors:
    # NumPy knows bfloat16 by name, since JAX has registered it.
    with safetensors.safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if is_from_flax(path):
        return _from_flax({tuple(name.split(".")): array for name, array in tensors.items()})
    return tensors


def _read_msgpack(path: str) -> Tensors:
    tree = serialization.msgpack_restore(Path(path).read_bytes())
    # A shard's keys are whole paths, with slashes.
    flat = traverse_util.flatten_dict(tree, sep="/")
    return _from_flax({tuple(name.split("/")): array for name, array in flat.items()})


def _read_pickle(path: str) -> Tensors:
    require_torch(f"{Path(path).name} is in PyTorch's own format")
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} is damaged, or holds more than weights, and a checkpoint's code is never run. "
            "Use a copy in the safetensors format."
        ) from None
    return {name: (x.float() if x.is_floating_point() else x).detach().numpy() for name, x in state.items()}


_READERS = {".safetensors": _read_safetensors, ".msgpack": _read_msgpack, ".bin": _read_pickle}
