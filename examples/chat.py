"""Two questions to SmolLM2, a Llama model, on weights that are shared once. The padding hides their lengths."""

import mpc_approx

with mpc_approx.Generator("HuggingFaceTB/SmolLM2-135M-Instruct") as generator:
    for question in "What is the capital of France?", "What is the largest planet?":
        messages = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": question}]
        print(question, generator.generate(messages, tokens=9, pad_to=24).text)
