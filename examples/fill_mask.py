"""Fills a mask with BERT. Where the mask stands stays secret, and only that row reaches the output layer's argmax."""

import jax.numpy as jnp

import mpc_approx

model = mpc_approx.load("google-bert/bert-base-uncased")
batch = model.tokenizer(["The capital of France is [MASK]."], padding="max_length", max_length=12, return_tensors="np")
inputs = batch["input_ids"], batch["attention_mask"], batch["input_ids"] == model.tokenizer.mask_token_id


def fill(weights, ids, mask, is_masked):
    logits = model(weights, ids, mask).logits
    return jnp.einsum("bt,btv->bv", is_masked.astype(logits.dtype), logits).argmax(-1)


shared, run = mpc_approx.prepare(fill, model.weights, *inputs)
with mpc_approx.Session() as session:
    print(model.decode(session(run)(shared, *inputs)))
