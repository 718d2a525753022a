"""The `mpc-approx` command. Each subcommand imports the library only when it runs, so `--help` is quick."""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from mpc_approx import __version__
from mpc_approx.cli import calibrate, certificate, chat, check, fit, generate, party, profile, run, serve
from mpc_approx.cli.common import say
from mpc_approx.errors import ApproximationWarning, RunError, UsageError
from mpc_approx.support import versions

COMMANDS = (generate, chat, run, fit, calibrate, check, profile, party, serve, certificate)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The message quotes what the user typed, which must not act on the terminal."""
        from mpc_approx.reports.terminal import plain

        super().error(plain(message))


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="mpc-approx", description="Fast, correct transformer inference on SecretFlow's SPU.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in COMMANDS:
        summary = (command.__doc__ or "").splitlines()[0]
        subparser = subparsers.add_parser(
            command.__name__.rpartition(".")[2],
            help=summary,
            description=command.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    # argparse takes positional arguments from one place only, but prompts may stand before and after options.
    options, rest = parser.parse_known_args(arguments)
    if rest and ("prompt" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    vars(options).get("prompt", []).extend(rest)
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits with 0, or with 1 for a failed check, 2 for bad input, 3 for a failed run and 130 after Ctrl-C."""
    options = parse(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A result must not be lost to an ASCII terminal.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("default", ApproximationWarning)
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            versions.require("python", "jax")
            status = options.run(options) or 0
            sys.stdout.flush()
            return status
    except (UsageError, RunError) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 3
    except MemoryError:
        say("error: Out of memory. Use a smaller model or input.")
        return 3
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        _drop_output()
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _drop_output()
        target = error.filename or "the output or a temporary file"
        say(f"error: Cannot write {target}: {error.strerror}. Free some space.")
        return 3


def _drop_output() -> None:
    """Python would try again to write what is left of it at exit, and print that failure."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
