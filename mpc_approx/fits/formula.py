"""An elementwise function as plain data, to be evaluated, compared, saved and pickled without its Python code."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx import _compat
from mpc_approx.circuit.primitive import kernel_p
from mpc_approx.errors import UsageError
from mpc_approx.fits import functions

MAX_STEPS = 256


class Operation(NamedTuple):
    operands: int
    # Takes NumPy or `jax.numpy`, and then the operands.
    compute: Callable[..., Any]


def _library_call(name: str, operands: int) -> Operation:
    return Operation(operands, lambda library, *values: getattr(library, name)(*values))


def _special(in_scipy: str, in_lax: Callable[[Array], Array]) -> Operation:
    def compute(library: ModuleType, x: Any) -> Any:
        from scipy import special  # It takes long to load, and is seldom needed.

        return getattr(special, in_scipy)(x) if library is np else in_lax(x)

    return Operation(1, compute)


# By the names of JAX's primitives. Truth values are the numbers 0 and 1.
OPERATIONS: dict[str, Operation] = {
    **{name: _library_call(name, 1) for name in ("abs", "sign", "floor", "ceil", "sqrt", "cbrt")},
    **{name: _library_call(name, 1) for name in ("exp", "exp2", "expm1", "log", "log1p")},
    **{name: _library_call(name, 1) for name in ("sin", "cos", "tan", "sinh", "cosh")},
    **{name: _library_call(name.replace("a", "arc", 1), 1) for name in ("asin", "acos", "atan", "asinh", "atanh")},
    "neg": _library_call("negative", 1),
    "add": _library_call("add", 2),
    "sub": _library_call("subtract", 2),
    "mul": _library_call("multiply", 2),
    "div": _library_call("divide", 2),
    "pow": _library_call("power", 2),
    "max": _library_call("maximum", 2),
    "min": _library_call("minimum", 2),
    "rem": _library_call("fmod", 2),
    "atan2": _library_call("arctan2", 2),
    "gt": _library_call("greater", 2),
    "ne": _library_call("not_equal", 2),
    "rsqrt": Operation(1, lambda library, x: 1 / library.sqrt(x)),
    "tanh": Operation(1, lambda _, x: functions.tanh(x)),
    "logistic": Operation(1, lambda _, x: functions.sigmoid(x)),
    "erf": Operation(1, lambda _, x: functions.erf(x)),
    "erf_inv": _special("erfinv", lax.erf_inv),
    "lgamma": _special("gammaln", lax.lgamma),
    "digamma": _special("digamma", lax.digamma),
    "bessel_i0e": _special("i0e", lax.bessel_i0e),
    "bessel_i1e": _special("i1e", lax.bessel_i1e),
    "select_n": Operation(3, lambda library, which, if_false, if_true: library.where(which != 0, if_true, if_false)),
}
_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
_LOGIC = ("and", "or", "not")
_COPIES = ("broadcast_in_dim", "copy", "stop_gradient")


class NotElementwise(Exception):
    """An operation that a formula cannot hold. The argument names it."""


@dataclass(frozen=True)
class Step:
    """The input "x", a "constant" with its value, or an operation on the results of the earlier steps `operands`."""

    op: str
    operands: tuple[int, ...] = ()
    value: float = 0.0

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012


@dataclass(frozen=True)
class Formula:
    """A function of one real number. Its result is that of its last step."""

    steps: tuple[Step, ...]

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    def __post_init__(self) -> None:
        if not 0 < len(self.steps) <= MAX_STEPS:
            raise UsageError(f"A function may have 1 to {MAX_STEPS} steps, not {len(self.steps)}")
        for place, step in enumerate(self.steps):
            is_leaf = step.op in ("x", "constant") and not step.operands
            is_operation = step.op in OPERATIONS and len(step.operands) == OPERATIONS[step.op].operands
            if not (is_leaf or is_operation) or not all(0 <= operand < place for operand in step.operands):
                raise UsageError(f"Step {place} is not a known operation on earlier steps")

    def __call__(self, x: Any) -> Any:
        """The function of a NumPy or JAX array of floats."""
        library: ModuleType = np if isinstance(x, np.ndarray) else jnp
        values: list[Any] = []
        with np.errstate(all="ignore"):
            for step in self.steps:
                if step.op == "x":
                    values.append(x)
                elif step.op == "constant":
                    values.append(library.full_like(x, step.value))
                else:
                    result = OPERATIONS[step.op].compute(library, *(values[place] for place in step.operands))
                    values.append(result.astype(x.dtype))
        return values[-1]

    @staticmethod
    def of(function: Callable[[Array], Array]) -> Formula:
        """Traces a JAX function. Raises `NotElementwise` if it is more than a formula."""
        recorder = Recorder()
        results = _record_function(recorder, function, recorder.x)
        if len(results) != 1:
            raise NotElementwise(f"{len(results)} results")
        return recorder.formula(results[0])


class Recorder:
    """Writes down JAX's primitives as steps. A value is the number of the step that makes it."""

    def __init__(self) -> None:
        self._places: dict[Step, int] = {}
        self.x = self._add(Step("x"))

    def constant(self, value: float) -> int:
        if not math.isfinite(value):
            raise NotElementwise(f"the constant {value}")
        return self._add(Step("constant", value=float(value)))

    def inline(self, formula: Formula, x: int) -> int:
        places: list[int] = []
        for step in formula.steps:
            operands = tuple(places[operand] for operand in step.operands)
            places.append(x if step.op == "x" else self._add(Step(step.op, operands, step.value)))
        return places[-1]

    def primitive(self, op: str, operands: Sequence[int], params: Mapping[str, Any], dtypes: Sequence[Any]) -> int:
        """`dtypes` has that of the first operand and that of the result."""
        source, result = dtypes
        gives_floats = jnp.issubdtype(result, jnp.floating)
        if op in _COPIES or (op == "convert_element_type" and (gives_floats or source in (bool, result))):
            return operands[0]
        if op in _COMPARISONS or (op in _LOGIC and result == np.bool_):
            return self._truth(op, *operands)
        if op == "select_n" and len(operands) == 3:
            return self._apply(op, *operands)
        if not gives_floats:  # Integers round and wrap.
            raise NotElementwise(f"{op} to {np.dtype(result)}")
        if op == "integer_pow":
            return self._apply("pow", operands[0], self.constant(params["y"]))
        if op == "erfc":
            return self._complement(self._apply("erf", *operands))
        if op == "clamp":
            low, x, high = operands
            return self._apply("min", self._apply("max", x, low), high)
        if op not in OPERATIONS or len(operands) != OPERATIONS[op].operands:
            raise NotElementwise(op)
        return self._apply(op, *operands)

    def formula(self, result: int) -> Formula:
        """The steps that `result` needs, in an order that does not depend on the order of recording."""
        recorded = list(self._places)
        kept: list[Step] = []
        places: dict[int, int] = {}

        def keep(old: int) -> int:
            if old not in places:
                step = recorded[old]
                kept.append(Step(step.op, tuple(map(keep, step.operands)), step.value))
                places[old] = len(kept) - 1
            return places[old]

        keep(result)
        return Formula(tuple(kept))

    def _truth(self, op: str, a: int, b: int = 0) -> int:
        """Comparisons in terms of > and ≠, and logic as arithmetic."""
        forms: dict[str, Callable[[], int]] = {
            "gt": lambda: self._apply("gt", a, b),
            "lt": lambda: self._apply("gt", b, a),
            "ge": lambda: self._complement(self._apply("gt", b, a)),
            "le": lambda: self._complement(self._apply("gt", a, b)),
            "ne": lambda: self._apply("ne", a, b),
            "eq": lambda: self._complement(self._apply("ne", a, b)),
            "and": lambda: self._apply("mul", a, b),
            "or": lambda: self._apply("max", a, b),
            "not": lambda: self._complement(a),
        }
        return forms[op]()

    def _complement(self, value: int) -> int:
        return self._apply("sub", self.constant(1), value)

    def _apply(self, op: str, *operands: int) -> int:
        return self._add(Step(op, operands))

    def _add(self, step: Step) -> int:
        if len(self._places) >= MAX_STEPS:
            raise NotElementwise(f"more than {MAX_STEPS} steps")
        return self._places.setdefault(step, len(self._places))


