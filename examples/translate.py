"""Translates a batch with Flan-T5, an encoder-decoder model."""

import mpc_approx

prompts = ["translate English to French: Thank you very much.", "translate English to German: The house is small."]
print(*mpc_approx.generate(prompts, tokens=8, model="google/flan-t5-small").text, sep="\n")
