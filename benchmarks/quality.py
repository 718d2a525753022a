"""GPT-2's quality under each preset, recipe and precision, on the first rows of 128 tokens of a text.

    python -m benchmarks.quality wikitext-2-valid.txt
    python -m benchmarks.quality wikitext-2-valid.txt --rows 1 --spu --recipes default best

Calibration uses the end of the text, which the check does not read.
"""

import argparse
from pathlib import Path

import jax
import numpy as np

import mpc_approx
from mpc_approx.analysis.calibration import calibrate_model
from mpc_approx.analysis.profiling import profile_model
from mpc_approx.analysis.quality.hub_models import check_model
from mpc_approx.analysis.quality.measures import Criteria


def row(name, stage, metrics, megabytes=""):
    figures = (
        f"{metrics.mean_kl:.1e} | {metrics.top_agreement:.1%} | {metrics.perplexity:.2f} | {metrics.max_error:.2f}"
    )
    print(f"| {name} | {stage} | {figures} | {megabytes} |", flush=True)


def precisions(model, ids, spu):
    """The transformers model itself with its blocks in each dtype."""
    criteria = Criteria(logits=True, targets=np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=-1))
    exact = [np.asarray(model.logits(model.weights, ids))]
    for dtype in mpc_approx.models.DTYPES:
        narrow = mpc_approx.load(model.name, dtype=dtype)
        row(
            dtype,
            "plain JAX",
            criteria.measure(exact, [np.asarray(jax.jit(narrow.logits)(model.weights, ids), np.float32)]),
        )
        if spu:
            shared, run = mpc_approx.prepare(narrow.logits, model.weights, ids)
            with mpc_approx.Session() as session:
                row(dtype, "SPU", criteria.measure(exact, [session(run)(shared, ids)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--spu", action="store_true")
    parser.add_argument(
        "--recipes", nargs="+", default=["fast", "default", "precise", "calibrated", "best", "puma", "dtypes"]
    )
    arguments = parser.parse_args()
    model, text = mpc_approx.load(mpc_approx.DEFAULT_MODEL), arguments.text.read_text(encoding="utf-8")
    print("| Recipe | Stage | Mean KL | Same top token | Perplexity | Worst logit | MB for 128 + 1, estimated |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in arguments.recipes:
        if name == "dtypes":
            precisions(model, model.encode_rows(text, arguments.length, arguments.rows), arguments.spu)
            continue
        policy = calibrate_model(model, text[-50_000:]).policy if name == "calibrated" else name
        result = check_model(
            model, text=text, length=arguments.length, rows=arguments.rows, policy=policy, half=(), spu=arguments.spu
        )
        megabytes = f"{profile_model(model, 128, policy=policy).patched.total.bytes / 1e6:,.0f}"
        for stage, metrics in list(result.stages.items())[1:]:
            row(name, stage, metrics, megabytes)


if __name__ == "__main__":
    main()
