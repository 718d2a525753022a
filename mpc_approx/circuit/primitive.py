"""Makes a fixed-point circuit one JAX operation that runs on SPU and on plain JAX, under any transformation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad, batching, mlir, xla

from mpc_approx import _compat
from mpc_approx.circuit.arithmetic import Arithmetic
from mpc_approx.circuit.cost import Cost
from mpc_approx.circuit.meter import Meter
from mpc_approx.circuit.reals import Reals
from mpc_approx.circuit.ring import Ring


class Kernel:
    """An operation with a fixed-point circuit. Subclasses are frozen dataclasses, because JAX hashes them."""

    # The axes at the end of each operand that the kernel mixes. Operands agree on the others, which are independent.
    # None means that the kernel has no such independent axes.
    mixed_axes: ClassVar[Any] = None
    # Whether plain JAX should run `exact`, because the circuit only spells out the same result.
    is_exact: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """What counts, policies and reports call this operation."""
        raise NotImplementedError

    def exact(self, *operands: Any, **_: Any) -> Any:
        """The function that the circuit stands for, in stock JAX."""
        raise NotImplementedError

    def circuit(self, *operands: Any, **_: Any) -> Any:
        """The same on `Fixed` operands."""
        raise NotImplementedError

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Any) -> Any:
        return jax.jvp(self.exact, tuple(operands), tuple(tangents))[1]

    def __call__(self, *operands: Array) -> Any:
        results = kernel_p.bind(*operands, kernel=self)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, arithmetic: Arithmetic, operands: Sequence[Array], secret: Sequence[bool] = ()) -> list[Array]:
        """Evaluates the kernel in an arithmetic. Only a `Meter` needs to know which operands are secret."""
        shapes = _result_shapes(*(jax.core.ShapedArray(x.shape, x.dtype) for x in operands), kernel=self)
        if any(x.size == 0 for x in (*operands, *shapes)):
            return [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]
        if self.is_exact and not arithmetic.oblivious:
            return jax.tree.leaves(self.exact(*operands))
        flags = secret or [True] * len(operands)
        results = self.circuit(*(arithmetic.load(x, flag) for x, flag in zip(operands, flags, strict=True)))
        return [arithmetic.store(x, shape.dtype) for x, shape in zip(jax.tree.leaves(results), shapes, strict=True)]

    def bill(self, operands: Sequence[Any], secret: Sequence[bool], ring_bits: int = 64) -> Cost:
        """What the kernel costs on SPU for operands of these shapes."""
        meter = Meter(ring_bits)
        jax.eval_shape(lambda *arrays: self.run(meter, arrays, secret), *operands)
        return meter.cost


@dataclass(frozen=True, kw_only=True)
class Replacement(Kernel):
    """A kernel that stands for a stock function. Until a policy makes its `choice`, it acts as the default."""

    choice: Any = None

    @property
    def pending(self) -> bool:
        return self.choice is None


@dataclass(frozen=True)
class _Mapped(Kernel):
    """A kernel under `vmap`, with the batch in front of the operands that have it."""

    inner: Kernel
    axes: tuple[int | None, ...]

    @property
    def name(self) -> str:
        return self.inner.name

    def exact(self, *operands: Array) -> Any:
        return jax.vmap(self.inner.exact, self.axes)(*operands)

    def run(self, arithmetic: Arithmetic, operands: Sequence[Array], secret: Sequence[bool] = ()) -> list[Array]:
        return jax.vmap(lambda *each: self.inner.run(arithmetic, each, secret), self.axes)(*operands)

    def bill(self, operands: Sequence[Any], secret: Sequence[bool], ring_bits: int = 64) -> Cost:
        return super().bill(operands, secret, ring_bits).stacked(operands[self.axes.index(0)].shape[0])


@functools.lru_cache(maxsize=4096)
def _result_shapes(*operands: Any, kernel: Kernel) -> list[Any]:
    shapes = jax.tree.leaves(jax.eval_shape(kernel.exact, *operands))
    return [jax.core.ShapedArray(shape.shape, shape.dtype) for shape in shapes]


def _on_plain_jax(*operands: Array, kernel: Kernel) -> list[Array]:
    wide = any(x.dtype == np.float64 for x in operands)
    return kernel.run(Reals(np.float64 if wide else np.float32), operands)


def _on_spu(*operands: Array, kernel: Kernel) -> list[Array]:
    return kernel.run(Ring(), operands)


def _differentiate(operands: Sequence[Array], tangents: Sequence[Array], *, kernel: Kernel) -> Any:
    result = kernel(*operands)
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    changes = jax.tree.leaves(kernel.tangent(operands, tangents, result))
    results = jax.tree.leaves(result)
    return results, [
        change if jnp.issubdtype(y.dtype, jnp.floating) else ad.Zero(jax.core.get_aval(y).at_least_vspace())
        for y, change in zip(results, changes, strict=True)
    ]


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, kernel: Kernel) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    if kernel.mixed_axes is None:
        kernel = _Mapped(kernel, tuple(None if axis is None else 0 for axis in axes))
        operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    else:
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        operands = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
    results = kernel_p.bind(*operands, kernel=kernel)
    return results, [0] * len(results)


kernel_p = jax.core.Primitive("mpc_kernel")
kernel_p.multiple_results = True
kernel_p.def_impl(functools.partial(xla.apply_primitive, kernel_p))
kernel_p.def_abstract_eval(_result_shapes)
ad.primitive_jvps[kernel_p] = _differentiate
batching.primitive_batchers[kernel_p] = _batch


def _lower(context: Any, *operands: Any, kernel: Kernel) -> Any:
    run = _on_spu if _compat.is_lowering_for_spu(context) else _on_plain_jax
    return mlir.lower_fun(run)(context, *operands, kernel=kernel)


# Equal kernels become calls to one function, which is traced and optimised once for all layers.
mlir.register_lowering(kernel_p, _compat.cache_lowering(_lower))
