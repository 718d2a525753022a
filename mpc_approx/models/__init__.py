"""Checkpoints from the Hugging Face hub or a folder, as functions of their weights."""

from mpc_approx.models.model import DTYPES, Model, load

__all__ = ["DTYPES", "Model", "load"]
