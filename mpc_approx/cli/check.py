"""Check a model's output against exact float32, stage by stage, and explain a failure.

With PyTorch installed, the reference is the PyTorch model.
It exits with 1 if the check fails. It reveals every intermediate value, so use test data.

  mpc-approx check
  mpc-approx check "Once upon a time" --recipe tutorial --html report.html
  mpc-approx check --text sample.txt --spu
  mpc-approx check --model dslim/bert-base-NER --input sentences.txt
"""

from __future__ import annotations

import argparse
import functools

from mpc_approx.cli import common, task_inputs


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
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="E",
        help="for a model without logits, fail above this distance over a row's length (default: 0.045)",
    )
    task_inputs.add_arguments(parser)
    common.add_report(parser)


def run(options: argparse.Namespace) -> int:
    from mpc_approx.support import files

    files.require_writable(options.html)
    prompts, text = common.prompts(options), options.text and files.read_text(options.text)
    from mpc_approx import models
    from mpc_approx.analysis.quality.hub_models import check_model
    from mpc_approx.analysis.tasks import check_task

    model = models.load(options.model, revision=options.revision)
    task = task_inputs.task_to_examine(model, options, by_default=not options.text)
    if task:
        check = functools.partial(check_task, task_inputs.plan_to_examine(task, prompts, options))
    else:
        sizes = {"tokens": options.tokens, "length": options.length, "rows": options.rows}
        check = functools.partial(check_model, model, prompts, text, **sizes)
    result = check(
        policy=options.policy,
        under=options.under,
        spu=options.spu,
        half=options.half,
        half_blocks=options.half_blocks,
        max_kl=options.max_kl,
        max_error=options.max_error,
        ring_bits=options.ring_bits,
        fraction_bits=options.fraction_bits,
    )
    common.report(result, options)
    return 0 if result.ok else 1
