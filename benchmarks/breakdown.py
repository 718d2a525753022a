"""Where each model's bytes go, beside the recipe `best`. These are estimates from the cost model, and need no weights.

    python -m benchmarks.breakdown gpt2:128 vit

A job is model:tokens, or a model that reads an image or audio. It is one pass, up to the next token or the main output.
"""

import argparse

import mpc_approx
from benchmarks.models import NAMES
from mpc_approx.analysis.profiling import profile_model

MODELS = NAMES | {"resnet-50": "microsoft/resnet-50", "whisper": "openai/whisper-tiny"}
JOBS = ["gpt2:1", "gpt2:128", "gpt2:512", "bert:128", "smollm2:128", "vit", "whisper", "resnet-50"]
ITEMS_SHOWN = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    print("| Job | MB | `best` | Largest items, MB |\n|---|--:|--:|---|")
    for job in parser.parse_args().jobs:
        key, _, length = job.partition(":")
        profile = profile_model(mpc_approx.load(MODELS[key]), int(length or 1), baseline="best")
        largest = list(profile.patched.by_operation.items())[:ITEMS_SHOWN]
        items = ", ".join(f"{name} {usage.bytes / 1e6:,.0f}" for name, usage in largest)
        ours, best = (costs.total.bytes / 1e6 for costs in (profile.patched, profile.baseline))
        print(f"| {job} | {ours:,.0f} | {best:,.0f} | {items} |", flush=True)


if __name__ == "__main__":
    main()
