"""What may excuse a wrong result, decided from the user's function on plain JAX and from nothing of ours.

The function's own jaxpr is run one operation at a time.

- It is *too large* for the ring if a secret value is not finite or passes 2^43, or a secret product passes 2^26.
- To see what is *lost to the resolution*, each secret input and each secret result that must be rounded is moved at
  random by up to two steps of the format. How far the outputs then spread shows cancellation and near-ties alike.
- To see what the kernels' *stated errors* amount to, each approximated function's result is moved by that error too.
"""

import contextvars
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ULP, LARGEST, LARGEST_PRODUCT = 2.0**-18, 2.0**43, 2.0**26
DRAWS = 16
# How far the reference's own rounding may move a result.
_FLOAT32 = 2.0**-22
_WHOLE = "whole function"
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated", "integer_pow"}
# For functions that stand alone: the absolute and the relative error that the default preset states.
_STATED = {
    **dict.fromkeys(("div", "sqrt", "rsqrt", "pow", "exp2"), (0, 1e-3)),
    **dict.fromkeys(("exp", "expm1"), (3e-5, 1e-3)),
    **dict.fromkeys(("log", "log1p"), (1e-4, 1e-3)),
    **dict.fromkeys(("tanh", "logistic", "erf", "sin", "cos"), (1.5e-3, 0)),
}
_ROUNDED = {*_PRODUCTS, *_STATED}
_CALLS = ("jaxpr", "call_jaxpr", "fun_jaxpr")
_marking = contextvars.ContextVar("marking", default=False)


def whole(function, absolute=0.0, relative=0.0, limit=LARGEST_PRODUCT / 2):
    """Marks a function that we promise as a whole, such as GELU or a masked softmax, for inputs up to `limit`.

    Large values inside it, such as x³ or a mask, excuse nothing. Outside `Allowance`, it is just the function.
    """

    def marked(x):
        if not _marking.get():
            return function(x)
        with jax.named_scope(_WHOLE):
            fixed = lax.stop_gradient(x)
            y = function(x + _must_be_below_one(fixed / limit))
            y = y + _stated_error(lax.stop_gradient(absolute + relative * jnp.abs(y)))
            if y.shape == x.shape:  # This term is zero, and moves the derivative.
                y = y + _stated_error(jnp.full_like(fixed, absolute + relative)) * (x - fixed)
        return y * np.float32(1)  # The result must be held like any product.

    return marked


@jax.jit
def _stated_error(bound):
    return 0 * bound


@jax.jit
def _must_be_below_one(x):
    return 0 * x


class Allowance:
    def __init__(self, function, arguments):
        token = _marking.set(True)
        try:
            self.closed = jax.make_jaxpr(lambda *each: function(*each))(*arguments)
        finally:
            _marking.reset(token)
        self.arrays = [jnp.asarray(x) for x in jax.tree.leaves(arguments)]

    @functools.cached_property
    def _plain(self):
        run = _Run(None, False)
        return run(self.closed, self.arrays), run.too_large

    @property
    def too_large(self):
        return self._plain[1]

    def growing(self, stated):
        """Each output's allowed errors, after each further draw. They only grow, so a caller may stop early."""
        plain = [np.asarray(y, np.float64) for y in self._plain[0]]
        spreads = [np.zeros(y.shape) for y in plain]
        for draw in range(DRAWS):
            moved = _Run(np.random.default_rng(draw), stated)(self.closed, self.arrays)
            with np.errstate(invalid="ignore"):
                changes = [
                    np.nan_to_num(np.abs(np.asarray(a, np.float64) - b), nan=np.inf)
                    for a, b in zip(moved, plain, strict=True)
                ]
            spreads = list(map(np.maximum, spreads, changes))
            # An entry that moves by a quarter of itself has lost its digits, and may be anything.
            yield [
                np.where(spread > np.maximum(np.abs(y) / 4, 2**-7), np.inf, 4 * spread)
                for spread, y in zip(spreads, plain, strict=True)
            ]


