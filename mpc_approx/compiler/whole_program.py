"""Looks after the whole program that SPU traces, when a block, a wrapper or a prepared `run` is only part of it.

Each of those leaves a named scope on its operations. When JAX lowers a program for SPU that has such a scope anywhere,
we make sure that it holds no secret array, rewrite it if a part is still waiting for that, and audit what SPU compiles
from it. This goes by the scopes alone, because JAX may take any part of a program from its cache without calling us.
Other programs pass untouched.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.core import ClosedJaxpr

from mpc_approx import _compat
from mpc_approx.circuit.primitive import kernel_p
from mpc_approx.compiler import pipeline
from mpc_approx.compiler.emit import emit
from mpc_approx.compiler.graph import SECRET
from mpc_approx.compiler.passes.choose import scope_name
from mpc_approx.compiler.tracing import capture, handlers, jaxprs, redirect, stand_ins
from mpc_approx.compiler.tracing.trace import Arguments
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.rules import Policy
from mpc_approx.support import scopes, spu_audit
from mpc_approx.support.interception import swapped_attribute

# Governs code that has been rewritten. If it is read again as part of a larger program, nothing in it is chosen again.
_FINISHED = Ledger(Policy("exact"))
# On the operations of a program that is one wrapper, which has looked for secret arrays itself.
_SEARCHED = f"{scopes.POLICY}searched"

_patches, _patched, _lock = contextlib.ExitStack(), set[str](), threading.Lock()


class _DerivativesLedger(Ledger):
    """For the derivative of a function whose own ledger has the counts and gives the warnings."""

    def warn_if_idle(self) -> None:
        pass


def spu_is_tracing() -> bool:
    return _compat.call_that_spu_traces() is not None


def is_whole_program(function: Callable[..., Any]) -> bool:
    """Whether SPU is tracing this very function, with nothing round it."""
    call = _compat.call_that_spu_traces()
    traced = call.function if call else None
    while isinstance(traced, functools.partial) and not traced.args and not traced.keywords:
        traced = traced.func
    return traced is function


def governed_by(ledger: Ledger) -> contextlib.AbstractContextManager[None]:
    """The scope that puts operations under a ledger, and makes their program one of ours."""
    _patch_for_good(_compat.LOWER_JAXPR, _lower)
    return jax.named_scope(scope_name(ledger))


@contextlib.contextmanager
def finished(*, searched: bool = False) -> Iterator[None]:
    """The scope for code that has been rewritten. `searched` says that it is a whole program with no secret array."""
    with governed_by(_FINISHED), jax.named_scope(_SEARCHED) if searched else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def rewritten_later(ledger: Ledger) -> Iterator[None]:
    """The scope for code that is rewritten under this ledger once the program round it is complete."""
    marking = contextlib.nullcontext() if handlers.is_marking() else redirect.marking()
    with marking, governed_by(ledger):
        yield


@contextlib.contextmanager
def differentiating(policy: Policy) -> Iterator[None]:
    """The scope for a derivative. JAX has yet to transpose it, so it can be rewritten only with the whole program."""
    ledger = _DerivativesLedger(policy)
    if handlers.is_marking() or spu_is_tracing():
        with rewritten_later(ledger):
            yield
    else:
        with finished(), redirect.replacing_here(ledger):
            yield


def warn_if_idle(ledger: Ledger, jaxpr: ClosedJaxpr) -> None:
    """As the ledger's own method, but a function that calls fits or kernels itself is not idle."""
    kernels = (equation.params["kernel"] for equation in jaxprs.equations(jaxpr) if equation.primitive is kernel_p)
    ledger.saw_kernels = any(map(redirect.is_decided, kernels))
    ledger.warn_if_idle()


def _patch_for_good(target: _compat.Attribute, around: Callable[..., Any]) -> None:
    """A trace of ours may be lowered and compiled at any later time, so these two patches are never undone."""
    with _lock:
        if target.name not in _patched:
            _patches.enter_context(swapped_attribute(*target, around))
            _patched.add(target.name)


