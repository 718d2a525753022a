"""A label for each text or image."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from scipy import special

from mpc_approx.errors import UsageError
from mpc_approx.inference.tasks.options import Job, Options
from mpc_approx.inference.tasks.task import Arrays, Revealed, Row, Task, TextTask, best, probability, with_score
from mpc_approx.models.repository import explained, first_line

if TYPE_CHECKING:
    from PIL.Image import Image


class Classification(Task):
    @property
    def squashing(self) -> str:
        """What turns logits into scores, by transformers' rules: "softmax", "sigmoid" or "none"."""
        config = self.model.config
        if config.problem_type == "regression":
            return "none"
        if config.problem_type == "multi_label_classification" or config.num_labels == 1:
            return "sigmoid"
        return "softmax"

    def job(self, options: Options) -> Job:
        job, config = super().job(options), self.model.config
        # Such a model's number is its result, and its label says nothing.
        gives_number = config.num_labels == 1 or config.problem_type == "regression"
        return job.changed(top_k=min(job.top_k, config.num_labels), scores=job.scores or gives_number)

    def select(self, job: Job, values: Array, arrays: Arrays) -> dict[str, Array]:
        if self.model.config.num_labels == 1:
            return {"scores": values}
        return best(values, job, softmax=self.squashing == "softmax")

    def columns(self, options: Options) -> list[str]:
        return with_score(["label"], self.job(options))

    def labels(self, revealed: Revealed) -> list[dict[str, Any]]:
        labels = [{"label": self.model.config.id2label[int(index)]} for index in revealed.get("indices", [0])]
        squash = {"softmax": probability, "sigmoid": special.expit, "none": float}[self.squashing]
        for label, score in zip(labels, revealed.get("scores", ()), strict=False):
            label["score"] = float(squash(score))
        return labels


class SequenceTask(TextTask):
    """For models that score a whole text, or a pair."""

    head = "ForSequenceClassification"

    def check(self, job: Job) -> None:
        super().check(job)
        if self.model.config.pad_token_id is None:
            raise UsageError(
                f"{self.model.name} could not tell the last token from padding. Set pad_token_id in config.json."
            )


class TextClassification(Classification, SequenceTask):
    name = "text-classification"
    aliases = ("sentiment-analysis",)
    optional_fields = ("text_pair",)
    options = (*TextTask.options, "top_k", "scores")

    def result(self, rows: Sequence[Row], revealed: Sequence[Revealed], options: Options) -> Any:
        labels = self.labels(revealed[0])
        return labels if options.top_k else labels[0]

    def shaped(self, results: list[Any], options: Options, *, is_single: bool) -> Any:
        # transformers gives a list even for one text.
        return results[0] if is_single and options.top_k else results


class ImageClassification(Classification):
    """The client resizes each image as the checkpoint says, so its own size stays secret."""

    name = "image-classification"
    head = "ForImageClassification"
    fields = ("image",)
    options = ("batch_size", "pad_batch", "top_k", "scores")

    @functools.cached_property
    def _processor(self) -> Any:
        import transformers

        home = self.files.home_of("preprocessor_config.json")
        with explained(home.name):
            return transformers.AutoImageProcessor.from_pretrained(
                home.name, revision=home.revision, use_fast=False, trust_remote_code=False
            )

    @functools.cached_property
    def _shape(self) -> tuple[int, ...]:
        return self.model.example_inputs()["pixel_values"].shape[1:]

    def examples(self) -> list[Any]:
        from PIL import Image

        return [Image.effect_mandelbrot((256, 256), (-2, -1.25, 0.5, 1.25), 50)]

    def rows(self, given: object, options: Options) -> list[Row]:
        (image,) = self.parts(given)
        self._pixels(image)  # Made again for its batch, since a folder of images may not fit in memory.
        return [Row(image)]

    def _pixels(self, image: object) -> np.ndarray:
        pixels = self._processor(_opened(image), return_tensors="np", input_data_format="channels_last")
        pixels = pixels["pixel_values"][0]
        if pixels.shape != self._shape:
            raise UsageError(
                f"The model's preprocessing gives the shape {pixels.shape}, and the model takes {self._shape}. "
                "Make the size in preprocessor_config.json agree with image_size in config.json."
            )
        return pixels

    def arrays(self, job: Job, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        return {"pixel_values": np.array([self._pixels(row.source) for row in rows], np.float32)}

    def result(self, rows: Sequence[Row], revealed: Sequence[Revealed], options: Options) -> Any:
        return self.labels(revealed[0])

    def shapes(self, job: Job) -> dict[str, jax.ShapeDtypeStruct]:
        return {"pixel_values": jax.ShapeDtypeStruct((job.batch, *self._shape), np.float32)}

    def model_inputs(self, arrays: Arrays) -> dict[str, Any]:
        return dict(arrays)


def _opened(image: object) -> Image:
    """In RGB, and turned as its EXIF data says."""
    from PIL import Image, ImageOps

    if not isinstance(image, Image.Image | bytes | str | os.PathLike):
        raise UsageError(f"An image is a file's path, its bytes or a PIL image, not {type(image).__name__}.")
    try:
        if isinstance(image, Image.Image):
            return ImageOps.exif_transpose(image).convert("RGB")
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as file:
            return ImageOps.exif_transpose(file).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(
            f"Cannot read the image: {first_line(error)}. Give a local file, such as a JPEG or a PNG."
        ) from None
