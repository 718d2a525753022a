"""An activation whose input is a product lies within a product's range, and can take the cheaper, fused circuit."""

from __future__ import annotations

import dataclasses
import functools

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.fits.functions import FUNCTIONS
from mpc_approx.fits.solver.bound import worst_error
from mpc_approx.fits.solver.target import Target
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.fused import fuse

# The fused circuit rounds differently. The errors stated for the shipped fits leave it this much room.
ROUNDING_ROOM = 1.03


def fuse_activations(graph: Graph) -> Graph:
    def replace(builder: Builder, node: Node) -> Node | None:
        is_activation = isinstance(node.kernel, Activation)
        return builder.kernel(cheapest(node.kernel, *node.inputs), *node.inputs) if is_activation else None

    return graph.rewritten(replace)


def cheapest(kernel: Activation, x: Node) -> Activation:
    return dataclasses.replace(kernel, fused=True) if _is_dense_layer(x) and _keeps_its_bound(kernel) else kernel


@functools.lru_cache(maxsize=256)
def _keeps_its_bound(kernel: Activation) -> bool:
    fit = kernel.fit
    if not (fused := fuse(fit)):
        return False
    end = fit.breaks[-1] - 4 * fit.format.ulp
    target = Target(FUNCTIONS[kernel.function], -end, end, fit.max_error, fit.floor, fit.format)
    return worst_error(fit, target, fused.circuit) <= fit.max_error * (1 if fit is kernel.choice else ROUNDING_ROOM)


def _is_dense_layer(node: Node) -> bool:
    """A product, and any biases. Anything else that is added might be a mask."""
    if node.op == "add":
        return any(_is_dense_layer(x) and _is_bias(bias) for x, bias in (node.inputs, node.inputs[::-1]))
    if node.op in clear.MOVES:
        return _is_dense_layer(node.inputs[0])
    return node.op in ("dot_general", "conv_general_dilated")


def _is_bias(node: Node) -> bool:
    if node.op in clear.MOVES:
        return _is_bias(node.inputs[0])
    return node.is_weight or (node.op == "input" and len(node.shape) == 1)
