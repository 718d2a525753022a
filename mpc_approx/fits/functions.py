"""The named elementwise functions, exact, for NumPy or JAX."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def library_of(x: Any) -> ModuleType:
    return np if isinstance(x, np.ndarray) else jnp


class _NumpyStandIn(np.lib.mixins.NDArrayOperatorsMixin):
    """Passes for a NumPy array, and hands each NumPy call on to the function of that name in `jax.numpy`."""

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def __array_function__(self, function: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        if not hasattr(jnp, function.__name__):
            return NotImplemented
        args, kwargs = jax.tree.map(lambda x: x.array if isinstance(x, _NumpyStandIn) else x, (args, kwargs))
        return _NumpyStandIn(getattr(jnp, function.__name__)(*args, **kwargs))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(ufunc, (), args, kwargs) if method == "__call__" else NotImplemented


def in_jax(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The function in a form that JAX can trace, whether it was written with JAX or with NumPy's functions."""

    def traceable(x: Any) -> Any:
        try:
            return function(x)
        except jax.errors.TracerArrayConversionError:
            result = function(_NumpyStandIn(x))
            return result.array if isinstance(result, _NumpyStandIn) else result

    return traceable


def erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x) if isinstance(x, np.ndarray) else jax.lax.erf(x)


def tanh(x: Any) -> Any:
    return np.tanh(x) if isinstance(x, np.ndarray) else jax.lax.tanh(x)


def sigmoid(x: Any) -> Any:
    return (1 + np.tanh(x / 2)) / 2 if isinstance(x, np.ndarray) else jax.lax.logistic(x)


def softplus(x: Any) -> Any:
    return library_of(x).logaddexp(x, 0)


def elu(x: Any, alpha: float = 1.0, width: float = 1.0) -> Any:
    library = library_of(x)
    negative = library.where(x > 0, 0, x)
    return library.where(x > 0, x, alpha * library.expm1(negative if width == 1 else negative / width))


def celu(x: Any, alpha: float = 1.0) -> Any:
    return elu(x, alpha, width=alpha)


# Klambauer et al., Self-Normalizing Neural Networks, 2017.
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "gelu": lambda x: x * (0.5 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    "gelu_erf": lambda x: x * (0.5 * (1 + erf(x * math.sqrt(0.5)))),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(softplus(x)),
    "sigmoid": sigmoid,
    "tanh": tanh,
    "erf": erf,
    "softplus": softplus,
    "log_sigmoid": lambda x: -softplus(-x),
    "elu": elu,
    "celu": celu,
    "selu": lambda x: SELU_SCALE * elu(x, SELU_ALPHA),
    "exp": lambda x: library_of(x).exp(x),
}

# What callers rely on: a probability may meet a logarithm next, and a softplus a square root.
LIMITS: dict[str, tuple[float, float]] = {
    "sigmoid": (0, 1),
    "tanh": (-1, 1),
    "erf": (-1, 1),
    "softplus": (0, math.inf),
    "log_sigmoid": (-math.inf, 0),
    "elu": (-1, math.inf),
}
