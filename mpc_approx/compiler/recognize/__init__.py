"""Finds the functions that have kernels, however they are written."""
