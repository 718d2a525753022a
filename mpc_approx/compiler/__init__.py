"""Whole-program rewrites of a traced function. `pipeline.REWRITES` lists them, and each has a file of its own."""
