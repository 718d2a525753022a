"""Sentiment with DistilBERT. The parties learn that no text has over 16 tokens, and the client only the labels."""

import mpc_approx

texts = ["A warm, funny and quietly moving film.", "Dull."]
with mpc_approx.pipeline(model="distilbert/distilbert-base-uncased-finetuned-sst-2-english") as classify:
    for text, result in zip(texts, classify(texts, pad_to=16), strict=True):
        print(f"{result['label']}: {text}")
