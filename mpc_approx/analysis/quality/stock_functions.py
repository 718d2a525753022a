"""SPU's own functions of a secret, step by step in emulated fixed point, so that they fail where SPU's fail.

The methods and their coefficients are those of SPU 0.9's defaults, in its `fxp_base.cc`, `fxp_approx.cc` and
`polymorphic.cc`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from mpc_approx.circuit.emulation import Emulation
from mpc_approx.circuit.settings import SpuSettings

_LOG1P = (0, 0.9999964, -0.4998741, 0.331799, -0.2407338, 0.1676541, -0.0953294, 0.0360885, -0.0064535)
_RSQRT = (4.14285016, -15.47994394, 38.4714796, -49.86605845, 26.02942339)
_ERF = (1, 0.278393, 0.230389, 0.000972, 0.078108)
# The weights of the odd Chebyshev polynomials.
_TANH = (1.2514046, -0.3655988, 0.1725314, -0.0894345, 0.047703, -0.0258303, 0.0143388, -0.0085417, 0.0061231)
_SINE = (-0.0757079, -0.8532364, 0.2474789, -0.0271984, 0.001675)


class StockFunctions:
    """Operands are doubles on the format's grid, or integers. `by_name` has a function for each JAX primitive."""

    def __init__(self, settings: SpuSettings, random: np.random.Generator) -> None:
        self.format, self.squarings, self.random = settings.format, settings.exp_squarings, random
        self.numbers = Emulation(settings.format, np)
        self.by_name: dict[str, Callable[..., np.ndarray]] = {
            "exp": self.exp,
            "exp2": lambda x: self.exp(self.times(x, math.log(2))),
            "expm1": lambda x: self.exp(x) - 1,
            "logistic": lambda x: self.divide(np.ones(()), 1 + self.exp(-x)),
            "log": self.log,
            "log1p": lambda x: self.log(1 + x),
            "pow": self.power,
            "div": self.divide,
            "rem": self.remainder,
            "rsqrt": self.rsqrt,
            "sqrt": self.sqrt,
            "tanh": lambda x: self._odd_series(self.times(np.clip(x, -5, 5), 0.2), _TANH),
            "sin": self.sine,
            "cos": lambda x: self.sine(math.pi / 2 - x),
            "erf": self.erf,
            "lt": lambda a, b: self.less(a, b),
            "gt": lambda a, b: self.less(b, a),
            "le": lambda a, b: ~self.less(b, a),
            "ge": lambda a, b: ~self.less(a, b),
            "max": lambda a, b: np.where(self.less(a, b), b, a),
            "min": lambda a, b: np.where(self.less(a, b), a, b),
        }

    def truncate(self, product: np.ndarray) -> np.ndarray:
        """Rounds up with a probability equal to the dropped fraction."""
        dice = self.random.random(np.shape(product))
        return np.floor(self.numbers.overflow(product) / self.format.ulp + dice) * self.format.ulp

    def times(self, x: np.ndarray, constant: float | np.ndarray) -> np.ndarray:
        return self.truncate(x * np.asarray(self.numbers.encode(np.asarray(constant))))

    def less(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The sign of the difference, which may wrap."""
        return self.numbers.wrap(a - b, 1) < 0 if a.dtype.kind == "f" else a < b

    def exp(self, x: np.ndarray) -> np.ndarray:
        y = 1 + self.truncate(x * 2.0**-self.squarings)
        for _ in range(self.squarings):
            y = self.truncate(y * y)
        return y

    def divide(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.dtype.kind != "f":
            return self._divide_integers(a, b)
        # Goldschmidt's method, on a divisor that is scaled into [1/2, 1).
        factor = self._normalizer(np.abs(b), 1)
        scaled = self.truncate(np.abs(b) * factor)
        inverse = 2.9142 - 2 * scaled
        error = 1 - self.truncate(scaled * inverse)
        inverse = self.truncate(self.truncate(inverse * (1 + error)) * (1 + self.truncate(error * error)))
        return np.where(b < 0, -1, 1) * self.truncate(self.truncate(inverse * a) * factor)

    def _divide_integers(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """A division in fixed point, which is then corrected by at most 1."""
        dividend, divisor = np.abs(a), np.abs(b)
        guess = self.divide(dividend.astype(np.float64), divisor.astype(np.float64)).astype(np.int64)
        quotient = guess + ((guess + 1) * divisor <= dividend) - (guess * divisor > dividend)
        return quotient * np.sign(a) * np.sign(b)

    def remainder(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        quotient = self.divide(a, b)
        return a - (self.truncate(np.trunc(quotient) * b) if a.dtype.kind == "f" else quotient * b)

    def log(self, x: np.ndarray) -> np.ndarray:
        bits = self.format.fraction_bits
        exponent = np.where(x == 0, -bits - 1, np.minimum(np.frexp(x)[1] - 1, bits + 1))
        exponent = np.where(x < 0, bits + 1, exponent)
        mantissa = self.truncate(x * self._normalizer(x, 0))
        return self.truncate(polynomial.polyval(mantissa - 1, _LOG1P)) + self.times(exponent, math.log(2))

    def power(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return np.where((y < 0) & (np.abs(x) != 1), 0, x ** (np.abs(y) % 64))
        octaves = self.times(self.truncate(y * self.log(np.abs(x))), 1 / math.log(2))
        # Only five bits of the whole part are read.
        magnitude = 2 ** (octaves % 32 - np.where(octaves < 0, 32, 0))
        magnitude = np.floor(magnitude / self.format.ulp) * self.format.ulp
        return np.where((x < 0) & (np.floor(y) % 2 == 1), -magnitude, magnitude)

    def rsqrt(self, x: np.ndarray) -> np.ndarray:
        factor = self._normalizer(x, 2)
        root = np.floor(np.sqrt(factor) / self.format.ulp) * self.format.ulp
        return self.truncate(self.truncate(polynomial.polyval(self.truncate(x * factor), _RSQRT)) * root)

    def sqrt(self, x: np.ndarray) -> np.ndarray:
        inverse = self.rsqrt(x)
        root = self.truncate(x * inverse)
        return self.truncate(root * (1.5 - self.truncate(root * self.times(inverse, 0.5))))

    def sine(self, x: np.ndarray) -> np.ndarray:
        turns = np.floor(self.times(x + math.pi, 1 / (2 * math.pi)))
        return self._odd_series(self.times(x - self.times(turns, 2 * math.pi), 0.8 / math.pi), _SINE)

    def erf(self, x: np.ndarray) -> np.ndarray:
        inside = self.truncate(1 - polynomial.polyval(np.minimum(np.abs(x), 3), _ERF) ** -4)
        return np.sign(x) * np.where(np.abs(x) < 3, inside, 1)

    def _normalizer(self, x: np.ndarray, extra_bits: int) -> np.ndarray:
        """The power of two that scales x into [1, 2), over 2^extra_bits. It is 0 if the format cannot hold it."""
        factor = 2.0 ** (1 - np.frexp(x)[1] - extra_bits)
        return np.where((x > 0) & (factor >= self.format.ulp), factor, 0)

    def _odd_series(self, x: np.ndarray, weights: Sequence[float]) -> np.ndarray:
        coefficients = np.zeros(2 * len(weights))
        coefficients[1::2] = weights
        return self.truncate(chebyshev.chebval(x, coefficients))
