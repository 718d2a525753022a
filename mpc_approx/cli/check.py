"""Check a model's output against exact float32, stage by stage, and explain a failure.

It exits with 1 if the check fails. It reveals every intermediate value, so use test data.

  mpc-approx check
  mpc-approx check "Once upon a time" --recipe tutorial --html report.html
  mpc-approx check --text sample.txt --spu
"""

from __future__ import annotations

import argparse

from mpc_approx.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_prompts(parser)
    parser.add_argument(
        "--text", metavar="FILE", help="compare logits on this UTF-8 text, instead of continuing prompts"
    )
    parser.add_argument(
        "--length", type=int, default=128, metavar="N", help="tokens in each row of the text (default: 128)"
    )
    parser.add_argument("--rows", type=int, default=2, metavar="N", help="rows of the text to use (default: 2)")
    parser.add_argument(
        "--half",
        nargs="*",
        default=["float16"],
        choices=("float16", "bfloat16"),
        help="half-precision stages (default: float16)",
    )
    parser.add_argument(
        "--half-blocks",
        nargs="+",
        default=["*"],
        metavar="GLOB",
        help="modules to put in half precision, as in 'transformer/h/[0-3]'",
    )
    parser.add_argument("--spu", action="store_true", help="run on three real parties too")
    parser.add_argument(
        "--max-kl", type=float, default=1e-3, metavar="KL", help="fail above this mean KL divergence (default: 1e-3)"
    )
    common.add_report(parser)


def run(options: argparse.Namespace) -> int:
    from mpc_approx.support import files

    files.require_writable(options.html)
    prompts, text = common.prompts(options), options.text and files.read_text(options.text)
    from mpc_approx import models
    from mpc_approx.analysis.quality.language import check_model

    names = ("tokens", "length", "rows", "policy", "spu", "half", "half_blocks", "max_kl", "ring_bits", "fraction_bits")
    result = check_model(models.load(options.model), prompts, text, **{name: getattr(options, name) for name in names})
    common.report(result, options)
    return 0 if result.ok else 1
