"""The JAX function that stands for a PyTorch module."""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from mpc_approx.compiler.tracing import pickling
from mpc_approx.compiler.tracing.pytorch import arrays, saved, weights
from mpc_approx.compiler.tracing.pytorch.recorder import Recorder, as_state, known, variable
from mpc_approx.compiler.tracing.pytorch.recording import Recording, place, pruned
from mpc_approx.compiler.tracing.pytorch.tensors import Layout, Memory, Traced
from mpc_approx.compiler.tracing.secrecy import public, secret
from mpc_approx.errors import UsageError
from mpc_approx.support.arrays import is_array

Skeleton = weights.Skeleton | saved.SavedProgram

_RECORDINGS_KEPT = 32
# Recording sets flags of PyTorch's that all threads share.
_recording_lock = threading.RLock()


def convert(module: Any, examples: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[TorchFunction, dict[str, Any]]:
    skeleton, tensors = _separate(module)
    positional, template = len(examples), keywords
    if isinstance(skeleton, saved.SavedProgram):
        positional, template = len(skeleton.arguments[0]), {**skeleton.keywords, **keywords}
    settings = {name: value for name, value in template.items() if not any(map(_is_array, _leaves(value)))}
    for value in _leaves(settings):
        _setting(value)
    function = TorchFunction(skeleton, positional, [name for name in template if name not in settings], settings)
    if examples or keywords.keys() - settings.keys():
        function.recording(*examples, **keywords)
    values = {name: arrays.shape_of(x) if x.is_meta else arrays.to_numpy(x) for name, x in tensors.items()}
    return function, secret(values)


def _separate(module: Any) -> tuple[Skeleton, dict[str, torch.Tensor]]:
    if isinstance(module, str | os.PathLike):
        module = saved.load(module)
    if isinstance(module, torch.export.ExportedProgram):
        return saved.separate(module)
    if isinstance(module, torch.nn.Module):
        return weights.separate(module)
    raise UsageError(
        f"from_torch takes an nn.Module, a torch.export program or its path, not {type(module).__name__}. "
        "Put a function in the forward method of a module that holds its weights."
    )


class TorchFunction:
    """`function(weights, *inputs, **keywords)`. It records the module once for each shape of the inputs."""

    def __init__(self, skeleton: Skeleton, positional: int, keywords: list[str], settings: dict[str, Any]) -> None:
        self.skeleton, self.positional, self.keywords, self.settings = skeleton, positional, keywords, settings
        self.__name__ = skeleton.name
        self._recorded = functools.lru_cache(_RECORDINGS_KEPT)(self._record)

    def __reduce__(self) -> tuple[Any, ...]:
        """The module's hooks and local classes may close over its tensors, and cloudpickle would take those along."""
        remake = functools.partial(TorchFunction, self.skeleton, self.positional, self.keywords, self.settings)
        return _unpickled, (pickling.dumps_without_secrets(remake, small_too=True),)

    def __call__(self, weights: Mapping[str, Any], /, *inputs: Any, **keywords: Any) -> Any:
        recording = self.recording(*inputs, **keywords)
        _require_weights(recording, weights)
        given = filter(_is_array, _leaves(self._arguments(inputs, keywords)))
        return recording.replay(weights, [arrays.to_numpy(x) if isinstance(x, torch.Tensor) else x for x in given])

    def recording(self, /, *inputs: Any, **keywords: Any) -> Recording:
        leaves, tree = jax.tree.flatten(arrays.plain(self._arguments(inputs, keywords)))
        return self._recorded(tree, tuple(self._layout(x) if _is_array(x) else _setting(x) for x in leaves))

    def _arguments(self, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, Any]:
        """`prepare` and SPU pass inputs by position, so those past the examples' own stand for their keywords."""
        if not self.keywords:
            return tuple(inputs), {**self.settings, **keywords}
        names = [name for name in self.keywords if name not in keywords]
        inputs, extra = inputs[: self.positional], inputs[self.positional :]
        if len(extra) > len(names):
            raise UsageError(
                f"Too many inputs. As in its examples, the function takes {self.positional} by position, then: "
                f"{', '.join(self.keywords)}."
            )
        return tuple(inputs), {**self.settings, **dict(zip(names, extra, strict=False)), **keywords}

    def _layout(self, array: Any) -> Layout:
        """How the module sees an input. JAX narrows what PyTorch keeps in 64 bits, so those types are restored."""
        dtype = array.dtype if isinstance(array, torch.Tensor) else arrays.torch_dtype(np.dtype(array.dtype))
        if dtype.is_floating_point:
            dtype = self._float_dtype
        return Layout.of(torch.empty(array.shape, dtype=torch.int64 if dtype == torch.int32 else dtype, device="meta"))

    @functools.cached_property
    def _float_dtype(self) -> torch.dtype:
        floats = {each.layout.dtype for each in self.skeleton.tensors if each.layout.dtype.is_floating_point}
        return torch.float64 if floats == {torch.float64} else torch.float32

    def _record(self, tree: Any, leaves: tuple[Any, ...]) -> Recording:
        recorder = Recorder()
        with _recording_lock, torch.inference_mode():
            tensors = {each.name: _stand_in(each) for each in self.skeleton.tensors}
            inputs = [Traced.make(x, variable(x)) if isinstance(x, Layout) else x.value for x in leaves]
            variables = [x.value for x in inputs if isinstance(x, Traced)]
            try:
                with recorder.recording():
                    output = self.skeleton.run(tensors, recorder.paths, *tree.unflatten(inputs))
            except UsageError:
                raise
            except Exception as error:
                shapes = ", ".join(str(x.shape) for x in variables)
                raise UsageError(
                    f"{self.skeleton.name} fails in {place(recorder.paths[-1])} on inputs of shapes {shapes}. "
                    f"{type(error).__name__}: {error}"
                ) from error
            output = jax.tree.map(functools.partial(_returned, recorder), arrays.plain(output, omit=_is_cache))
        secret = {name: x.memory.value for name, x in tensors.items() if not x.is_known}
        return pruned(secret, variables, recorder.steps, output)


@dataclasses.dataclass(frozen=True)
class _Setting:
    """An input that is no array. Its type tells 1 from 1.0 and True."""

    kind: type
    value: Any


def _unpickled(pickled: bytes) -> TorchFunction:
    return pickling.loads(pickled)()


def _setting(value: Any) -> _Setting:
    if not (callable(value) or isinstance(value, int | float | str | enum.Enum | torch.dtype | torch.device)):
        raise UsageError(
            f"An input is a {type(value).__name__}. Pass arrays, alone or in tuples, lists and dicts, and build other "
            "objects from them in the forward method of a wrapping module."
        )
    return _Setting(type(value), value)


def _stand_in(held: weights.Held) -> Traced:
    read_only = as_state(repr(held.name))
    if held.values is not None:
        return known(torch.from_numpy(held.values.copy()), copy=False, read_only=read_only)
    value = variable(held.layout)
    return Traced.make(held.layout, value, Memory(held.layout, value, read_only))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) or is_array(leaf)


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(arrays.plain(tree))


def _is_cache(value: Any) -> bool:
    """Whether it is the key-value cache that transformers returns unasked, which must not be revealed."""
    return any(
        (kind.__module__, kind.__name__) == ("transformers.cache_utils", "Cache") for kind in type(value).__mro__
    )


def _returned(recorder: Recorder, leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor | int | float):
        raise UsageError(
            f"The module returns a {type(leaf).__name__}. Wrap it in one that returns tensors, alone or nested."
        )
    return recorder.operand(leaf) if isinstance(leaf, torch.Tensor) else public(np.asarray(leaf))


def _require_weights(recording: Recording, given: Any) -> None:
    if not isinstance(given, Mapping):
        raise UsageError(f"The first argument must be the weights that from_torch gave, not {type(given).__name__}.")
    for name, expected in recording.weights.items():
        if name not in given:
            raise UsageError(f"The weights lack {name!r}. Pass those that from_torch gave.")
        if jnp.shape(given[name]) != expected.shape:
            raise UsageError(f"The weight {name!r} has shape {jnp.shape(given[name])}, not {expected.shape}.")
