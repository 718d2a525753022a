"""Measurements beside the best peers. docs/performance.md gives the commands and the figures."""
