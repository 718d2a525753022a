"""Checkpoints from the Hugging Face hub or a folder, as functions of their weights.

`Model` is all that the rest of the library sees. Behind it, a backend hides whether Flax or PyTorch defines the model,
and a layout hides whether it is a decoder or an encoder-decoder.
"""

from mpc_approx.models.layouts import Inputs
from mpc_approx.models.model import DTYPES, MAX_BATCH, ROUTES, Model, load
from mpc_approx.models.text import Prompt

__all__ = ["DTYPES", "MAX_BATCH", "ROUTES", "Inputs", "Model", "Prompt", "load"]
