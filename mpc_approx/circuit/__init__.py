"""Fixed-point numbers, the arithmetics that give them a meaning, their prices, and the kernel primitive."""
