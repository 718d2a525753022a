"""Made-up inputs of the shapes that a model takes, for estimating its cost and checking its arithmetic."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mpc_approx.errors import UsageError

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_IMAGE_SIZE = 224
_SAMPLES_PER_SECOND = 16_000


def signal(name: str, config: PretrainedConfig, preprocessor: dict[str, Any], batch: int) -> np.ndarray:
    """Noise for the input of this name: an image, a spectrogram, or a second of sound."""
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    if name == "pixel_values":
        shape: tuple[int, ...] = (getattr(config, "num_channels", 3), *_image_size(config, preprocessor))
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = config.num_mel_bins, 2 * config.max_source_positions  # Whisper's second convolution halves the frames.
    elif name == "input_values" and hasattr(config, "conv_kernel"):
        shape = (_SAMPLES_PER_SECOND,)
    else:
        raise UsageError(
            f"There is no sample of the input {name} for this model. "
            "Call mpc_approx.check or mpc_approx.profile in Python, with inputs of your own."
        )
    return np.random.default_rng(0).uniform(-1, 1, (batch, *shape)).astype(np.float32)


def _image_size(config: PretrainedConfig, preprocessor: dict[str, Any]) -> tuple[int, int]:
    """The size that the model's own preprocessing gives, which may not be the one that it was trained at."""
    crop = preprocessor.get("crop_size") if preprocessor.get("do_center_crop") else None
    size = crop or getattr(config, "image_size", None) or _IMAGE_SIZE
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
