"""The small constants that keep a division, a root or a logarithm away from 0, as in `x + 1e-8`.

Fixed point loses most or all of such a constant, and the result at x = 0 depends on nothing else.
"""

from __future__ import annotations

from dataclasses import dataclass

from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.together import negative_together
from mpc_approx.kernels.exponents import STEP, Units

# Larger constants keep three digits in the default format.
MAX_EPSILON = 2.0**-8
_MAGNIFICATION_BITS = 2 * STEP


@dataclass(frozen=True)
class Guard:
    """Says that an operand is a sum with `epsilon`, or its maximum with it."""

    epsilon: float
    # Whether the operand may be negative, which takes a second comparison.
    signed: bool = False


def restore_epsilon(x: Fixed, guard: Guard | None) -> tuple[Fixed, Units | None]:
    """x with what the encoding of the epsilon lost, in a finer unit where |x| is below 1."""
    if guard is None:
        return x, None
    if guard.signed:
        below_one, below_minus_one = negative_together([x - 1, x + 1])
        is_small = below_one - below_minus_one
    else:
        is_small = x < 1
    magnification = 2**_MAGNIFICATION_BITS
    magnified = (x - guard.epsilon) * magnification + guard.epsilon * magnification
    units = Units(concatenate([is_small.column, (1 - is_small).column]), (-_MAGNIFICATION_BITS, 0))
    return x + is_small.gate(magnified - x), units
