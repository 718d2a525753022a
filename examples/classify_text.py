"""Sentiment with DistilBERT. The padding mask is secret too, so the parties do not learn the texts' lengths."""

import mpc_approx

model = mpc_approx.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
texts = ["A warm, funny and quietly moving film.", "Dull."]
batch = model.tokenizer(texts, padding="max_length", max_length=16, return_tensors="np")
inputs = batch["input_ids"], batch["attention_mask"]


def classify(weights, ids, mask):
    return model(weights, ids, mask).logits.argmax(-1)


shared, run = mpc_approx.prepare(classify, model.weights, *inputs)
with mpc_approx.Session() as session:
    for text, label in zip(texts, session(run)(shared, *inputs), strict=True):
        print(f"{model.config.id2label[label]}: {text}")
