"""Write a policy that fits each layer's activation to the inputs it sees on sample text.

It is more accurate than the default at no more bytes. Every party sees the policy, and learns from it roughly where
each layer's inputs fall, which depends on the weights and the text.

  mpc-approx calibrate sample.txt --save policy.json
"""

from __future__ import annotations

import argparse

from mpc_approx.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", metavar="FILE", help="UTF-8 sample text; the first 1,024 tokens are used")
    parser.add_argument("--save", required=True, metavar="FILE", help="where to write the policy")
    common.add_model(parser)
    common.add_json(parser)


def run(options: argparse.Namespace) -> None:
    from mpc_approx.support import files

    files.require_writable(options.save)
    text = files.read_text(options.text)
    from mpc_approx import models
    from mpc_approx.analysis import calibration
    from mpc_approx.reports import tables, terminal

    result = calibration.calibrate_model(models.load(options.model, revision=options.revision), text)
    result.policy.save(options.save)
    if options.json:
        common.print_json(result.layers)
    else:
        terminal.print_tables(tables.of_calibration(result))
