"""`approximate()`: puts the kernels and rewrites into an unedited model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mpc_approx.compiler import pipeline, whole_program
from mpc_approx.compiler.emit import emit
from mpc_approx.compiler.graph import SECRET, Graph
from mpc_approx.compiler.tracing import handlers, pickling, redirect, stand_ins
from mpc_approx.compiler.tracing.derivatives import jvp_for_rule
from mpc_approx.compiler.tracing.secrecy import ClosedOverArrays, public
from mpc_approx.compiler.tracing.trace import Arguments, Trace, require_jax_function, trace_function
from mpc_approx.kernels.elementwise import cast
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.rules import Policy, as_policy
from mpc_approx.runtime import hooks
from mpc_approx.support.arrays import widened


def approximate(policy: Policy | str | None = None) -> Approximation:
    """Replaces costly and unsafe functions in any JAX code, as a context manager or as a wrapper.

        with mpc_approx.approximate() as patched:
            out = spu_device(forward)(ids, params)
        print(patched.counts)

        forward = mpc_approx.approximate()(forward)

    On SPU, a function that closes over a secret array is refused: pass the array in, or mark it with `public`.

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
            if handlers.is_inert():
                self._deferred = True
            elif handlers.is_marking() or whole_program.spu_is_tracing():  # The block is inside the function.
                self._deferred = True
                stack.enter_context(whole_program.rewritten_later(self))
            else:
                stack.enter_context(redirect.replacing(self))
                stack.enter_context(_entry_points)
                # If the block is inside a `jit`, SPU may be given this trace from JAX's cache.
                stack.enter_context(whole_program.governed_by(self))
            self._exits.append(stack.pop_all())
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._exits.pop().close()
        if error is None and not self._deferred:
            self.warn_if_idle()


class Approximated:
    """A function under a policy. It can be pickled, and carries the policy along."""

    def __init__(self, function: Callable[..., Any], approximation: Approximation, *, warns: bool = True) -> None:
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
        return _unpickled, (self.function, self.approximation, ClosedOverArrays(self.function).marked)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if handlers.is_inert():
            return self.function(*args, **kwargs)
        if handlers.is_marking():  # Part of a function that is being rewritten: only say whose rules hold here.
            if isinstance(outer := handlers.active_everywhere(), Approximation):
                outer._deferred = True
            with whole_program.rewritten_later(self.approximation):
                return self.function(*args, **kwargs)
        if whole_program.spu_is_tracing():
            # Concrete arguments stay constants, because known masks make cheaper programs.
            return self._on_spu(Arguments.of(args, kwargs, lambda leaf: isinstance(leaf, jax.core.Tracer)))
        return self._on_plain_jax(Arguments.of(args, kwargs))

    def _on_spu(self, arguments: Arguments) -> Any:
        """Results stay in float32: rounding them to half precision would lose digits and save nothing."""
        if whole_program.is_whole_program(self):
            guarded = stand_ins.trace_refusing_secrets(self.function, arguments)
            graph = self._optimized(guarded.trace)
            inputs = tuple(node for node in graph.inputs if node not in guarded.stand_ins)
            with whole_program.finished(searched=True):
                return guarded.trace.unflatten(emit(dataclasses.replace(graph, inputs=inputs), arguments.arrays))

        trace = self._traced(arguments)

        def as_written(*arrays: jax.Array) -> list[jax.Array]:
            return [
                cast(y, widened(y.dtype)) for y in jax.core.eval_jaxpr(trace.jaxpr.jaxpr, trace.jaxpr.consts, *arrays)
            ]

        rewritten = self._with_derivative_of(as_written, functools.partial(emit, self._optimized(trace)))
        return trace.unflatten(rewritten(*arguments.arrays, *trace.outer_tracers))

    def _on_plain_jax(self, arguments: Arguments) -> Any:
        trace = self._traced(arguments)
        graph = self._optimized(trace)

        def as_written(*arrays: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(arguments.bind(self.function)(*arrays))

        def in_own_dtypes(arrays: Sequence[jax.Array]) -> list[jax.Array]:
            return [
                cast(y, like.dtype) for y, like in zip(emit(graph, arrays), jax.tree.leaves(trace.result), strict=True)
            ]

        if trace.outer_tracers:  # A custom derivative cannot reach these, so the function gets only the kernels.
            with whole_program.differentiating(self.approximation.policy):
                return trace.unflatten(as_written(*arguments.arrays))
        return trace.unflatten(self._with_derivative_of(as_written, in_own_dtypes)(*arguments.arrays))

    def _traced(self, arguments: Arguments) -> Trace:
        roles = [SECRET] * len(arguments.arrays)
        return trace_function(arguments.bind(self.function), arguments.arrays, roles)

    def _optimized(self, trace: Trace) -> Graph:
        graph = pipeline.optimize(trace.graph, self.approximation)
        if self._warns:
            whole_program.warn_if_idle(self.approximation, trace.jaxpr)
        return graph

    def _with_derivative_of(
        self, as_written: Callable[..., list[jax.Array]], rewritten: Callable[[Sequence[jax.Array]], list[jax.Array]]
    ) -> Callable[..., list[jax.Array]]:
        """The graph has lost `stop_gradient` and custom rules, so derivatives come from the function itself."""

        @jax.custom_jvp
        def function(*arrays: jax.Array) -> list[jax.Array]:
            with whole_program.finished():
                return rewritten(arrays)

        def derivative(arrays: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
            with whole_program.differentiating(self.approximation.policy):
                return jvp_for_rule(as_written, arrays, tangents)

        function.defjvp(derivative, symbolic_zeros=True)
        return function


def _unpickled(function: Callable[..., Any], approximation: Approximation, marked: list[Any]) -> Approximated:
    """Marks are on objects, so the copies that a pickle made need them again."""
    for array in marked:
        public(array)
    return Approximated(function, approximation)


class _BoundForSpu(Approximated):
    """A function that SecretFlow compiles later. It may be sent to other parties, so it goes without secrets."""

    def __reduce__(self) -> Any:
        return _arrived, (pickling.dumps_without_secrets(self.function, small_too=False), self.approximation)


def _arrived(function: bytes, approximation: Approximation) -> Approximated:
    return _BoundForSpu(pickling.loads(function), approximation)


def _under_active_policy(function: Callable[..., Any], *, later: bool) -> Callable[..., Any]:
    active = handlers.active_everywhere()
    if not isinstance(active, Approximation):
        return function
    active._deferred |= later
    return _BoundForSpu(function, active) if later else Approximated(function, active, warns=False)


_entry_points = hooks.entry_points(
    wrap=functools.partial(_under_active_policy, later=False),
    wrap_for_later=functools.partial(_under_active_policy, later=True),
)
