"""Translates a batch with Flan-T5, an encoder-decoder model."""

import mpc_approx

prompts = ["Translate to German: My dog is small.", "Translate to French: Good morning."]
print(*mpc_approx.generate(prompts, tokens=8, model="google/flan-t5-small").text, sep="\n")
