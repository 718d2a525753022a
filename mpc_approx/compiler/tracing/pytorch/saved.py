"""Separates a `torch.export` program from its weights. It is then recorded like a module, by running its graph."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import torch
from torch.export.graph_signature import InputKind, OutputKind

from mpc_approx.compiler.tracing.pytorch import recorder
from mpc_approx.compiler.tracing.pytorch.arrays import plain
from mpc_approx.compiler.tracing.pytorch.recording import map_leaves
from mpc_approx.compiler.tracing.pytorch.tensors import Layout
from mpc_approx.compiler.tracing.pytorch.weights import Held, held
from mpc_approx.errors import UnsupportedError, UsageError


def load(path: str | os.PathLike[str]) -> torch.export.ExportedProgram:
    if not os.path.isfile(path):
        raise UsageError(f"There is no file {os.fspath(path)!r}. For a transformers checkpoint, use mpc_approx.load.")
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise UsageError(
            f"{os.fspath(path)!r} is not a program from torch.export.save that this PyTorch reads: {error}"
        ) from error


@dataclass(frozen=True)
class _Name:
    """Stands for an earlier value of the graph."""

    name: str


@dataclass(frozen=True)
class _Call:
    name: str
    target: str | Callable[..., Any]  # An operator goes by its name, because it cannot be pickled.
    arguments: tuple[Any, Any]
    path: str


@dataclass(frozen=True)
class _Graph:
    """An FX graph without its metadata, which holds example tensors."""

    inputs: list[str]
    calls: list[_Call]
    output: Any

    def run(self, paths: list[str], *inputs: Any) -> Any:
        values = dict(zip(self.inputs, inputs, strict=True))

        def read(leaf: Any) -> Any:
            if isinstance(leaf, _Graph):
                return functools.partial(leaf.run, paths)
            return values[leaf.name] if isinstance(leaf, _Name) else leaf

        for call in self.calls:
            paths.append(call.path)
            args, kwargs = map_leaves(read, call.arguments)
            values[call.name] = _function(call)(*args, **kwargs)
            paths.pop()
        return map_leaves(read, self.output)


def _graph(module: torch.fx.GraphModule) -> _Graph:
    def refer(leaf: Any) -> Any:
        if not isinstance(leaf, torch.fx.Node):
            return leaf
        return _graph(getattr(module, leaf.target)) if leaf.op == "get_attr" else _Name(leaf.name)

    def call(node: torch.fx.Node) -> _Call:
        target = node.target
        if hasattr(target, "namespace"):
            target = f"{target.namespace}.{target.__name__}"
        paths = [path for path, _kind in node.meta.get("nn_module_stack", {}).values()] or [""]
        return _Call(node.name, target, map_leaves(refer, (node.args, node.kwargs)), paths[-1].replace(".", "/"))

    nodes = list(module.graph.nodes)
    return _Graph(
        [node.name for node in nodes if node.op == "placeholder"],
        [call(node) for node in nodes if node.op == "call_function"],
        map_leaves(refer, nodes[-1].args[0]),
    )


# Operators that take a graph. Gradients and autocasting mean nothing here.
_HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "wrap_with_set_grad_enabled": lambda _enabled, body, *args: body(*args),
    "wrap_with_autocast": lambda _device, _dtype, _enabled, _cached, body, *args: body(*args),
    "cond": recorder.both_branches,
}


def _function(call: _Call) -> Callable[..., Any]:
    if not isinstance(call.target, str):
        return call.target
    namespace, *names = call.target.split(".")
    if namespace != "higher_order":
        return functools.reduce(getattr, [namespace, *names], torch.ops)
    if names[0] not in _HIGHER_ORDER:
        raise UnsupportedError(names[0], call.path, "is one of PyTorch's that we lack", "Write it as a Python loop.")
    return _HIGHER_ORDER[names[0]]


@dataclass(frozen=True)
class _Size:
    """The lengths that the program was exported for, along one axis. Axes with one symbol have one length."""

    symbol: str
    least: float
    most: float

    def __str__(self) -> str:
        return self.symbol if self.least == self.most else f"{self.symbol} from {self.least:g} to {self.most:g}"


@dataclass(frozen=True)
class _Input:
    name: str
    sizes: list[_Size] | None  # None for a value that is no tensor, and that exporting has fixed.
    fixed: Any = None


@dataclass(frozen=True)
class SavedProgram:
    """An exported program without its weights. It has the interface of a `Skeleton`."""

    graph: _Graph
    held: Mapping[str, Held]  # By the graph's name for it.
    inputs: Sequence[_Input]
    # The call's arguments and its result, with an index among the graph's inputs or outputs at each leaf.
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    result: Any
    name = "The exported program"

    @property
    def tensors(self) -> list[Held]:
        return list(self.held.values())

    @property
    def keywords(self) -> dict[str, Any]:
        """Its keyword inputs, in their order, with the fixed value or a shape at each leaf."""

        def example(index: int) -> Any:
            each = self.inputs[index]
            return each.fixed if each.sizes is None else jax.ShapeDtypeStruct((), float)

        return {name: jax.tree.map(example, tree) for name, tree in self.arguments[1].items()}

    def run(self, tensors: dict[str, torch.Tensor], paths: list[str], args: Any, kwargs: Any) -> Any:
        indices, structure = jax.tree.flatten(self.arguments)
        try:
            given = structure.flatten_up_to((args, kwargs))
        except ValueError:
            expected = jax.tree.map(lambda index: self.inputs[index].name, self.arguments)
            raise UsageError(f"The program was exported for these positional and keyword inputs: {expected}.") from None
        values = {name: tensors[each.name] for name, each in self.held.items()}
        lengths: dict[str, int] = {}
        for index, value in zip(indices, given, strict=True):
            _require_as_exported(self.inputs[index], value, lengths)
            values[self.inputs[index].name] = value
        outputs = self.graph.run(paths, *(values[name] for name in self.graph.inputs))
        # Outputs that only report writes to the inputs come first.
        outputs = outputs[len(outputs) - len(jax.tree.leaves(self.result)) :]
        return jax.tree.map(outputs.__getitem__, self.result)


def _require_as_exported(expected: _Input, value: Any, lengths: dict[str, int]) -> None:
    """The graph would run on many other inputs too, but it may have left out branches that they need."""
    if expected.sizes is None:
        if isinstance(value, torch.Tensor) or value != expected.fixed:
            raise UsageError(f"The program was exported for {expected.name}={expected.fixed!r}. Export it again.")
        return
    shape = tuple(getattr(value, "shape", ()))
    if len(shape) != len(expected.sizes) or not all(
        size.least <= length <= size.most and lengths.setdefault(size.symbol, length) == length
        for size, length in zip(expected.sizes, shape, strict=True)
    ):
        raise UsageError(
            f"The program was exported for {expected.name} of shape ({', '.join(map(str, expected.sizes))}), not "
            f"{shape}. Export it with other examples or dynamic_shapes, or pass the module itself to from_torch."
        )


def separate(program: torch.export.ExportedProgram) -> tuple[SavedProgram, dict[str, torch.Tensor]]:
    if any(getattr(node.target, "__name__", "") == "flat_apply" for node in program.graph.nodes):
        program = program.run_decompositions({})  # It still calls Python objects, as transformers' masks make it do.
    signature = program.graph_signature
    for spec in signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise UsageError(
                f"The program changes {spec.target!r}, and a JAX function keeps no state. Export the module after "
                "eval(), or pass the state in and return its new value."
            )
    nodes = {node.name: node for node in program.graph.nodes}
    stored = {**program.state_dict, **program.constants}
    weights: dict[str, torch.Tensor] = {}
    by_memory: dict[Any, Held] = {}
    tensors, inputs = {}, []
    for spec in signature.input_specs:
        node = nodes[spec.arg.name]
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(_input(program, node))
        elif not isinstance(tensor := stored.get(spec.target), torch.Tensor):
            raise UsageError(f"The program holds {node.name!r}, which is no tensor. Export it without custom objects.")
        elif spec.kind == InputKind.CONSTANT_TENSOR and _is_literal(node, tensor):
            tensors[node.name] = Held.in_public(spec.target, tensor)
        else:
            memory = tensor.untyped_storage(), Layout.of(tensor)  # Tied weights are loaded as views of one memory.
            tensors[node.name] = by_memory[memory] = by_memory.get(memory) or held(spec.target, tensor, weights)
    arguments, result = (plain(spec.unflatten(range(spec.num_leaves))) for spec in program.call_spec)
    return SavedProgram(_graph(program.graph_module), tensors, inputs, arguments, result), weights


def _is_literal(node: torch.fx.Node, tensor: torch.Tensor) -> bool:
    """Whether the module's code spelt the tensor out, in a call of `torch.tensor`."""
    is_lifted = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
    return is_lifted and not tensor.is_meta and recorder.is_harmless_literal(tensor)


def _input(program: torch.export.ExportedProgram, node: torch.fx.Node) -> _Input:
    example = node.meta.get("val")
    if not isinstance(example, torch.Tensor):
        return _Input(node.name, None, example)

    def size(length: int | torch.SymInt) -> _Size:
        if isinstance(length, int):
            return _Size(str(length), length, length)
        bounds = program.range_constraints[length.node.expr]
        # PyTorch reasons as if a length were at least 2, and then allows 0 and 1 as well.
        return _Size(str(length), float(bounds.lower) if bounds.lower > 2 else 0, float(bounds.upper))

    return _Input(node.name, [size(length) for length in example.shape])
