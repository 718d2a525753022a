"""Classifies an image with ViT: python examples/classify_image.py photo.jpg"""

import sys

import numpy as np
from PIL import Image

import mpc_approx

if len(sys.argv) != 2:
    sys.exit(__doc__)
model = mpc_approx.load("google/vit-base-patch16-224")
image = Image.open(sys.argv[1]).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
pixels = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1

shared, run = mpc_approx.prepare(
    lambda weights, pixels: model(weights, pixels).logits.argmax(-1), model.weights, pixels
)
with mpc_approx.Session() as session:
    print(model.config.id2label[session(run)(shared, pixels)[0]])
