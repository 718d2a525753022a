"""Rewrites of a graph, one in each file."""
