"""The published approximations that we compare with, put into a model by hand as their users do."""

import contextlib
from unittest import mock

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np

from mpc_approx.policy import published
from mpc_approx.policy.recipes import PUBLISHED_RECIPES


def bolt_gelu(x):
    """Pang et al., BOLT, IEEE S&P 2024: x/2 + P(|x|) up to 2.7. P − |x|/2 is the same correction to ReLU."""
    terms = (
        0.001620808531841547,
        -0.03798164612714154 - 0.5,
        0.5410550166368381,
        -0.18352506127082727,
        0.020848611754127593,
    )
    return published.around_relu(x, 2.7, lambda a: published.horner(a, terms))


def bumblebee_silu(x):
    """Lu et al., BumbleBee, NDSS 2025: relu(x) + [|x| < 8]·|x|·(S(|x|) − 1)."""
    terms = (
        0.49352908920523014 - 1,
        0.3028510171823098,
        -0.06808619212463336,
        0.006747908074344234,
        -0.0002472776978734074,
    )
    return published.around_relu(x, 8, lambda a: a * published.horner(a, terms))


# Those that a policy can name, and two that only the benchmarks use.
APPROXIMATIONS = {
    function: {name.upper(): peer for name, peer in published.PUBLISHED[function].items()} | others
    for function, others in {"gelu": {"BOLT": bolt_gelu}, "silu": {"BumbleBee": bumblebee_silu}}.items()
}


@contextlib.contextmanager
def patched(recipe):
    """Puts the approximations of the recipe with this name into transformers' models."""
    from transformers.modeling_flax_utils import ACT2FN

    gelu, silu, softmax = map(PUBLISHED_RECIPES[recipe].published_for, ("gelu", "silu", "softmax"))
    activations = {name: gelu for name in ("gelu", "gelu_new") if gelu} | ({"silu": silu} if silu else {})
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(ACT2FN, activations))
        for module in (jax.nn, flax.linen) if softmax else ():
            stack.enter_context(mock.patch.object(module, "softmax", lambda x, axis=-1: softmax(x)))
        yield


def greedy(model, tokens, cached):
    """Generation unrolled into one program, with transformers' own cache and public positions if `cached`."""

    def generate(weights, ids):
        options, made = {}, []
        if model.config.is_encoder_decoder:
            options = {"method": "decode", "encoder_outputs": model(weights, ids, method="encode")}
            ids = np.full((len(ids), 1), model.config.decoder_start_token_id, np.int32)
        slots, seen = ids.shape[1] + tokens, 0
        if cached and tokens > 1:
            context = [options["encoder_outputs"]] if options else []
            layout = jax.eval_shape(lambda: model.flax.init_cache(len(ids), slots, *context))
            options["past_key_values"] = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), layout)
            options["decoder_attention_mask" if context else "attention_mask"] = np.ones((len(ids), slots), np.int32)
        for _ in range(tokens):
            if "attention_mask" in options:
                options["position_ids"] = np.broadcast_to(np.arange(seen, seen + ids.shape[1]), ids.shape)
            output = model(weights, ids, positions=slots, **options)
            made.append(jnp.argmax(output.logits[:, -1], -1)[:, None])
            if "past_key_values" in options:
                options["past_key_values"], seen, ids = output.past_key_values, seen + ids.shape[1], made[-1]
            else:
                ids = jnp.concatenate([ids, made[-1]], 1)
        return jnp.concatenate(made, 1)

    return generate
