"""Two questions to SmolLM2, a Llama model, on weights that are shared once. The padding hides their lengths."""

import mpc_approx

with mpc_approx.Generator("HuggingFaceTB/SmolLM2-135M-Instruct") as generator:
    for question in "What is the capital of France?", "What is the largest planet?":
        prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        print(question, generator.generate(prompt, tokens=9, pad_to=20).text)
