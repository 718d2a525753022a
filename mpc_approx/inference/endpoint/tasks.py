"""Embeddings in OpenAI's form, and every task of `pipeline` in its own."""

from __future__ import annotations

import base64
import io
from typing import Any

import numpy as np

from mpc_approx.inference.endpoint import bodies
from mpc_approx.inference.endpoint.problems import Problem
from mpc_approx.inference.endpoint.settings import Settings
from mpc_approx.inference.shared import SharedModel
from mpc_approx.inference.tasks import Outcome, Pipeline, pipeline
from mpc_approx.inference.tasks.task import TextTask

# What the other parties learn of lengths, and how many programs they compile, is for the operator to choose.
_OPERATORS_OPTIONS = ("pad_to", "pad_batch", "batch_size")
# Pillow reads many more, some by running other programs.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP")
# A small file can unpack to gigabytes.
_MAX_PIXELS = 10**8


def embed(shared: SharedModel, body: bodies.Embeddings, settings: Settings) -> dict[str, Any]:
    texts = [body.input] if isinstance(body.input, str) else body.input
    outcome = _run_padded(pipeline("sentence-embeddings", shared), texts, {}, settings)
    vectors = outcome.results
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode() for vector in vectors]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    return {"object": "list", "model": settings.name, "data": data, "usage": _usage(outcome)}


def run(shared: SharedModel, task: str, body: bodies.Task, settings: Settings) -> dict[str, Any]:
    for name in _OPERATORS_OPTIONS:
        if name in body.parameters:
            raise Problem(400, f"The server chooses {name!r}. Leave it out.", parameter=name)
    pipe = pipeline(task, shared)
    # A task would take a string for the path of a file on this host.
    inputs = body.inputs if shared.model.reads_text else decode_images(body.inputs)
    outcome = _run_padded(pipe, inputs, body.parameters, settings)
    return {"model": settings.name, "task": pipe.task.name, "results": outcome.results, "usage": _usage(outcome)}


def _run_padded(pipe: Pipeline, inputs: list[Any], parameters: dict[str, Any], settings: Settings) -> Outcome:
    pipe.task.read_options(parameters)  # Refuses unknown names, which could otherwise pass for `run`'s own.
    padding: dict[str, Any] = {"pad_batch": True}
    if isinstance(pipe.task, TextTask):
        most = pipe.task.max_length
        lengths = sorted({min(settings.padded_length(2**power, most), most) for power in range(most.bit_length() + 1)})
        # All inputs take one length, as a length for each would say more about them.
        needed = max(batch.job.length for batch in pipe.plan(inputs, **parameters, pad_to=lengths).batches)
        padding["pad_to"] = needed
    return pipe.run(inputs, **parameters, **padding)


def decode_images(inputs: list[Any]) -> list[bytes]:
    """Each image's file, once its header has shown that it is safe to unpack."""
    from PIL import Image

    contents, pixels = list(map(_from_base64, inputs)), 0
    for content in contents:
        try:
            with Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS) as image:
                pixels += image.width * image.height
        except (OSError, ValueError, Image.DecompressionBombError):
            raise Problem(400, "Each image must be a JPEG, PNG or WebP of a usual size.", parameter="inputs") from None
    if pixels > _MAX_PIXELS:
        raise Problem(413, f"The images may have at most {_MAX_PIXELS:,} pixels in all.", parameter="inputs")
    return contents


def _from_base64(encoded: Any) -> bytes:
    try:
        return base64.b64decode(encoded.partition(",")[2] if encoded.startswith("data:") else encoded, validate=True)
    except (AttributeError, ValueError):
        raise Problem(400, "Each image must be a file's bytes in base64, or a data: URL.", parameter="inputs") from None


def _usage(outcome: Outcome) -> dict[str, int]:
    return {"prompt_tokens": outcome.tokens, "total_tokens": outcome.tokens}