def _record_function(recorder: Recorder, function: Callable[[Array], Array], x: int) -> list[int]:
    # On two elements, a function that mixes them shows itself by a sum, a slice or the like.
    closed = jax.make_jaxpr(lambda array: function(array))(jax.ShapeDtypeStruct((2,), np.float32))
    return _record_jaxpr(recorder, closed, [x])


def _record_jaxpr(recorder: Recorder, closed: Any, inputs: Sequence[int]) -> list[int]:
    def constant(value: Any) -> int:
        if isinstance(value, jax.core.Tracer) or np.size(value) != 1:
            raise NotElementwise("an array that it closes over")
        return recorder.constant(np.asarray(value).item())

    def read(var: Any) -> int:
        return constant(var.val) if isinstance(var, jax.core.Literal) else places[var]

    jaxpr, constants = (closed.jaxpr, closed.consts) if isinstance(closed, jax.core.ClosedJaxpr) else (closed, ())
    places = dict(zip((*jaxpr.invars, *jaxpr.constvars), (*inputs, *map(constant, constants)), strict=True))
    for equation in jaxpr.eqns:
        op, operands = equation.primitive.name, [read(var) for var in equation.invars]
        if op in _compat.CALLS:
            results = _record_jaxpr(recorder, equation.params[_compat.CALLS[op]], operands)
        elif equation.primitive is kernel_p and len(operands) == 1:
            results = _record_function(recorder, equation.params["kernel"].exact, operands[0])
        elif operands and len(equation.outvars) == 1:
            dtypes = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
            results = [recorder.primitive(op, operands, equation.params, dtypes)]
        else:
            raise NotElementwise(op)
        places.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]
