"""The model as PyTorch itself loads and runs it, so that a comparison also finds faults of our loading."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import numpy as np

from mpc_approx.models import tensors
from mpc_approx.models.checkpoint import Checkpoint
from mpc_approx.models.configuration import HEAD_FROM_EMBEDDING
from mpc_approx.models.layouts import Inputs
from mpc_approx.models.repository import explained, is_installed

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig


def main_output(checkpoint: Checkpoint, config: PretrainedConfig, inputs: Inputs) -> np.ndarray | None:
    """None if the packages that it takes are not installed, or if the weights were saved from Flax."""
    packages = ["torch", "peft"] if checkpoint.adapter else ["torch"]
    if not all(map(is_installed, packages)) or tensors.is_from_flax(checkpoint.weight_files()[0]):
        return None
    import torch

    arrays = {name: torch.tensor(np.asarray(x)) for name, x in inputs.items()}
    arguments = {name: x if x.is_floating_point() else x.long() for name, x in arrays.items()}
    with explained(checkpoint.repository.name), torch.no_grad():
        return _load(checkpoint, config)(**arguments, return_dict=True)[0].numpy()


def _load(checkpoint: Checkpoint, config: PretrainedConfig) -> torch.nn.Module:
    import torch
    import transformers

    home = checkpoint.weights_home
    model_class = getattr(transformers, config.architectures[0])
    options = {"config": copy.deepcopy(config), "dtype": torch.float32, "attn_implementation": "eager"}
    if checkpoint.adapter and home == checkpoint.repository:
        # Given this folder, transformers would apply the adapter too, and leave out the layers that were trained whole.
        state = {
            name: torch.tensor(x.astype(np.float32)) for name, x in tensors.read(checkpoint.weight_files()).items()
        }
        module, report = model_class.from_pretrained(None, state_dict=state, output_loading_info=True, **options)
    else:
        module, report = model_class.from_pretrained(
            home.name, revision=home.revision, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    if getattr(config, HEAD_FROM_EMBEDDING, False) and "lm_head.weight" in report["missing_keys"]:
        module.lm_head.weight.copy_(module.get_input_embeddings().weight)
    if checkpoint.adapter:
        import peft

        adapter = checkpoint.repository
        module = peft.PeftModel.from_pretrained(module, adapter.name, revision=adapter.revision).base_model
    return module.eval()
