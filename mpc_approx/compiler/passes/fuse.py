"""An activation whose input is a product lies within a product's range, and can take the cheaper, fused circuit."""

from __future__ import annotations

import dataclasses
import functools

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.patterns import either, kernel, moved, op, rewrite, rule, var
from mpc_approx.fits.solver.bound import worst_error
from mpc_approx.fits.solver.target import Target
from mpc_approx.kernels.activation import ROUNDING_ROOM, Activation
from mpc_approx.kernels.fused import fuse

_PRODUCT = op({"dot_general", "conv_general_dilated"}, dtype="float")
# Under `approximate()`, weights are inputs like any other. Anything else that is added might be a mask.
_BIAS = moved(either(var(role="weight"), op("input").where(lambda node: len(node.shape) == 1)))


def fuse_activations(graph: Graph) -> Graph:
    return rewrite(graph, _fuse)


@rule(kernel(Activation, var("x")))
def _fuse(builder: Builder, root: Node, x: Node) -> Node:
    return builder.kernel(cheapest(root.kernel, x), x)


def cheapest(activation: Activation, x: Node) -> Activation:
    """The activation with the cheapest circuit that is right for this input."""
    can_fuse = _is_dense_layer(x) and _keeps_its_bound(activation)
    return dataclasses.replace(activation, fused=True) if can_fuse else activation


@functools.lru_cache(maxsize=256)
def _keeps_its_bound(activation: Activation) -> bool:
    fit = activation.fit
    if not (fused := fuse(fit)):
        return False
    end = fit.breaks[-1] - 4 * fit.format.ulp
    target = Target(activation.reference, -end, end, fit.max_error, fit.floor, fit.format)
    return worst_error(fit, target, fused.circuit) <= fit.max_error * (1 if fit is activation.choice else ROUNDING_ROOM)


def _is_dense_layer(node: Node) -> bool:
    """A product, and any biases."""
    biased = moved(var("layer") + _BIAS).matches(node)
    return bool(moved(_PRODUCT).match(node)) or any(_is_dense_layer(found.layer) for found in biased)
