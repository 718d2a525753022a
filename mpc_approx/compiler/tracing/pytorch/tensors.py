"""The tensors that a module sees while it is recorded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from mpc_approx.compiler.tracing.pytorch.recording import Variable


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)

    @property
    def extent(self) -> int:
        """The length of the smallest memory that holds it."""
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    def blank(self, device: str) -> torch.Tensor:
        return self.over(torch.empty(self.extent, dtype=self.dtype, device=device))

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        return memory.as_strided(self.shape, self.strides, self.offset)


class Refusal(NamedTuple):
    problem: str
    remedy: str


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views. JAX's arrays never change, so a write gives it a new value."""

    layout: Layout
    value: Variable | torch.Tensor
    read_only: Refusal | None = None

    def positions(self, view: Layout) -> np.ndarray:
        """For each element of a view, its index in the flattened value, or −1 if it lies outside."""
        indices = torch.full([max(self.layout.extent, view.extent)], -1)
        whole = self.layout.over(indices)
        whole.numpy()[...] = np.arange(whole.numel()).reshape(whole.shape)
        return view.over(indices).numpy()


class Traced(torch.Tensor):
    """A CPU tensor with no data of its own.

    Its value is a `Variable` if it depends on a weight or an input. Otherwise it is a real tensor, and public.
    """

    layout_in_memory: Layout
    memory: Memory
    value: Variable | torch.Tensor
    # The memory's value when this tensor's was taken from it. If that has changed, this one is out of date.
    taken_from: Variable | torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def make(layout: Layout, value: Variable | torch.Tensor, memory: Memory | None = None) -> Traced:
        tensor = torch.Tensor._make_wrapper_subclass(
            Traced, layout.shape, layout.strides, layout.offset, dtype=layout.dtype, device="cpu"
        )
        tensor.layout_in_memory, tensor.value = layout, value
        tensor.memory = memory or Memory(layout, value)
        tensor.taken_from = tensor.memory.value
        return tensor

    @property
    def is_known(self) -> bool:
        return not isinstance(self.memory.value, Variable)

    @property
    def known_value(self) -> torch.Tensor:
        assert not isinstance(self.value, Variable)
        return self.value

    def become(self, other: Traced) -> None:
        """Takes another tensor's shape and value, as `squeeze_` and the like do."""
        torch.Tensor.data.__set__(self, other)
        self.__dict__.update(other.__dict__)

    data = property(torch.Tensor.detach, become)

    def __getitem__(self, key: Any) -> torch.Tensor:
        """PyTorch would read the value of an index that has no axes. A secret one is looked up instead."""
        if (split := _split_secret_scalar(key, self.ndim)) is None:
            return super().__getitem__(key)
        indices, rest = split
        return torch.ops.aten.index(self, indices)[rest]

    def __setitem__(self, key: Any, value: Any) -> None:
        if (split := _split_secret_scalar(key, self.ndim)) is None:
            return super().__setitem__(key, value)
        indices, rest = split
        part = torch.ops.aten.index(self, indices)
        part[rest] = value
        torch.ops.aten.index_put_(self, indices, part)

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.ndim else self.item()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return np.array(self.tolist(), str(self.dtype).removeprefix("torch.")).reshape(self.shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __repr__(self) -> str:
        return f"Traced(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten._has_compatible_shallow_copy_type.default:  # `become` asks this.
            return True
        raise RuntimeError("A tensor from a module that is being recorded was used on another thread, or afterwards.")


def _split_secret_scalar(key: Any, rank: int) -> tuple[list[Traced | None], tuple[Any, ...]] | None:
    """A subscript's first secret integer, as indices for `aten.index`, and the subscript without it."""
    entries = key if isinstance(key, tuple) else (key,)
    for i, entry in enumerate(entries):
        if isinstance(entry, Traced) and not entry.is_known and not entry.ndim and entry.dtype != torch.bool:
            after_ellipsis = any(each is Ellipsis for each in entries[:i])
            axis = (
                rank - sum(map(_axes_indexed, entries[i:])) if after_ellipsis else sum(map(_axes_indexed, entries[:i]))
            )
            return [*[None] * axis, entry], entries[:i] + entries[i + 1 :]
    return None


def _axes_indexed(entry: Any) -> int:
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    return entry.ndim if isinstance(entry, torch.Tensor) and entry.dtype == torch.bool else 1
