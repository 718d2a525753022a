"""Options and output that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from mpc_approx import DEFAULT_MODEL


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--revision", help="the model's branch, tag or commit on the hub")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ring-bits", type=int, default=64, choices=(32, 64, 128), help="SPU's ring size (default: 64)"
    )
    parser.add_argument(
        "--fraction-bits", type=int, default=0, metavar="N", help="default: SPU's own, 18 for a 64-bit ring"
    )


def add_report(parser: argparse.ArgumentParser) -> None:
    """For the commands that examine a recipe."""
    add_model(parser)
    parser.add_argument(
        "--policy",
        "--recipe",
        default="default",
        help="fast, default, precise, a saved policy, or the recipe stock, tutorial, puma or best",
    )
    parser.add_argument(
        "--under",
        default="prepare",
        choices=("prepare", "approximate"),
        help="how the model will be run (default: prepare, as `generate` and `party` do)",
    )
    add_format(parser)
    add_json(parser)
    parser.add_argument("--html", metavar="FILE", help="write a report with plots")


def add_prompts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", help="text to continue")
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help="a UTF-8 file with a prompt on each line; unlike arguments, it stays out of the process list",
    )
    parser.add_argument("--tokens", type=int, default=10, metavar="N", help="new tokens for each prompt (default: 10)")


def prompts(options: argparse.Namespace) -> list[str]:
    from mpc_approx.support import files

    return [*options.prompt, *(files.read_lines(options.prompts) if options.prompts else ())]


def say(message: str) -> None:
    from mpc_approx.reports.terminal import plain

    print(plain(message), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    import json

    import pydantic_core

    # JSON has no infinity, and escaping all but ASCII keeps control sequences from the terminal.
    print(json.dumps(json.loads(pydantic_core.to_json(value, inf_nan_mode="null"))), flush=True)


def report(result: Any, options: argparse.Namespace) -> None:
    from mpc_approx.reports import terminal

    (print_json if options.json else terminal.show)(result)
    if options.html:
        from mpc_approx.reports.page import write_report

        write_report(result, options.html, options.model)


@contextlib.contextmanager
def progress(quiet: bool = False, bar: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """On standard error: a bar on a terminal, and else a line for each stage."""
    from rich import progress as display

    from mpc_approx.reports.terminal import console

    out, last = console(stderr=True), ""

    def as_lines(stage: str, done: int, total: int) -> None:
        nonlocal last
        line = f"{stage}: {done}/{total} tokens" if done else f"{stage}..."
        if not quiet and line != last:
            say(last := line)

    if quiet or not bar or not out.is_terminal:
        yield as_lines
        return
    columns = (
        display.SpinnerColumn(),
        "{task.description}",
        display.BarColumn(),
        display.MofNCompleteColumn(),
        display.TimeElapsedColumn(),
    )
    with display.Progress(*columns, console=out, transient=True, redirect_stdout=False) as live:
        task = live.add_task("Loading", total=None)
        yield lambda stage, done, total: live.update(task, description=stage, completed=done, total=total, refresh=True)
