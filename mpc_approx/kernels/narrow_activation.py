"""Activations whose input is proven to lie in a narrow range, so that their comparisons can be packed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.planes import LANE_BITS, Planes, flipped, less
from mpc_approx.circuit.word import Word
from mpc_approx.fits.circuits import STEPS_PER_UNIT, Comparisons
from mpc_approx.kernels.activation_forms import ActivationForm

# Added to each count of steps, so that none is negative and the top bit tells the sign.
_ZERO = 2 ** (LANE_BITS - 1)
# The largest input, less what rounding may add. GPT-2's weights allow 280, and BERT's, ViT's and SmolLM2's less.
ACTIVATION_RANGE = _ZERO // STEPS_PER_UNIT - 1


@dataclass(frozen=True)
class NarrowActivation(ActivationForm):
    """An activation for inputs within ±ACTIVATION_RANGE, once it has stretched them."""

    def circuit(self, x: Fixed) -> Fixed:
        if not x.arithmetic.rounds:
            return self.activation.circuit(x)
        kind = PackedComparisons if x.arithmetic.oblivious else CoarseComparisons
        return self.activation.evaluate(kind(x, STEPS_PER_UNIT * self.activation.stretch))


class CoarseComparisons(Comparisons):
    """Compares whole steps instead of x. SPU rounds at random, so each answer may change within half a step."""

    def __init__(self, x: Fixed, steps_per_unit: float) -> None:
        super().__init__(x)
        self._steps_per_unit = steps_per_unit
        # Step k stands for x from k to k + 1, so step −1 − k mirrors it.
        self._steps = (x * steps_per_unit - 0.5).rounded

    @functools.cached_property
    def positive(self) -> Fixed:
        return self._steps >= 0

    def signed_inside(self, end: float) -> Fixed:
        return self.sign * self.magnitude_below([end]).sum()

    def magnitude_below(self, edges: Sequence[float]) -> Fixed:
        mirrored = self.sign * self._steps - (1 - self.positive)
        return mirrored.column < self._in_steps(edges)

    def below(self, edges: Sequence[float]) -> Fixed:
        return self._steps.column < self._in_steps(edges)

    def _in_steps(self, edges: Sequence[float]) -> np.ndarray:
        return np.clip(np.round(np.multiply(edges, self._steps_per_unit)), -_ZERO, _ZERO - 1).astype(int)


class PackedComparisons(CoarseComparisons):
    """The same answers from bit planes. The first costs about as much as SPU's comparison, and each other a third."""

    @functools.cached_property
    def positive(self) -> Fixed:
        return self._planes.as_integers(self._planes.top_bit).reshape(*self.x.shape)

    def signed_inside(self, end: float) -> Fixed:
        # On the right, x ≥ sign·end means outside, and on the left it means inside.
        at_least_signed_end = self._less(self._magnitudes, [end]) ^ self._planes.top_bit
        return self.positive - self._planes.as_integers(at_least_signed_end).reshape(*self.x.shape)

    def magnitude_below(self, edges: Sequence[float]) -> Fixed:
        return self._on_last_axis(self._less(self._magnitudes, edges))

    def below(self, edges: Sequence[float]) -> Fixed:
        return self._on_last_axis(self._less(self._planes.words, edges))

    @functools.cached_property
    def _planes(self) -> Planes:
        return Planes.of((self._steps + _ZERO).reshape(-1))

    @property
    def _magnitudes(self) -> Word:
        """Flipping all bits takes step −1 − k to step k, and costs nothing."""
        return self._planes.words ^ flipped(self._planes.top_bit)

    def _less(self, words: Word, edges: Sequence[float]) -> Word:
        return less(words.map(lambda a: jnp.expand_dims(a, 1)), self._planes.public(self._in_steps(edges) + _ZERO))

    def _on_last_axis(self, bits: Word) -> Fixed:
        return self._planes.as_integers(bits).transposed.reshape(*self.x.shape, -1)
