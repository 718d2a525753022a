"""Each task on 1 and on 100 inputs, beside the recipe `best` on stock SPU.

    python -m benchmarks.tasks --estimate
    python -m benchmarks.tasks text-classification fill-mask --inputs 1

Both sides get the same padded batches and reveal the same results, so `best` also drops all tokens but a mask before
the output layer. `best` is run on one batch, and its figures are multiplied by the number of batches, which are alike.
Each run is in a fresh process. `--estimate` works from shapes, and runs nothing.
"""

import argparse
import functools
import itertools
import json
import subprocess
import sys

MODELS = {
    "text-classification": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "token-classification": "dslim/bert-base-NER",
    "fill-mask": "distilbert/distilbert-base-uncased",
    "question-answering": "distilbert/distilbert-base-cased-distilled-squad",
    "sentence-embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "text-ranking": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "image-classification": "google/vit-base-patch16-224",
}
RECIPES = ("ours", "best")


def plan_of(name, count):
    import mpc_approx
    from mpc_approx.inference.tasks import make_plan, open_task

    task = open_task(name, mpc_approx.load(MODELS[name]))
    return make_plan(task, itertools.islice(itertools.cycle(task.examples()), count), task.read_options({}))


def estimate(name, count):
    from mpc_approx.analysis.tasks import profile_task

    plan = plan_of(name, count)
    result, batches = profile_task(plan.task, plan.batches[0].job, baseline="best"), len(plan.batches)
    return {
        recipe: {"bytes": costs.total.bytes * batches, "messages": costs.total.messages * batches}
        for recipe, costs in zip(RECIPES, (result.patched, result.baseline), strict=True)
    }


def measure(name, count, recipe):
    from benchmarks import peers, stock
    from mpc_approx.inference.tasks import pipeline
    from mpc_approx.inference.tasks.protocol import Spent
    from mpc_approx.policy.recipes import PUBLISHED_RECIPES

    plan = plan_of(name, count)
    weights = plan.task.model.weights  # Reading the checkpoint is not counted, for anyone.
    if recipe == "ours":
        spent = Spent()
        with pipeline(name, plan.task.model) as pipe:
            list(pipe.stream(plan, spent))
        return vars(spent)
    batch, settings = plan.batches[0], PUBLISHED_RECIPES[recipe].settings
    options = {option: getattr(settings, option) for option in ("exp_squarings", "invert_before_broadcast")}
    with peers.patched(recipe):
        _, figures = stock.run(functools.partial(plan.task.run, batch.job), weights, plan.arrays(batch), **options)
    return figures | {key: figures[key] * len(plan.batches) for key in ("bytes", "messages", "seconds")}


def in_fresh_process(name, count, recipe):
    command = [sys.executable, "-m", "benchmarks.tasks", name, "--inputs", str(count), "--child", recipe]
    child = subprocess.run(command, stdout=subprocess.PIPE)
    return None if child.returncode else json.loads(child.stdout.splitlines()[-1])


def cells(row):
    if row is None:
        return "failed"
    seconds = [f"{row[key]:.1f}" if key in row else "" for key in ("seconds", "setup_seconds")]
    return " | ".join([f"{row['bytes'] / 1e6:,.0f}", f"{row['messages']:,.0f}", *seconds])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(MODELS), help=f"of: {', '.join(MODELS)}")
    parser.add_argument("--inputs", nargs="+", type=int, default=[1, 100])
    parser.add_argument("--estimate", action="store_true")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return print(json.dumps(measure(arguments.tasks[0], arguments.inputs[0], arguments.child)))
    print("| Task | Inputs | Recipe | MB | Messages | Run s | Set-up s |\n|---|--:|---|--:|--:|--:|--:|")
    for name, count in itertools.product(arguments.tasks, arguments.inputs):
        estimates = estimate(name, count) if arguments.estimate else {}
        for recipe in RECIPES:
            row = estimates.get(recipe) or in_fresh_process(name, count, recipe)
            print(f"| {name} | {count} | {recipe} | {cells(row)} |", flush=True)


if __name__ == "__main__":
    main()
