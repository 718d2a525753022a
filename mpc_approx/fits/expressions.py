"""The ways to name a function on the command line."""

from __future__ import annotations

import ast
import functools
import importlib
import math
import operator
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import simpleeval

from mpc_approx.errors import UsageError
from mpc_approx.fits.functions import FUNCTIONS, in_jax, library_of
from mpc_approx.fits.solver.target import Function

# NumPy's functions that an expression may call, with the number of arguments that each takes here. NumPy itself would
# take one more for an array to overwrite.
_ONE_ARGUMENT = "abs sqrt log log2 log1p expm1 sin cos tan arctan arcsin arccos sinh cosh arcsinh sign floor"
_ARGUMENTS = {**dict.fromkeys(_ONE_ARGUMENT.split(), 1), "minimum": 2, "maximum": 2, "where": 3, "clip": 3}
_SYNTAX = (ast.Constant, ast.Name, ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare)
_MAX_LENGTH = 1000


def _as_floats(*values: Any) -> list[Any]:
    """All in NumPy, or all in JAX if one is. Python's own numbers would raise errors, or grow without end."""
    if any(isinstance(value, jax.Array) for value in values):
        return [value.astype(float) if isinstance(value, jax.Array) else float(value) for value in values]
    return [np.asarray(value, np.float64) for value in values]


def _on_floats(name: str, function: Callable[..., Any], counts: range) -> Callable[..., Any]:
    def call(*values: Any) -> Any:
        if len(values) not in counts:
            expected = counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
            raise TypeError(f"{name} takes {expected} argument(s), not {len(values)}")
        return function(*_as_floats(*values))

    return call


def _in_library(name: str, count: int) -> Callable[..., Any]:
    return _on_floats(name, lambda *values: getattr(library_of(values[0]), name)(*values), range(count, count + 1))


def _power(base: Any, exponent: Any) -> Any:
    """JAX multiplies out a power only if its exponent is an `int`, and that decides stock SPU's cost."""
    is_whole = isinstance(exponent, float) and exponent.is_integer() and abs(exponent) <= 64
    return base ** (int(exponent) if is_whole else exponent)


_CALLS = {name: _in_library(name, count) for name, count in _ARGUMENTS.items()}
_CALLS |= {name: _on_floats(name, function, range(1, 2)) for name, function in FUNCTIONS.items()}
_CALLS |= {name: _on_floats(name, FUNCTIONS[name], range(1, 3)) for name in ("elu", "celu")}
_CALLS |= {
    "min": _on_floats("min", lambda *values: functools.reduce(_CALLS["minimum"], values), range(2, 100)),
    "max": _on_floats("max", lambda *values: functools.reduce(_CALLS["maximum"], values), range(2, 100)),
    "relu": _on_floats("relu", lambda x: _CALLS["maximum"](x, 0), range(1, 2)),
}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv, ast.Pow: _power,
    ast.USub: operator.neg, ast.UAdd: operator.pos,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip


def parse(text: str) -> Function:
    """A known name, `module:function`, or an expression in x. Names and expressions take NumPy or JAX arrays."""
    text = text.strip()
    if text in _CALLS:
        return _checked(_CALLS[text], text)
    if re.fullmatch(r"[\w.]+:[\w.]+", text):
        return _checked(in_jax(_imported(*text.split(":"))), text)
    if len(text) > _MAX_LENGTH:
        raise UsageError(
            f"An expression may have {_MAX_LENGTH} characters. Put a longer one in a module, and pass module:function."
        )
    operators = {kind: _on_floats("an operator", function, range(1, 3)) for kind, function in _OPERATORS.items()}
    evaluator = simpleeval.SimpleEval(operators, _CALLS, {"pi": math.pi, "e": math.e})
    evaluator.nodes = {kind: evaluator.nodes[kind] for kind in _SYNTAX}

    def function(x: np.ndarray) -> np.ndarray:
        # simpleeval's own parser would take the first of several statements, and drop the rest.
        tree = ast.parse(text.replace("^", "**"), "the expression", mode="eval")
        evaluator.names["x"] = x
        return evaluator.eval(text, previously_parsed=tree.body)

    return _checked(function, text)


def _imported(module: str, name: str) -> Any:
    sys.path.append(os.getcwd())  # As `python -m` would, but after the installed packages.
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except Exception as error:
        raise UsageError(
            f"Cannot import {module}:{name} ({type(error).__name__}: {error}). Check both names."
        ) from None
    finally:
        sys.path.pop()


def _checked(function: Function, text: str) -> Function:
    def call(x: np.ndarray) -> np.ndarray:
        try:
            return function(x)
        except Exception as error:
            hint = (
                f"Write an expression in x such as 'x*sigmoid(x)', from + - * / ^ < > and {', '.join(sorted(_CALLS))}."
            )
            raise UsageError(f"Cannot evaluate {text!r}: {str(error).rstrip('.')}. {hint}") from None

    return call
