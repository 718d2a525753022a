"""Show what each layer and operation of a model costs on SPU, stock beside patched.

It reads only the model's configuration, and covers one pass: for a language model, up to the next token.

  mpc-approx profile --model openai-community/gpt2-xl --length 128
  mpc-approx profile --measure --html report.html
"""

from __future__ import annotations

import argparse

from mpc_approx.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--length", type=int, default=32, metavar="N", help="tokens in the prompt (default: 32)")
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="prompts or images at once (default: 1)")
    parser.add_argument(
        "--baseline", default="stock", help="what to compare with, in the forms of --policy (default: stock)"
    )
    parser.add_argument("--network", help="choose circuits for this network: local, lan, wan, or as in 25ms,1Gbit")
    parser.add_argument("--measure", action="store_true", help="run on SPU instead of estimating")
    common.add_report(parser)


def run(options: argparse.Namespace) -> None:
    from mpc_approx import models
    from mpc_approx.analysis.profiling import profile_model
    from mpc_approx.support import files

    files.require_writable(options.html)
    result = profile_model(
        models.load(options.model, revision=options.revision),
        options.length,
        options.batch,
        policy=options.policy,
        baseline=options.baseline,
        under=options.under,
        network=options.network,
        measure=options.measure,
        ring_bits=options.ring_bits,
        fraction_bits=options.fraction_bits,
    )
    common.report(result, options)
