"""`approximate()`: puts the kernels and rewrites into an unedited model."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import jax

from mpc_approx.compiler import pipeline
from mpc_approx.compiler.emit import emit
from mpc_approx.compiler.graph import SECRET
from mpc_approx.compiler.passes.choose import scope_name
from mpc_approx.compiler.tracing import capture, redirect
from mpc_approx.compiler.tracing.trace import (
    is_array,
    require_jax_function,
    trace_function,
    warn_of_public_weights,
    with_arrays,
)
from mpc_approx.kernels.elementwise import cast
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.rules import Policy, as_policy
from mpc_approx.runtime import hooks


def approximate(policy: Policy | str | None = None) -> Approximation:
    """Replaces costly and unsafe functions in any JAX code, as a context manager or as a wrapper.

        with mpc_approx.approximate() as patched:
            out = spu_device(forward)(ids, params)
        print(patched.counts)

        forward = mpc_approx.approximate()(forward)

    Args:
      policy: a `Policy`, or the name of a preset: "fast", "default" or "precise".
    """
    return Approximation(as_policy(policy))


class Approximation(Ledger):
    """What `approximate()` returns. `counts` and `remaining` fill as programs are traced."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._exits: list[contextlib.ExitStack] = []
        # Set if programs were handed on, to be traced and reported on after the block.
        self._deferred = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Approximation, (self.policy,)

    def __call__(self, function: Callable[..., Any]) -> Approximated:
        require_jax_function(function)
        return Approximated(function, self)

    def __enter__(self) -> Approximation:
        with contextlib.ExitStack() as stack:
            if redirect.is_inert():
                self._deferred = True
            elif redirect.is_marking():  # Inside a function that is being rewritten: only say whose rules hold here.
                self._deferred = True
                stack.enter_context(jax.named_scope(scope_name(self)))
            elif hooks.spu_is_tracing():
                self._deferred = True
                stack.enter_context(redirect.marking())
                stack.enter_context(jax.named_scope(scope_name(self)))
                hooks.before_next_lowering(self._rewrite_jaxpr)
            else:
                stack.enter_context(redirect.replacing(self))
                stack.enter_context(_entry_points)
            self._exits.append(stack.pop_all())
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._exits.pop().close()
        if error is None and not self._deferred:
            self.warn_if_idle()

    def _rewrite_jaxpr(self, closed: Any) -> Any:
        """For a block inside the function that SPU traces. Code outside any block keeps its stock functions."""
        outside = Ledger(Policy("exact", rewrites=self.policy.rewrites))
        graph = pipeline.optimize(capture.from_jaxpr(closed, [SECRET] * len(closed.in_avals)), outside)
        self.warn_if_idle()
        return jax.make_jaxpr(lambda *arrays: emit(graph, arrays))(*closed.in_avals)


class Approximated:
    """A function under a policy. It can be pickled, and carries the policy along."""

    def __init__(self, function: Callable[..., Any], approximation: Approximation, warns: bool = True) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__name__ = getattr(function, "__name__", "approximated")
        self.function, self.approximation, self._warns = function, approximation, warns

    @property
    def counts(self) -> dict[str, int]:
        return self.approximation.counts

    @property
    def remaining(self) -> dict[str, int]:
        return self.approximation.remaining

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        # As a decorator we hold the function's name, under which `pickle` would look for the function.
        if self.__module__ != "__main__" and getattr(sys.modules.get(self.__module__), self.__name__, None) is self:
            return self.__name__
        return Approximated, (self.function, self.approximation)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if redirect.is_inert():
            return self.function(*args, **kwargs)
        if redirect.is_marking():
            with jax.named_scope(scope_name(self.approximation)):
                if isinstance(outer := redirect.active_everywhere(), Approximation):
                    outer._deferred = True
                return self.function(*args, **kwargs)

        # Under a trace, concrete arguments are constants, and known masks make cheaper programs.
        for_spu = hooks.spu_is_tracing()
        traced = (lambda leaf: isinstance(leaf, jax.core.Tracer)) if for_spu else is_array
        flat, arrays = with_arrays(lambda a, k: self.function(*a, **k), (args, kwargs), traced)
        trace = trace_function(flat, arrays, [SECRET] * len(arrays))
        graph = pipeline.optimize(trace.graph, self.approximation)
        if self._warns:
            self.approximation.warn_if_idle()
        if for_spu:  # Results stay in float32: rounding them to half would lose digits and save nothing.
            warn_of_public_weights(trace.graph)
            return trace.unflatten(emit(graph, [*arrays, *trace.closed_over]))

        def with_kernels(*given: Any) -> Any:
            with redirect.replacing_here(Ledger(self.approximation.policy)):
                return flat(*given)

        @jax.custom_jvp
        def rewritten(*given: Any) -> Any:
            return jax.tree.map(lambda y, like: cast(y, like.dtype), trace.unflatten(emit(graph, given)), trace.result)

        # The graph has lost `stop_gradient` and custom rules, so derivatives come from the function itself.
        rewritten.defjvp(functools.partial(jax.jvp, with_kernels))
        return with_kernels(*arrays) if trace.closed_over else rewritten(*arrays)


def _under_active_policy(function: Callable[..., Any], later: bool) -> Callable[..., Any]:
    active = redirect.active_everywhere()
    if not isinstance(active, Approximation):
        return function
    active._deferred |= later
    return Approximated(function, active, warns=later)


_entry_points = hooks.entry_points(*(functools.partial(_under_active_policy, later=later) for later in (False, True)))
