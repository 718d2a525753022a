"""Whole models beside the peers, each run in a fresh process.

    python -m benchmarks.models gpt2:7+10 gpt2:32+1 --recipes ours best
    python -m benchmarks.models gpt2:7+10 smollm2:7+10 --recipes ours --route torch

A job is model:prompt+tokens, optionally ×batch as in gpt2:7+10x4, or one of distilbert, bert and vit. A recipe with
"+tuned" gets the allocator and thread settings that our own runtime uses.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import time

import numpy as np
import psutil

NAMES = {
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "flan-t5": "google/flan-t5-small",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
}
PROMPT = "I enjoy walking with my cute dog"


def prompt_of(model, length):
    """The usual prompt, repeated and cut to this many tokens."""
    if not model.writer.continues_prompt:
        return "Translate to German: " + PROMPT + "."
    return model.decode(model.tokenizer(" ".join([PROMPT] * length), verbose=False)["input_ids"][:length])


def classification(key, model):
    """A function that returns the top label, and its secret inputs."""
    if key == "vit":
        y, x = np.mgrid[-1:1:224j, -1:1:224j]
        rings = np.stack([np.sign(np.sin(20 * np.hypot(x, y) + shift)) for shift in (0, 0.5, 1)])
        return lambda weights, pixels: model(weights, pixels).logits.argmax(-1), [rings[None].astype(np.float32)]
    text = "The capital of France is [MASK]." if key == "bert" else "A warm, funny and quietly moving film."
    batch = model.tokenizer([text], padding="max_length", max_length=16, return_tensors="np")
    ids, mask = (batch[name].astype(np.int32) for name in ("input_ids", "attention_mask"))
    if key == "distilbert":
        return lambda weights, ids, mask: model(weights, ids, mask).logits.argmax(-1), [ids, mask]
    place = int(np.argmax(ids[0] == model.tokenizer.mask_token_id))
    return lambda weights, ids, mask: model(weights, ids, mask).logits[:, place].argmax(-1), [ids, mask]


def measure(job, recipe, route, network):
    import mpc_approx
    from benchmarks import peers, stock
    from mpc_approx.policy.recipes import PUBLISHED_RECIPES

    key, length, tokens, batch = re.fullmatch(r"([\w-]+)(?::(\d+)\+(\d+)(?:x(\d+))?)?", job).groups()
    model = mpc_approx.load(NAMES[key], route=route)
    on_flax = mpc_approx.load(NAMES[key]) if model.route == "torch" and tokens else model  # Gives the exact tokens.
    weights = model.weights  # Reading the checkpoint is not counted, for anyone.
    if tokens:
        prompts = [prompt_of(model, int(length))] * int(batch or 1)
        function = peers.greedy(on_flax, int(tokens), recipe == "ours" or PUBLISHED_RECIPES[recipe].uses_cache)
        inputs = [np.stack([model.encode(prompt) for prompt in prompts])]
    else:
        function, inputs = classification(key, model)

    if recipe != "ours":
        with peers.patched(recipe):
            settings = PUBLISHED_RECIPES[recipe].settings
            options = {name: getattr(settings, name) for name in ("exp_squarings", "invert_before_broadcast")}
            result, figures = stock.run(function, weights, *inputs, **options)
    elif tokens:
        figures = vars(mpc_approx.generate(prompts if batch else prompts[0], int(tokens), model=model, network=network))
        result = figures["token_ids"] if batch else [figures["token_ids"]]
    else:
        began = time.perf_counter()
        with mpc_approx.Session() as session:
            shared, run = mpc_approx.prepare(function, weights, *inputs, policy=mpc_approx.Policy(network=network))
            arguments = session.share((shared, *inputs))
            del shared
            result = session.reveal(session.run(session.compile(run, *arguments), *arguments))
        figures = vars(session.cost) | {
            "seconds": session.seconds,
            "setup_seconds": time.perf_counter() - began - session.seconds,
        }
    print("measured", flush=True)
    exact = np.asarray(function(on_flax.weights, *inputs)).tolist()
    result = np.asarray(result).tolist()
    same = all(
        np.array_equal(row, np.ravel(wanted)[: np.size(row)].reshape(np.shape(row)))
        for row, wanted in zip(result, exact, strict=True)
    )
    print(json.dumps(figures | {"same_as_exact": same, "result": result}))


def in_fresh_process(job, recipe, route="auto", network="local"):
    from mpc_approx.runtime.session import tuned_environment

    # A virtual machine gets slow first access to memory that has lain free, which would count against the first recipe.
    np.ones(min(9 * 2**30, psutil.virtual_memory().available // 2), np.uint8)
    command = [sys.executable, "-m", "benchmarks.models", job, "--route", route, "--network", network]
    command += ["--child", recipe.removesuffix("+tuned")]
    environment = tuned_environment(3) if recipe.endswith("+tuned") else None
    with psutil.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
        os.set_blocking(child.stdout.fileno(), False)
        peak, output = 0, b""
        while child.poll() is None and b"measured" not in output:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (child, *child.children())))
            output += child.stdout.read() or b""
            time.sleep(0.1)
        os.set_blocking(child.stdout.fileno(), True)
        output += child.stdout.read()
    return None if child.returncode else json.loads(output.splitlines()[-1]) | {"peak": peak}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=["gpt2:7+10", "gpt2:32+1", "gpt2:128+1"])
    parser.add_argument("--recipes", nargs="+", default=["ours", "best"], help="ours, best, puma, tutorial or stock")
    parser.add_argument("--route", default="auto", choices=("auto", "flax", "torch"), help="as for mpc_approx.load")
    parser.add_argument("--network", default="local", help="what ours is compiled for; the parties still run here")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.route == "torch" and not arguments.child and arguments.recipes != ["ours"]:
        parser.error("The peers run only on Flax. Add --recipes ours.")
    if arguments.child:
        return measure(arguments.jobs[0], arguments.child, arguments.route, arguments.network)
    print(
        "| Job | Recipe | MB | Messages | Run s | Set-up s | "
        "Peak GiB | Same as exact |\n|---|---|--:|--:|--:|--:|--:|---|"
    )
    for job in arguments.jobs:
        for recipe in arguments.recipes:
            row = in_fresh_process(job, recipe, arguments.route, arguments.network)
            cells = (
                "failed"
                if row is None
                else (
                    f"{row['bytes'] / 1e6:,.0f} | {row['messages']:,} | "
                    f"{row['seconds']:.1f} | {row['setup_seconds']:.1f} | "
                    f"{row['peak'] / 2**30:.1f} | {'yes' if row['same_as_exact'] else 'no'}"
                )
            )
            print(f"| {job} | {recipe} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
