"""Embeddings in OpenAI's form, and every task of `pipeline` in its own."""

from __future__ import annotations

import base64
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
    inputs = body.inputs if shared.model.reads_text else list(map(_image, body.inputs))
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


def _image(encoded: Any) -> bytes:
    try:
        return base64.b64decode(encoded.partition(",")[2] if encoded.startswith("data:") else encoded, validate=True)
    except (AttributeError, ValueError):
        raise Problem(400, "Each image must be a file's bytes in base64, or a data: URL.", parameter="inputs") from None


def _usage(outcome: Outcome) -> dict[str, int]:
    return {"prompt_tokens": outcome.tokens, "total_tokens": outcome.tokens}
