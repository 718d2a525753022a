"""Every private name of JAX, Flax and SPU that the package uses. `tests/test_compat.py` checks what we assume of each.

Importing this module imports JAX alone: Flax and SPU are loaded by the functions that need them.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import jax
from jax._src import config, pjit, prng, random, source_info_util
from jax._src.interpreters import ad, mlir, partial_eval
from jax._src.lib import xla_client, xla_extension
from jax._src.nn import functions as nn_functions
from jax._src.numpy import ufuncs


class Attribute(NamedTuple):
    """A function that its callers look up on `owner` at each call, so that it can be patched there."""

    owner: Any
    name: str


# JAX: tracing

# Taken from JAX's own modules, because the public names may hold a user's patches. Older versions lack `mish`.
STOCK_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(nn_functions, name)
    for name in ("gelu", "silu", "sigmoid", "softplus", "mish", "softmax", "log_softmax")
    if hasattr(nn_functions, name)
} | {"tanh": ufuncs.tanh}

JIT_CALL = Attribute(pjit.pjit_p, "bind")

JittedFunction = xla_extension.PjitFunction


def jitted_parts(jitted: Any) -> dict[str, Any]:
    """The two ways from what `jax.jit` returns to the function that it was given."""
    state = jitted.__getstate__()
    return {"fun": state["fun"], "cache_miss": state["cache_miss"]}


def jitted_with_parts(jitted: Any, parts: dict[str, Any]) -> Any:
    """A jitted function with the same options and other `jitted_parts`."""
    new = JittedFunction.__new__(JittedFunction)
    new.__setstate__(jitted.__getstate__() | parts)  # type: ignore[attr-defined]
    return new


# The primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "pjit": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vjp_call_jaxpr": "fun_jaxpr",
}

# The primitives whose derivative is not that of what they compute.
DERIVATIVE_RULES = {"stop_gradient", "custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}

# A setting that is part of every key of JAX's caches, and has no other effect on a CPU.
_CACHE_KEY = config.jax_xla_profile_version


def cache_key() -> int:
    return _CACHE_KEY.value


def set_cache_key(key: int) -> None:
    """Sets, for all threads, a number that keeps traces made under it apart from those made under another."""
    jax.config.update("jax_xla_profile_version", key)


def cache_key_on_this_thread(key: int) -> contextlib.AbstractContextManager[None]:
    return _CACHE_KEY(key)


def scope_names(equation: Any = None) -> tuple[str, ...]:
    """The names of the `jax.named_scope`s round an equation of a jaxpr, or round the caller."""
    stack = source_info_util.current_name_stack() if equation is None else equation.source_info.name_stack
    return tuple(entry.name for entry in stack.stack if isinstance(entry, source_info_util.Scope))


def bind_equation(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Applies an equation of a jaxpr to other operands."""
    functions, params = equation.primitive.get_bind_params(equation.params)
    return jax.tree.leaves(equation.primitive.bind(*functions, *operands, **params))


def abstract_value(array: jax.Array) -> jax.core.ShapedArray:
    """The array's shape and dtype, and whether that dtype is weak."""
    return jax.core.raise_to_shaped(jax.core.get_aval(array))


def split_jaxpr(closed: Any, unknown: Sequence[bool]) -> tuple[Any, Any, list[bool]]:
    """The half of a jaxpr that needs no unknown input, the other half, and which results are of the other.

    The first half returns its own results and then the residuals. The second takes those and then the unknown inputs.
    """
    return partial_eval.partial_eval_jaxpr_nounits(closed, unknown, instantiate=False)[:3]


def tangent_for_custom_jvp(primal: jax.Array, tangent: jax.Array) -> jax.Array:
    """`jax.jvp` gives integers a tangent of dtype float0. From a custom rule, older versions want integer zeros."""
    return ad.replace_float0s(primal, tangent) if hasattr(ad, "replace_float0s") else tangent


# JAX: random keys

wrap_key_p = prng.random_wrap_p
RANDOM_PRIMITIVES = {
    prng.random_seed_p, prng.random_wrap_p, prng.random_unwrap_p, prng.random_split_p, prng.random_fold_in_p,
    prng.random_bits_p, prng.threefry2x32_p, random.random_gamma_p, random.random_clone_p,
}  # fmt: skip


def key_implementation(dtype: Any) -> Any:
    return dtype._impl


# JAX: lowering

LOWER_JAXPR = Attribute(mlir, "lower_jaxpr_to_module")
# The platform that SPU asks JAX to lower for.
SPU_PLATFORM = "interpreter"

# Makes equal operations calls to one function, which is traced once.
cache_lowering = mlir.cache_lowering


def is_lowering_for_spu(context: Any) -> bool:
    return SPU_PLATFORM in context.module_context.platforms


def hlo_text(hlo: bytes) -> str:
    return xla_client.XlaComputation(hlo).as_hlo_text(print_large_constants=True)


# Flax


def flax_scope_namer() -> Attribute:
    """What names the scope of a Linen method, from the module and the method."""
    return Attribute(importlib.import_module("flax.linen.module"), "_derive_profiling_name")


class NormalizationSteps(NamedTuple):
    compute_stats: Attribute
    normalize: Attribute


def flax_normalization_steps() -> list[NormalizationSteps]:
    """The two functions behind all normalisation layers, for Linen and for NNX."""
    homes = (inspect.getmodule(importlib.import_module(f"flax.{api}").LayerNorm) for api in ("linen", "nnx"))
    return [NormalizationSteps(Attribute(home, "_compute_stats"), Attribute(home, "_normalize")) for home in homes]


# SPU


def _spu_frontend() -> ModuleType:
    return importlib.import_module("spu.utils.frontend")


def spu_tracer() -> Attribute:
    """What traces and lowers for every SPU device, from `(function, static_argnums, static_argnames, args, kwargs)`."""
    return Attribute(_spu_frontend(), "_jax_compilation")


def spu_compiler() -> Attribute:
    """What compiles for every SPU device, from `(source, options)`."""
    return Attribute(importlib.import_module("spu.api"), "compile")


def _spu_frontend_variables(function: str) -> dict[str, Any] | None:
    """The variables of the innermost call of a function of SPU's front end, if there is one up the stack."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == "spu.utils.frontend":
            return frame.f_locals
        frame = frame.f_back
    return None


class SpuCall(NamedTuple):
    """A function that SPU is tracing, and its arguments."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    static_argnums: Any
    static_argnames: Any


def call_that_spu_traces() -> SpuCall | None:
    """The call of `spu_tracer` that is up the stack, if any. JAX itself learns the platform only after tracing."""
    variables = _spu_frontend_variables("_jax_compilation")
    if variables is None:
        return None
    return SpuCall(*(variables[name] for name in ("fn", "args", "kwargs", "static_argnums", "static_argnames")))


def hlo_that_spu_compiles() -> bytes:
    """Inside `spu_compiler`, the program that a device's front end gave it."""
    return (_spu_frontend_variables("compile") or {}).get("ir_text", b"")


def lower_for_spu(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[bytes, Any]:
    """The steps of SPU's front end that come before its compiler. Returns the HLO and the shapes of the results."""
    frontend = _spu_frontend()
    with frontend._jax_lock:
        patches = frontend._patch_jax()
        try:
            # A new function each time, so that JAX's cache cannot hide a changed policy.
            return frontend._jax_compilation(functools.partial(function), (), None, arguments, {})
        finally:
            frontend._restore_jax_patch(patches)
