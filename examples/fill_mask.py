"""Fills a mask with BERT. Where the mask stands stays secret."""

import mpc_approx

with mpc_approx.pipeline("fill-mask", "google-bert/bert-base-uncased") as fill:
    print(fill("The capital of France is [MASK].")[0]["token_str"])
