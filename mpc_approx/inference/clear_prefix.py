"""The owner computes the keys and values of tokens that it knows in the clear, and shares them as it does weights."""

from __future__ import annotations

import functools

import jax
import numpy as np
from jax import Array

from mpc_approx.errors import UsageError
from mpc_approx.inference.constraints import Constraints
from mpc_approx.inference.decoding import Past
from mpc_approx.inference.shared import SharedModel
from mpc_approx.models import Model
from mpc_approx.models.backend import Cache, Weights


def tell_owner(shared: SharedModel, ids: np.ndarray | None, length: int) -> np.ndarray | None:
    """Gives the client's tokens to the owner. They go as shares, since the helper would read a plain message too."""
    session = shared.session
    given = ids if "client" in session.roles else jax.ShapeDtypeStruct((length,), np.int32)
    return session.reveal(session.share(given), "owner")


def compute(shared: SharedModel, ids: np.ndarray | None, length: int) -> Past:
    """The shared past of `length` tokens. All parties call this, and only the owner has `ids`."""
    model, session = shared.model, shared.session
    read = functools.partial(past_in_the_clear, model)
    with session.all_or_none():
        if "owner" not in session.roles:
            past = jax.eval_shape(read, model.shapes, jax.ShapeDtypeStruct((1, length), np.int32))
        elif ids is None or ids.min() < 0 or ids.max() >= model.config.get_text_config().vocab_size:
            raise UsageError("The prefix has tokens beyond the model's vocabulary. Use the model's own tokenizer.")
        else:
            past = jax.jit(read)(model.weights, ids[None])
    return session.share(past, "owner")


def past_in_the_clear(model: Model, weights: Weights, ids: Array) -> Past:
    mask, positions = np.ones(ids.shape, np.int32), np.arange(ids.shape[1], dtype=np.int32)[None]
    _, cache = model.backend.decode(weights, ids, mask, positions, Cache([], None))
    return Past([x.astype(np.float32) for x in cache.past], ids if Constraints.of(model).reads_text else None)
