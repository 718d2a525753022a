"""Classifies an image with ViT: python examples/classify_image.py photo.jpg"""

import sys

import mpc_approx

if len(sys.argv) != 2:
    sys.exit(__doc__)
with mpc_approx.pipeline("image-classification", "google/vit-base-patch16-224") as classify:
    print(classify(sys.argv[1])[0]["label"])
