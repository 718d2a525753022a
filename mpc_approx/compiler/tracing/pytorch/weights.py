"""Separates a module from its weights.

Every tensor that a module holds is a weight, be it a parameter, a buffer or a plain attribute. There are two
exceptions: one that is marked with `mpc_approx.public`, and one that transformers provably computes from the
configuration alone, such as rotary frequencies.
"""

from __future__ import annotations

import contextlib
import copy
import copyreg
import functools
import inspect
import io
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from mpc_approx.compiler.tracing.pytorch import arrays
from mpc_approx.compiler.tracing.pytorch.tensors import Layout
from mpc_approx.compiler.tracing.secrecy import is_concrete_array, is_public, looks_secret, public
from mpc_approx.errors import UsageError

# These are not copied. Local classes and lambdas could not be.
_BY_REFERENCE = (
    type,
    types.FunctionType,
    types.ModuleType,
    weakref.ref,
    type(threading.Lock()),
    type(threading.RLock()),
)


@dataclass(frozen=True)
class Held:
    """A tensor of a module. Only a public one has its values here."""

    name: str
    layout: Layout
    values: np.ndarray | None = None

    @staticmethod
    def in_public(name: str, tensor: torch.Tensor) -> Held:
        copied = tensor.detach().to(arrays.widened(tensor.dtype), copy=True)
        return Held(name, Layout.of(copied), public(arrays.to_numpy(copied)))


@dataclass(frozen=True)
class Skeleton:
    """A module without its weights.

    It is kept as a pickle, because pickling visits all that the module holds, however deeply, and so misses no tensor.
    """

    name: str
    pickled: bytes
    parts: list[Any]  # What the pickle refers to by number.

    @property
    def tensors(self) -> list[Held]:
        return [part for part in self.parts if isinstance(part, Held)]

    def run(self, tensors: dict[str, torch.Tensor], paths: list[str], args: Any, kwargs: Any) -> Any:
        """Calls a fresh copy of the module, with these tensors. The running module's path is kept on top of `paths`."""
        parts = [tensors[part.name] if isinstance(part, Held) else part for part in self.parts]
        module = _Unpickler(self.pickled, parts).load()
        for name, each in module.named_modules():
            each.register_forward_pre_hook(functools.partial(_enter, paths, name.replace(".", "/")), prepend=True)
            each.register_forward_hook(functools.partial(_leave, paths))
        return module(*args, **kwargs)


def _enter(paths: list[str], path: str, *_: Any) -> None:
    paths.append(path)


def _leave(paths: list[str], *_: Any) -> None:
    paths.pop()


def separate(module: nn.Module) -> tuple[Skeleton, dict[str, torch.Tensor]]:
    """The module's skeleton, and its weights by name. A tied weight goes by its first name."""
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise UsageError("TorchScript cannot be converted. Pass the original nn.Module, or a torch.export program.")
    if isinstance(module, torch.fx.GraphModule):
        raise UsageError("This is an FX graph. Pass the original nn.Module, or the torch.export program itself.")
    saved = module.state_dict(keep_vars=True)
    names: dict[int, str] = {}
    for name, tensor in [*saved.items(), *module.named_parameters(), *_attributes(module)]:
        names.setdefault(id(tensor), name)
    learnt = {id(tensor) for tensor in (*saved.values(), *module.parameters())}
    rebuild = functools.cache(_rebuilt)
    weights: dict[str, torch.Tensor] = {}

    def hold(tensor: torch.Tensor) -> Held:
        if isinstance(tensor, nn.parameter.UninitializedTensorMixin):
            raise UsageError("The module has lazy layers whose shapes are still unknown. Run it once first.")
        name = names.get(id(tensor), f"(tensor {len(weights)})")
        if id(tensor) in names and id(tensor) not in learnt:
            computed = _from_configuration(module, name, rebuild)
            if computed is not None and _is_same(tensor, computed):
                return Held.in_public(name, computed)
        return held(name, tensor, weights)

    pickler = _Pickler(hold)
    try:
        pickler.dump(module)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(f"The module holds something that cannot be copied ({error}). Remove it first.") from None
    return Skeleton(type(module).__name__, pickler.file.getvalue(), pickler.parts), weights


def held(name: str, tensor: torch.Tensor, weights: dict[str, torch.Tensor]) -> Held:
    """Keeps a tensor that is marked as public, and moves any other to `weights`."""
    if is_public(tensor):
        if tensor.is_meta:
            raise UsageError(f"{name!r} is marked as public, so every party needs its values, but it is on meta.")
        return Held.in_public(name, tensor)
    weights[name] = tensor
    return Held(name, Layout.of(torch.empty(tensor.shape, dtype=arrays.widened(tensor.dtype), device="meta")))


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or threading.get_ident() != thread:  # One that is being tied must stay the same object.
            return parameter
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _attributes(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_buffers()
    for path, each in module.named_modules():
        for name, value in vars(each).items():
            if isinstance(value, torch.Tensor):
                yield f"{path}.{name}".lstrip("."), value


def _from_configuration(module: nn.Module, name: str, rebuild: Callable[[nn.Module], Any]) -> torch.Tensor | None:
    """The value that transformers gives this tensor when it builds the nearest module round it that has a `config`."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        fresh = rebuild(module.get_submodule(".".join(parts[:depth])))
        if fresh is not None:
            value = functools.reduce(lambda owner, part: getattr(owner, part, None), parts[depth:], fresh)
            return value if isinstance(value, torch.Tensor) and not value.is_meta else None
    return None


def _rebuilt(module: nn.Module) -> nn.Module | None:
    kind = type(module)
    if not kind.__module__.startswith("transformers.") or not hasattr(module, "config"):
        return None
    try:
        inspect.signature(kind).bind(config=module.config)
    except TypeError:  # It takes more than a configuration.
        return None
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), parameters_on_meta():
        return kind(config=copy.deepcopy(module.config))


def _is_same(tensor: torch.Tensor, computed: torch.Tensor) -> bool:
    return tensor.shape == computed.shape and (tensor.is_meta or torch.equal(tensor.cpu(), computed.to(tensor.dtype)))


class _Pickler(pickle.Pickler):
    """Sets tensors and code aside in `parts`."""

    def __init__(self, hold: Callable[[torch.Tensor], Held]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.parts: list[Any] = []
        self._hold = hold
        self._numbers: dict[int, int] = {}
        self._seen: list[Any] = []  # Keeps each id in use.

    def persistent_id(self, value: Any) -> int | None:
        if is_concrete_array(value) and not is_public(value) and looks_secret(value):
            raise UsageError(
                f"The module holds a NumPy or JAX array of shape {value.shape}, which every party would see. "
                "Register it as a buffer, which keeps it secret, or mark it with mpc_approx.public."
            )
        if not isinstance(value, (torch.Tensor, *_BY_REFERENCE)):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.parts)
            self._seen.append(value)
            self.parts.append(self._hold(value) if isinstance(value, torch.Tensor) else value)
        return self._numbers[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # Its own method refuses.
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._parts = parts

    def persistent_load(self, number: int) -> Any:
        return self._parts[number]
