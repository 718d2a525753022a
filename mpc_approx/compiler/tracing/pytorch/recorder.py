"""Runs PyTorch code on tensors without values, and notes the operations that reach PyTorch's dispatcher.

`torch.export` sees the same operations, but with its decompositions it takes ten seconds for a model of thirty layers.
Here each shape is worked out once, and only operations that the table lacks are decomposed. Whatever depends on no
weight and no input is computed for real, so masks and positions become constants, and code may branch on them.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mpc_approx.compiler.graph import hashable
from mpc_approx.compiler.tracing.pytorch import arrays
from mpc_approx.compiler.tracing.pytorch.operations import OPERATIONS
from mpc_approx.compiler.tracing.pytorch.recording import Step, Variable, leaves_of, map_leaves, place
from mpc_approx.compiler.tracing.pytorch.tensors import Layout, Memory, Refusal, Traced
from mpc_approx.compiler.tracing.secrecy import is_public, looks_secret, public
from mpc_approx.errors import UnsupportedError, UsageError
from mpc_approx.kernels.rows import compact
from mpc_approx.support.interception import swapped_attribute

aten = torch.ops.aten
Operation = Any  # One overload of an operator, such as `aten.add.Tensor`.

# These read only their operand's shape and dtype.
_LIKE = {
    "empty_like", "zeros_like", "ones_like", "full_like",
    "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full",
}  # fmt: skip
# A check of a secret would reveal its outcome.
_CHECKS = {"_assert_async", "_assert_tensor_metadata"}
_COPIES = {"to", "_to_copy", "detach", "detach_"}
_EVAL = "If the module is in training mode, call its eval() first."


class Recorder(TorchDispatchMode):
    """Attributes: `steps` so far, and `paths`, whose last entry names the module that is running."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.paths = [""]
        self._layouts: dict[Any, Any] = {}
        self._copies_from_outside: list[torch.Tensor] = []
        self._draws: dict[Memory, UnsupportedError] = {}
        self._made_by: dict[Variable, Step] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # In inference mode, composite operations such as `linear` arrive whole.
        with torch.inference_mode(), _as_if_exporting(), self:
            yield

    def __torch_dispatch__(self, operation: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            return self._lift(args[0])
        if _family(operation) in _COPIES and not isinstance(args[0], Traced) and not is_public(args[0]):
            self._copies_from_outside.append(operation(*args, **kwargs or {}))  # `torch.tensor(array)` does this.
            return self._copies_from_outside[-1]
        args, kwargs = map_leaves(self._adopt, (args, kwargs or {}))
        if _is_composite(operation) and _name(operation) not in OPERATIONS and not _is_plain(operation, args, kwargs):
            with self:
                return operation.decompose(*args, **kwargs)
        if _is_random(operation, args):
            return self._draw(operation, args, kwargs)
        if operation._schema.is_mutable:
            return self._mutate(operation, args, kwargs)
        if _family(operation) in _LIKE:
            args = (known(args[0].layout_in_memory.blank("cpu"), copy=False), *args[1:])
        if all(x.is_known for x in leaves_of((args, kwargs), Traced)):
            return self._compute(operation, args, kwargs)
        return None if _family(operation) in _CHECKS else self._trace(operation, args, kwargs)

    def operand(self, leaf: Any) -> Any:
        """An argument as a step holds it."""
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensor = self._adopt(leaf)
        if tensor.taken_from is not tensor.memory.value:
            tensor.value, tensor.taken_from = self._read(tensor.memory, tensor.layout_in_memory), tensor.memory.value
        return _snapshot(tensor.value)

    def _lift(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor from Python's or NumPy's data. If those may be learnt, it stays as it is, and will need a mark."""
        if isinstance(tensor, Traced):  # In a saved program.
            with self:
                return tensor.clone()
        is_copy = any(tensor is each for each in self._copies_from_outside)
        return known(tensor) if is_harmless_literal(tensor) and not is_copy else tensor

    def _adopt(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and not isinstance(leaf, Traced):
            if not is_public(leaf):
                raise UsageError(
                    f"A tensor of shape {tuple(leaf.shape)}, used in {place(self.paths[-1])}, comes from outside the "
                    "module, so every party would see it. If it is secret, register it as a buffer or pass it in. If "
                    "not, mark the tensor with mpc_approx.public."
                )
            return known(leaf, read_only=as_state("a public tensor"))
        if isinstance(leaf, Traced) and leaf.memory in self._draws:
            raise self._draws[leaf.memory]
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        return arrays.widened(leaf) if isinstance(leaf, torch.dtype) else leaf

    def _draw(self, operation: Operation, args: Any, kwargs: Any) -> Traced:
        """Some models draw a number in every mode, and use it only in training. So this one fails when it is read."""
        error = UnsupportedError(
            str(operation),
            self.paths[-1],
            "draws random numbers, as dropout does",
            f"{_EVAL} Otherwise draw them outside, and pass them in.",
        )
        if leaves_of((args, kwargs), Traced):
            raise error
        layout = self._result_layouts(operation, args, kwargs | {"device": torch.device("meta")})
        tensor = Traced.make(layout, variable(layout))
        self._draws[tensor.memory] = error
        return tensor

    def _compute(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        """Runs an operation on public values."""
        operands = leaves_of((args, kwargs), Traced)
        args, kwargs = map_leaves(lambda x: x.value if isinstance(x, Traced) else x, (args, kwargs))

        def wrap(result: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                return result
            for x in operands:
                if result.untyped_storage() is x.value.untyped_storage():
                    return x if result is x.value else Traced.make(Layout.of(result), result, x.memory)
            if "empty" in _family(operation):
                result.zero_()  # Freed memory may hold weights, which must not become a constant.
            return known(result, copy=False)

        return map_leaves(wrap, operation(*args, **kwargs))

    def _trace(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        """Notes an operation on a weight or an input."""
        if operation in (aten.index.Tensor, aten.index_put.default):
            args = (args[0], _masks_as_indices(args[1]), *args[2:])
        if self._needs_values(operation, args):
            raise UnsupportedError(
                str(operation),
                self.paths[-1],
                "makes a branch or a shape depend on the values of a secret tensor, which would reveal them",
                "Compute both sides and choose with torch.where or torch.cond, or multiply by a mask.",
            )
        if operation in (aten.mm.default, aten.addmm.default) and (unflattened := self._unflattened(args[-2])):
            return self._on_unflattened_rows(operation, unflattened, args, kwargs)
        if operation is aten.view.default:
            return self._view(*args)
        if _name(operation) in OPERATIONS:
            layouts = self._result_layouts(operation, args, kwargs)
            return self._note(_name(operation), args, kwargs, layouts, args[0].memory if operation.is_view else None)
        if operation in (aten.as_strided.default, aten.diagonal.default, aten.unfold.default):
            layout = self._result_layouts(operation, args, kwargs)
            return Traced.make(layout, self._read(args[0].memory, layout), args[0].memory)
        return self._decompose(operation, args, kwargs)

    def _view(self, x: Traced, shape: Sequence[int]) -> Traced:
        """Kernels for real devices may lay a result out otherwise than the meta device, and so allow other views."""
        try:
            return self._note("view", [x], {}, self._result_layouts(aten.view.default, (x, shape), {}), x.memory)
        except RuntimeError:
            copy = self._note("view", [x], {}, self._result_layouts(aten.reshape.default, (x, shape), {}))
        for memory in x.memory, copy.memory:
            memory.read_only = Refusal("writes through a view that depends on the device", "Use reshape, not view.")
        return copy

    def _needs_values(self, operation: Operation, args: Any) -> bool:
        if operation is aten.index.Tensor:
            return any(index.dtype == torch.bool for index in leaves_of(args[1], Traced))
        if operation is aten.one_hot.default:
            return len(args) < 2 or args[1] < 0
        return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operation.tags)

    def _decompose(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        result = NotImplemented
        if operation in _decompositions():
            with self:
                result = _decompositions()[operation](*args, **kwargs)
        if result is NotImplemented:
            raise UnsupportedError(
                str(operation),
                self.paths[-1],
                "is one of PyTorch's that we lack",
                "Write that step with other operations, or do it in the clear, before or after the module.",
            )
        return result

    def _result_layouts(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        """Asks PyTorch's meta device, once for all layers that are alike."""
        described = map_leaves(lambda x: x.layout_in_memory if isinstance(x, Traced) else (type(x), x), (args, kwargs))
        key = operation, hashable(described)
        if key not in self._layouts:
            args, kwargs = map_leaves(_on_meta, (args, kwargs))
            self._layouts[key] = map_leaves(Layout.of, operation(*args, **kwargs))
        return self._layouts[key]

    def _note(self, name: str, args: Any, kwargs: Any, results: Any, memory: Memory | None = None) -> Any:
        args, kwargs = map_leaves(self.operand, (args, kwargs))
        tensors = map_leaves(lambda y: Traced.make(y, variable(y), memory), results)
        self._add(Step(name, args, kwargs, map_leaves(lambda y: y.value, tensors), self.paths[-1]))
        return tensors

    def _add(self, step: Step) -> Any:
        self.steps.append(step)
        if isinstance(step.results, Variable):
            self._made_by[step.results] = step
        return step.results

    def _unflattened(self, matrix: Traced) -> Variable | None:
        """The array whose leading axes were merged to make this matrix, if there is one."""
        step = None if matrix.is_known else self._made_by.get(self.operand(matrix))
        source = step.args[0] if step and step.operation in ("view", "_unsafe_view") else None
        return source if isinstance(source, Variable) and source.shape[-1:] == matrix.shape[-1:] else None

    def _on_unflattened_rows(self, operation: Operation, rows: Variable, args: Any, kwargs: Any) -> Traced:
        """PyTorch flattens a batch round a dense layer. The compiler folds and prunes only where it is left whole."""
        flat = self._result_layouts(operation, args, kwargs)
        product = Variable((*rows.shape[:-1], flat.shape[-1]), rows.dtype)
        operands = map_leaves(self.operand, (*args[:-2], rows, args[-1]))
        if len(args) == 3 and math.prod(args[0].shape[:-1]) != 1:  # An addend with rows of its own.
            return self._note(_name(operation), args, kwargs, flat)
        self._add(Step(_name(operation), operands, kwargs, product, self.paths[-1]))
        return self._note("view", [product], {}, flat)

    def _mutate(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        """Runs an in-place operation, or one with `out=`, as its pure form and a write."""
        written = [each.name for each in operation._schema.arguments if each.alias_info and each.alias_info.is_write]
        target = kwargs.get(written[0], args[0] if args else None)
        family = _family(operation)
        if family == "detach_":
            return target
        is_view = torch.Tag.inplace_view in operation.tags
        operands = leaves_of((args, kwargs), Traced)
        if len(written) == 1 and isinstance(target, Traced):
            if target.memory.read_only and not is_view:
                raise UnsupportedError(str(operation), self.paths[-1], *target.memory.read_only)
            if all(x.is_known for x in operands) and not is_view and written[0] not in kwargs:
                return self._compute(operation, args, kwargs)
            pure = family if written[0] in kwargs else family.replace("__i", "__") if "__" in family else family[:-1]
            if operation.namespace == "aten" and hasattr(aten, pure) and not family.startswith(("resize", "set_")):
                with self:
                    result = getattr(aten, pure)(
                        *args, **{name: x for name, x in kwargs.items() if name not in written}
                    )
                    result = result.to(target.dtype)
                if is_view or (written[0] in kwargs and not target.numel()):  # An empty `out` takes any shape.
                    target.become(result)
                else:
                    self._write(target, result)
                return target
        return self._decompose(operation, args, kwargs)

    def _write(self, target: Traced, value: Traced) -> None:
        memory, layout = target.memory, target.layout_in_memory
        if value.shape != target.shape:
            raise RuntimeError(f"A result of shape {tuple(value.shape)} cannot be written to one of {layout.shape}.")
        if not target.numel():
            return
        if target.is_known and value.is_known:
            target.known_value.copy_(value.known_value)
            return
        if layout == memory.layout:
            step = Step("clone", [self.operand(value)], {}, variable(layout), self.paths[-1])
        else:
            operands = _snapshot(memory.value), memory.positions(layout), self.operand(value)
            step = Step("write_view", operands, {}, variable(memory.layout), self.paths[-1])
        memory.value = self._add(step)

    def _read(self, memory: Memory, layout: Layout) -> Any:
        if layout == memory.layout:
            return memory.value
        positions = memory.positions(layout)
        if np.any(positions < 0):
            raise RuntimeError("A view reaches outside its tensor.")
        return self._add(Step("read_view", (memory.value, positions), {}, variable(layout), self.paths[-1]))


def as_state(what: str) -> Refusal:
    return Refusal(
        f"changes {what}, and a JAX function keeps no state",
        f"{_EVAL} Otherwise pass the state in, and return its new value.",
    )


def variable(layout: Layout) -> Variable:
    return Variable(layout.shape, arrays.numpy_dtype(layout.dtype))


def is_harmless_literal(tensor: torch.Tensor) -> bool:
    """Whether it holds too few values to be a weight, or is a list of indices or sizes that is not NumPy's memory."""
    is_index_list = tensor.dtype == torch.int64 and tensor.untyped_storage().resizable()
    return is_index_list or not looks_secret(arrays.to_numpy(tensor))


def known(tensor: torch.Tensor, *, copy: bool = True, read_only: Refusal | None = None) -> Traced:
    """A public tensor. The module may write to it, so by default it gets memory of its own."""
    tensor = tensor.detach().to("cpu", arrays.widened(tensor.dtype), copy=copy)
    return Traced.make(Layout.of(tensor), tensor, Memory(Layout.of(tensor), tensor, read_only))


def _snapshot(value: Variable | torch.Tensor) -> Variable | np.ndarray:
    """Later writes to a public tensor must not change the steps that have read it."""
    if isinstance(value, Variable):
        return value
    return public(np.broadcast_to(np.array(compact(arrays.to_numpy(value))), value.shape))


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, Traced):
        memory = torch.empty(
            max(leaf.memory.layout.extent, leaf.layout_in_memory.extent), dtype=leaf.dtype, device="meta"
        )
        return leaf.layout_in_memory.over(memory)
    return torch.device("meta") if isinstance(leaf, torch.device) else leaf


def _masks_as_indices(indices: Sequence[Traced | None]) -> tuple[Traced | None, ...]:
    """Replaces each public Boolean mask among the indices by the positions that it selects."""
    result: list[Traced | None] = []
    for index in indices:
        if index is not None and index.is_known and index.dtype == torch.bool:
            result += map(known, index.known_value.nonzero(as_tuple=True))
        else:
            result.append(index)
    return tuple(result)


def _family(operation: Operation) -> str:
    return operation.overloadpacket.__name__


@functools.cache
def _name(operation: Operation) -> str:
    """Its key in the table."""
    return str(operation).removeprefix("aten.").removesuffix(".default")


@functools.cache
def _is_composite(operation: Operation) -> bool:
    return operation.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def _is_random(operation: Operation, args: Sequence[Any]) -> bool:
    if operation is aten.scaled_dot_product_attention.default:
        return any(args[4:5])  # Its dropout.
    if operation is aten.native_dropout.default:
        return args[2] is not False
    return torch.Tag.nondeterministic_seeded in operation.tags


def _is_plain(operation: Operation, args: Any, kwargs: Any) -> bool:
    """Whether it can simply be run: on public values alone, with no writes and no random numbers."""
    if operation._schema.is_mutable or torch.Tag.nondeterministic_seeded in operation.tags:
        return False
    return all(x.is_known for x in leaves_of((args, kwargs), Traced))


@functools.cache
def _decompositions() -> Any:
    """PyTorch's own, into its core operations."""
    return torch.export.default_decompositions()


def both_branches(predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any] = ()) -> Any:
    """`torch.cond`. On a secret predicate both branches run, so that nobody learns which was taken."""
    if not isinstance(predicate, Traced) or predicate.is_known:
        return (if_true if predicate else if_false)(*operands)
    choose = functools.partial(torch.where, predicate.reshape(()).bool())
    return jax.tree.map(choose, if_true(*operands), if_false(*operands))


@contextlib.contextmanager
def _as_if_exporting() -> Iterator[None]:
    """Turns off short cuts that look at values, such as those of transformers, and fused kernels for the CPU."""
    with contextlib.ExitStack() as undo:
        for flag in "_is_compiling_flag", "_is_exporting_flag":
            undo.callback(setattr, torch.compiler, flag, getattr(torch.compiler, flag, False))
            setattr(torch.compiler, flag, True)
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        undo.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False
        undo.enter_context(swapped_attribute(torch, "cond", lambda _, *args: both_branches(*args)))
        yield
