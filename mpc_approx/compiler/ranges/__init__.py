"""Bounds that hold for every input, proven from the weights, and the cheaper circuits that they allow."""