class _Run:
    """Runs a jaxpr on plain JAX. Each value goes with a flag that says whether it depends on a secret."""

    def __init__(self, random, stated):
        self.random, self.stated, self.too_large = random, stated, False

    def __call__(self, closed, arrays):
        return [y for y, _ in self._jaxpr(closed, [(self._rounded(x, 0), True) for x in arrays], False)]

    def _jaxpr(self, closed, operands, inside):
        jaxpr, constants = (closed.jaxpr, closed.consts) if hasattr(closed, "consts") else (closed, ())
        values = dict(zip(jaxpr.invars, operands, strict=True))
        values.update((var, (x, False)) for var, x in zip(jaxpr.constvars, constants, strict=True))

        def read(var):
            return (np.asarray(var.val, var.aval.dtype), False) if isinstance(var, jax.core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            here = inside or _WHOLE in str(eqn.source_info.name_stack)
            values.update(zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars)), here), strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn, operands, inside):
        op, params, arrays = eqn.primitive.name, eqn.params, [x for x, _ in operands]
        secret = any(flag for _, flag in operands)
        # Differentiation may split a marker, and leave a part that has no operand.
        if params.get("name") == "_stated_error" and arrays:
            return [(self._noise(arrays[0]) * np.float32(self.stated), secret)]
        if params.get("name") == "_must_be_below_one" and arrays:
            self.too_large |= not np.all(np.abs(arrays[0]) < 1)
            return [(np.zeros_like(arrays[0]), False)]
        if op in ("scan", "while", "cond"):
            return getattr(self, "_" + op)(params, operands, inside)
        if secret and (body := next((params[name] for name in _CALLS if name in params), None)):
            return self._jaxpr(body, operands, inside)
        functions, bind_params = eqn.primitive.get_bind_params(params)
        results = jax.tree.leaves(eqn.primitive.bind(*functions, *arrays, **bind_params))
        if not secret or not jnp.issubdtype(results[0].dtype, jnp.floating):
            return [(y, secret) for y in results]
        y = np.asarray(results[0])
        if not inside:
            self.too_large |= not np.all(np.abs(y) < (LARGEST_PRODUCT if op in _PRODUCTS else LARGEST))
        if self.stated and not inside and op in _STATED and (op != "div" or operands[1][1]):
            y = y + self._noise(_STATED[op][0] + _STATED[op][1] * np.abs(np.nan_to_num(y)))
        if op in _ROUNDED:
            y = self._rounded(y, _FLOAT32, inexact=op in _STATED)
        return [(each, True) for each in (y, *results[1:])]

    def _noise(self, bound):
        if self.random is None:
            return np.zeros_like(bound)
        return (bound * self.random.uniform(-1, 1, np.shape(bound))).astype(np.float32)

    def _rounded(self, x, relative, inexact=False):
        """Whole numbers are held exactly."""
        if x.dtype != np.float32:
            return x
        x = np.asarray(x)
        with np.errstate(all="ignore"):
            moved = x + self._noise(2 * ULP + np.abs(x) * relative)
            is_exact = (x == np.round(x)) & (np.abs(x) < 2**20) & (not inexact)
        return np.where(np.isfinite(moved) & ~is_exact, moved, x)

    def _scan(self, params, operands, inside):
        fixed, carried = params["num_consts"], params["num_carry"]
        constants, carry, stacks = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
        order, rows = range(params["length"])[:: -1 if params["reverse"] else 1], {}
        for i in order:
            given = [*constants, *carry, *((np.asarray(x)[i], flag) for x, flag in stacks)]
            results = self._jaxpr(params["jaxpr"], given, inside)
            carry, rows[i] = results[:carried], results[carried:]
        columns = zip(*(rows[i] for i in sorted(rows)), strict=True)
        return [*carry, *((np.stack([y for y, _ in each]), any(flag for _, flag in each)) for each in columns)]

    def _while(self, params, operands, inside):
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        carry = operands[second:]
        while self._jaxpr(params["cond_jaxpr"], [*operands[:first], *carry], inside)[0][0]:
            carry = self._jaxpr(params["body_jaxpr"], [*operands[first:second], *carry], inside)
        return carry

    def _cond(self, params, operands, inside):
        (index, secret), *rest = operands
        return [(y, flag or secret) for y, flag in self._jaxpr(params["branches"][int(index)], rest, inside)]
