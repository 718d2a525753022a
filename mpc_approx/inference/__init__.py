"""The jobs that run a model on SPU."""
