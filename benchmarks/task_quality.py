"""Each task on a real checkpoint, beside transformers' pipeline or sentence-transformers' recipe in PyTorch.

    python -m benchmarks.task_quality
    python -m benchmarks.task_quality token-classification --plain

`--plain` runs the prepared function on plain JAX, and not on SPU.
"""

import argparse
import functools

import jax
import numpy as np
import torch
import transformers

import mpc_approx
from benchmarks.tasks import MODELS
from mpc_approx.inference.tasks import make_plan, open_task, pipeline

OPTIONS = {
    "text-classification": {"scores": True},
    "token-classification": {"scores": True, "aggregation_strategy": "simple"},
    "fill-mask": {"scores": True, "top_k": 3},
    "question-answering": {"scores": True},
    "image-classification": {"scores": True, "top_k": 3},
}


def ours(task, given, options, plain):
    if not plain:
        with pipeline(task.name, task.model) as pipe:
            outcome = pipe.run([given], **options)
        return outcome.results[0], f"SPU, {outcome.bytes / 1e6:,.1f} MB, {outcome.messages:,} messages"
    plan = make_plan(task, [given], task.read_options(options))
    (batch,) = plan.batches
    arrays = plan.arrays(batch)
    shared, run = mpc_approx.prepare(functools.partial(task.run, batch.job), task.model.weights, arrays)
    revealed = {name: np.asarray(values)[0] for name, values in jax.jit(run)(shared, arrays).items()}
    return task.result(plan.rows[0], [revealed], plan.options), "plain JAX"


@torch.no_grad()
def theirs(name, given, options):
    if name in ("sentence-embeddings", "text-ranking"):
        texts = [given] if isinstance(given, str) else given
        inputs = transformers.AutoTokenizer.from_pretrained(MODELS[name])(*texts, return_tensors="pt")
        if name == "text-ranking":
            return transformers.AutoModelForSequenceClassification.from_pretrained(MODELS[name])(**inputs)[0].item()
        hidden = transformers.AutoModel.from_pretrained(MODELS[name])(**inputs)[0][0]
        return torch.nn.functional.normalize(hidden.mean(0), dim=0).numpy()
    pipe = transformers.pipeline(name, MODELS[name], framework="pt")
    options = {key: value for key, value in options.items() if key != "scores"}
    if name == "question-answering":
        return pipe(question=given[0], context=given[1])
    return pipe(given, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(MODELS))
    parser.add_argument("--plain", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for name in arguments.tasks:
        task, options = open_task(None, mpc_approx.load(MODELS[name])), OPTIONS.get(name, {})
        given = task.examples()[-1 if name == "token-classification" else 0]
        (got, where), wanted = ours(task, given, options, arguments.plain), theirs(name, given, options)
        print(f"{task.name}, on {where}", flush=True)
        if name == "sentence-embeddings":
            print(f"  distance {np.linalg.norm(got - wanted):.4f}, cosine {got @ wanted / np.linalg.norm(got):.6f}")
        else:
            print(f"  ours:   {got}\n  theirs: {wanted}", flush=True)


if __name__ == "__main__":
    main()
