"""Looks through a jaxpr and all those inside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax


def nested(value: Any) -> Iterator[jax.core.Jaxpr | jax.core.ClosedJaxpr]:
    """Each jaxpr in a jaxpr, an equation or a parameter, at any depth. A closed one is followed by its open one."""
    if isinstance(value, jax.core.ClosedJaxpr):
        yield value
        yield from nested(value.jaxpr)
    elif isinstance(value, jax.core.Jaxpr):
        yield value
        yield from nested(value.eqns)
    elif isinstance(value, jax.core.JaxprEqn):
        yield from nested(list(value.params.values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from nested(each)


def equations(value: Any) -> Iterator[jax.core.JaxprEqn]:
    """The equations inside a jaxpr or an equation, at any depth."""
    return (equation for jaxpr in nested(value) if isinstance(jaxpr, jax.core.Jaxpr) for equation in jaxpr.eqns)


def constants(value: Any) -> Iterator[Any]:
    return (constant for jaxpr in nested(value) if isinstance(jaxpr, jax.core.ClosedJaxpr) for constant in jaxpr.consts)
