"""Show what each layer and operation of a model costs on SPU, stock beside patched.

It reads only the model's configuration, and covers one pass: for a language model, up to the next token, and
for a task up to its result.

  mpc-approx profile --model openai-community/gpt2-xl --length 128
  mpc-approx profile --measure --html report.html
"""

from __future__ import annotations

import argparse
import functools

from mpc_approx.cli import common, task_inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="INPUT", help="inputs of a task, in place of --length and --batch")
    parser.add_argument("--length", type=int, default=32, metavar="N", help="tokens in the prompt (default: 32)")
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="prompts or images at once (default: 1)")
    parser.add_argument(
        "--baseline", default="stock", help="what to compare with, in the forms of --policy (default: stock)"
    )
    parser.add_argument("--network", help="choose circuits for this network: local, lan, wan, or as in 25ms,1Gbit")
    parser.add_argument("--measure", action="store_true", help="run on SPU instead of estimating")
    task_inputs.add_arguments(parser)
    common.add_report(parser)


def run(options: argparse.Namespace) -> None:
    from mpc_approx import models
    from mpc_approx.analysis.profiling import profile_model
    from mpc_approx.analysis.tasks import profile_task
    from mpc_approx.support import files

    files.require_writable(options.html)
    model = models.load(options.model, revision=options.revision)
    if job := task_inputs.job_to_profile(model, options):
        profile = functools.partial(profile_task, *job)
    else:
        profile = functools.partial(profile_model, model, options.length, options.batch)
    result = profile(
        policy=options.policy,
        baseline=options.baseline,
        under=options.under,
        network=options.network,
        measure=options.measure,
        ring_bits=options.ring_bits,
        fraction_bits=options.fraction_bits,
    )
    common.report(result, options)
