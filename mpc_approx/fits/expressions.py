"""The ways to name a function on the command line."""

from __future__ import annotations

import ast
import importlib
import math
import operator
import os
import re
import sys
from typing import Any

import numpy as np
import simpleeval

from mpc_approx.errors import UsageError
from mpc_approx.fits.functions import FUNCTIONS
from mpc_approx.fits.solver.target import Function

_NUMPY = (
    "abs sqrt log log2 log1p expm1 sin cos tan arctan arcsin "
    "arccos sinh cosh arcsinh sign floor where clip minimum maximum"
)
_CALLS: dict[str, Any] = {**{name: getattr(np, name) for name in _NUMPY.split()}, **FUNCTIONS}
_CALLS |= {"min": np.minimum, "max": np.maximum, "relu": lambda x: np.maximum(x, 0)}
_OPERATORS = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.Pow: np.float_power,
    ast.USub: np.negative, ast.UAdd: np.positive,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_SYNTAX = (ast.Expr, ast.Constant, ast.Name, ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare)
_MAX_LENGTH = 1000


def parse(text: str) -> Function:
    """A known name, `module:function`, or an expression in x."""
    text = text.strip()
    if text in _CALLS:
        return _checked(lambda x: _CALLS[text](x), text)
    if re.fullmatch(r"[\w.]+:[\w.]+", text):
        return _checked(_imported(*text.split(":")), text)
    if len(text) > _MAX_LENGTH:
        raise UsageError(
            f"An expression may have {_MAX_LENGTH} characters. Put a longer one in a module, and pass module:function."
        )
    evaluator = simpleeval.SimpleEval(_OPERATORS, _CALLS, {"pi": math.pi, "e": math.e})
    evaluator.nodes = {kind: evaluator.nodes[kind] for kind in _SYNTAX}

    def function(x: np.ndarray) -> np.ndarray:
        evaluator.names["x"] = x
        return evaluator.eval(text.replace("^", "**"))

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
