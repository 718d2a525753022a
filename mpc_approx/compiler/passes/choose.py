"""Lets the policy decide each pending kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from mpc_approx.circuit.primitive import Kernel, Replacement
from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node, in_order
from mpc_approx.compiler.patterns import kernel, rewrite, rule
from mpc_approx.compiler.tracing.capture import inline_function
from mpc_approx.fits.catalogue import PRESETS
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.kernels.selection import TopK
from mpc_approx.policy.ledger import Ledger
from mpc_approx.support import scopes

# These fade to 0 with their input, but their fits keep their whole error there.
_FADING = ("gelu", "quick_gelu", "silu", "mish")
# Steps that keep a normalised input at a size that training has set: dense layers, scales, biases and moves.
_LAYER_STEPS = {*clear.MOVES, "dot_general", "conv_general_dilated", "add", "sub", "mul", "concatenate", "pad"}


class _PolicyScope(str):
    ledger: Ledger


def scope_name(ledger: Ledger) -> str:
    """A name for `jax.named_scope` that puts everything inside under this ledger, whichever one governs outside."""
    name = _PolicyScope(f"{scopes.POLICY}nested")
    name.ledger = ledger  # The traced program then keeps the ledger alive.
    return name


def ledger_at(node: Node, outer: Ledger) -> Ledger:
    return next((name.ledger for name in reversed(node.scopes) if isinstance(name, _PolicyScope)), outer)


def stays_a_kernel(node: Node, outer: Ledger) -> bool:
    """Whether the policy will choose a preset for this pending kernel, and not stock or published code."""
    return ledger_at(node, outer).policy.rule_for(node.kernel.name, node.path).choice in PRESETS


def choose(graph: Graph, ledger: Ledger) -> Graph:
    """Replaces each pending kernel by what the policy chooses at its module path."""
    decided: dict[Hashable, Callable[..., Any]] = {}

    def function_for(node: Node) -> Callable[..., Any]:
        is_in_the_clear = node.is_constant or node.is_weight
        if is_in_the_clear or (node.kernel.is_exact and not node.is_secret):
            return node.kernel.exact
        call = (node.kernel, node.inputs) if isinstance(node.kernel, TopK) else node  # Its two results are one call.
        if call not in decided:
            decided[call] = ledger_at(node, ledger).choose(node.kernel, node.path)
        return decided[call]

    @rule(kernel(Replacement).where(lambda node: node.kernel.pending))
    def decide(builder: Builder, root: Node, original: Node) -> Node:
        function = function_for(root)
        if isinstance(function, Activation) and _needs_precision(function, original.inputs[0]):
            function = dataclasses.replace(function, choice="precise")
        if isinstance(function, Kernel):
            return builder.kernel(function, *root.inputs, result=root.result)
        builder.like = dataclasses.replace(root, part_of=root.kernel.name)
        return inline_function(builder, function, *root.inputs)[root.result]

    return rewrite(graph, decide)


def _needs_precision(activation: Activation, x: Node) -> bool:
    """The default fit's error is small only beside inputs of a size near 1, which takes a normalisation before them."""
    if activation.choice != "default" or activation.name not in _FADING:
        return False
    steps = in_order([x], skip=lambda node: node.op not in _LAYER_STEPS or node.is_weight or node.is_constant)
    sources = [x, *(operand for step in steps for operand in step.inputs)]
    return not any(isinstance(source.kernel, Normalize) for source in sources)
