"""Chooses the next token from secret logits: the likeliest, or a sample."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.inference.constraints import BAN
from mpc_approx.inference.request import Job

# A token this far below the best, after the temperature, has a probability that fixed point rounds to 0.
_LOWEST_SCORE = -16.0
# Halvings that find the edge of the nucleus, to within 16 / 2^13 = 0.002 in the score.
_HALVINGS = 13
# Below this, a temperature or a `top_p` leaves only the best token, and its digits would be lost in fixed point.
_SMALLEST = 1e-3


class Nucleus(NamedTuple):
    top_p: np.ndarray
    temperature: np.ndarray
    inverse_temperature: np.ndarray


class Noise(NamedTuple):
    """The client's secret input to one sampling step."""

    # The argmax of the logits plus this is a sample (the Gumbel-max trick).
    gumbel: np.ndarray
    nucleus: Nucleus | None


def draw(job: Job, vocabulary: int, temperature: float, top_p: float, random: np.random.Generator) -> Noise | None:
    if not job.sampled:
        return None
    gumbel = (temperature * random.gumbel(size=(job.batch, job.top_k or vocabulary))).astype(np.float32)
    if not job.nucleus:
        return Noise(gumbel, None)
    temperature = max(temperature, _SMALLEST)
    values = max(top_p, _SMALLEST), temperature, 1 / temperature
    return Noise(gumbel, Nucleus(*(np.full((1, 1), value, np.float32) for value in values)))


def choose(logits: Array, top_k: int, noise: Noise | None) -> Array:
    if noise is None:
        return jnp.argmax(logits, -1)
    if not top_k:
        if noise.nucleus:
            logits = logits - BAN * _outside_nucleus(logits, noise.nucleus)
        return jnp.argmax(logits + noise.gumbel, -1)
    logits, candidates = jax.lax.top_k(logits, top_k)
    if noise.nucleus:
        logits = logits - BAN * _outside_sorted_nucleus(logits, noise.nucleus)
    return jnp.take_along_axis(candidates, jnp.argmax(logits + noise.gumbel, -1)[:, None], -1)[:, 0]


def _scores(logits: Array, best: Array, nucleus: Nucleus) -> Array:
    """Log-probabilities relative to the best token's. They are clipped first, so that the product cannot overflow."""
    return jnp.maximum(logits - best, _LOWEST_SCORE * nucleus.temperature) * nucleus.inverse_temperature


def _outside_sorted_nucleus(logits: Array, nucleus: Nucleus) -> Array:
    """Marks each token of a falling row whose betters already hold more than `top_p` of the probability."""
    weights = jnp.exp(_scores(logits, logits[:, :1], nucleus))
    count = logits.shape[-1]
    of_betters = weights @ np.triu(np.ones((count, count), np.float32), 1)
    return of_betters > nucleus.top_p * weights.sum(-1, keepdims=True)


def _outside_nucleus(logits: Array, nucleus: Nucleus) -> Array:
    """The same for a row in any order. Bisection finds the nucleus's lowest score for far less than a sort costs."""
    scores = _scores(logits, logits.max(-1, keepdims=True), nucleus)
    weights = jnp.exp(scores)
    needed = nucleus.top_p * weights.sum(-1, keepdims=True)
    edge = jnp.full_like(needed, _LOWEST_SCORE)
    for halving in range(1, _HALVINGS + 1):
        higher = edge - _LOWEST_SCORE / 2**halving
        held = jnp.where(scores >= higher, weights, 0).sum(-1, keepdims=True)
        edge = jnp.where(held >= needed, higher, edge)
    return scores < edge