def _lower(original: Callable[..., Any], name: str, jaxpr: ClosedJaxpr, **options: Any) -> Any:
    call = _compat.call_that_spu_traces() if _compat.SPU_PLATFORM in options["platforms"] else None
    if call and (ledgers := _ledgers_in(jaxpr)):
        _patch_for_good(_compat.spu_compiler(), _compile)
        if not any(_SEARCHED in _compat.scope_names(equation) for equation in jaxpr.eqns):
            _refuse_secret_arrays(call, jaxpr)
        if waiting := [ledger for ledger in ledgers if ledger is not _FINISHED]:
            jaxpr = _rewritten(jaxpr, waiting)
    return original(name, jaxpr, **options)


def _compile(original: Callable[..., bytes], source: Any, options: Any) -> bytes:
    if scopes.POLICY.encode() in _compat.hlo_that_spu_compiles():
        return spu_audit.compile_safely(original, source, options)
    return original(source, options)


def _ledgers_in(jaxpr: ClosedJaxpr) -> list[Ledger]:
    names = (name for equation in jaxprs.equations(jaxpr) for name in _compat.scope_names(equation))
    return list(dict.fromkeys(name.ledger for name in names if hasattr(name, "ledger")))


def _refuse_secret_arrays(call: _compat.SpuCall, jaxpr: ClosedJaxpr) -> None:
    positions, names = _static_arguments(call)
    args = {place: x for place, x in enumerate(call.args) if place not in positions}
    kwargs = {name: x for name, x in call.kwargs.items() if name not in names}
    static_args = {place: call.args[place] for place in positions}
    static_kwargs = {name: x for name, x in call.kwargs.items() if name in names}
    function = call.function

    def with_static_arguments(args: dict[int, Any], kwargs: dict[str, Any]) -> Any:
        return function(*(x for _, x in sorted((args | static_args).items())), **kwargs, **static_kwargs)

    # SPU's devices pass arrays, shapes or handles of their own. The jaxpr knows what became of them.
    traced = jax.tree.structure((args, kwargs)).unflatten(
        [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
    )
    again = stand_ins.refuse_secrets(with_static_arguments, Arguments.of(traced, {}), jaxpr)
    if again:  # The function may have kept what its second `approximate()` returned.
        for first, second in zip(_ledgers_in(jaxpr), _ledgers_in(again.trace.jaxpr), strict=False):
            second.counts, second.remaining = first.counts, first.remaining


def _static_arguments(call: _compat.SpuCall) -> tuple[set[int], set[str]]:
    """As in `jax.jit`, an argument that is named static in one way is static when it is passed in the other."""
    positions = {int(place) for place in np.ravel(() if call.static_argnums is None else call.static_argnums)}
    names = {call.static_argnames} if isinstance(call.static_argnames, str) else set(call.static_argnames or ())
    with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
        for place, name in enumerate(inspect.signature(call.function).parameters):
            if place in positions or name in names:
                positions.add(place)
                names.add(name)
    count = len(call.args)
    return {place % count for place in positions if -count <= place < count}, names


def _rewritten(jaxpr: ClosedJaxpr, ledgers: list[Ledger]) -> ClosedJaxpr:
    """Code outside any block keeps its stock functions."""
    outside = Ledger(Policy("exact", rewrites=all(ledger.policy.rewrites for ledger in ledgers)))
    graph = pipeline.optimize(capture.from_jaxpr(jaxpr, [SECRET] * len(jaxpr.in_avals)), outside)
    for ledger in ledgers:
        warn_if_idle(ledger, jaxpr)

    def program(*arrays: jax.Array) -> list[jax.Array]:
        with finished():
            return emit(graph, arrays)

    return jax.make_jaxpr(program)(*jaxpr.in_avals)
