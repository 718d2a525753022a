"""The named elementwise functions, exact, for NumPy or JAX."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _library(x: Any) -> Any:
    return np if isinstance(x, np.ndarray) else jnp


def erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x) if isinstance(x, np.ndarray) else jax.lax.erf(x)


def tanh(x: Any) -> Any:
    return np.tanh(x) if isinstance(x, np.ndarray) else jax.lax.tanh(x)


def sigmoid(x: Any) -> Any:
    return (1 + np.tanh(x / 2)) / 2 if isinstance(x, np.ndarray) else jax.lax.logistic(x)


def softplus(x: Any) -> Any:
    return _library(x).logaddexp(x, 0)


FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "gelu": lambda x: x * (0.5 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    "gelu_erf": lambda x: x * (0.5 * (1 + erf(x * math.sqrt(0.5)))),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(softplus(x)),
    "sigmoid": sigmoid,
    "tanh": tanh,
    "erf": erf,
    "softplus": softplus,
    "exp": lambda x: _library(x).exp(x),
}
