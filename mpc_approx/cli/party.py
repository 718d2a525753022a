"""Run one party of a cluster: the weights' owner, the client, or the helper.

Each host runs its own role with the same cluster file. The client takes prompts as arguments, from a file, or line
by line from standard input. The role "local" starts all three on loopback, to try it out:

  mpc-approx party local "I enjoy walking with my cute dog"
  mpc-approx party owner --cluster cluster.toml --key owner.key
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mpc_approx.cli import common, generate
from mpc_approx.errors import UsageError

if TYPE_CHECKING:
    from mpc_approx.inference.generation import Generator
    from mpc_approx.runtime.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("role", choices=("owner", "client", "helper", "local"))
    parser.add_argument("--cluster", metavar="FILE", help="the cluster file that all parties share")
    parser.add_argument("--key", default="", metavar="FILE", help="this party's private key, for TLS")
    parser.add_argument(
        "--weights", default="", metavar="NAME", help="owner: a hub name or folder, if not the cluster's model"
    )
    parser.add_argument("--model", help=f"local: a hub name or folder (default: {common.DEFAULT_MODEL})")
    parser.add_argument("--policy", help="local: fast, default, precise, or a saved policy")
    generate.add_request(parser)


def run(options: argparse.Namespace) -> int:
    prompts = common.prompts(options)
    _check_options(options, prompts)
    # These take seconds to import, so mistakes in the options and in the cluster file are reported first.
    from mpc_approx.runtime.cluster import Cluster

    cluster = Cluster.load(options.cluster) if options.cluster else None
    from mpc_approx import models, party
    from mpc_approx.inference.generation import make_request

    name = cluster.model if cluster else options.model or common.DEFAULT_MODEL
    model = models.load(name, revision=cluster.revision or None) if cluster else models.load(name)
    for prompt in prompts:  # Refuse now what would fail after the others have been kept waiting.
        make_request(model, prompt, **generate.settings(options))

    role = "client" if options.role == "local" else options.role
    with contextlib.ExitStack() as stack:
        source = cluster or stack.enter_context(party.local_cluster(name, options.policy or "default"))
        progress = stack.enter_context(common.progress(options.quiet, bar=False))
        progress("Waiting for the other parties", 0, 0)
        generator = stack.enter_context(
            party.join(source, role, key=options.key, weights=options.weights, progress=progress)
        )
        progress("Connected", 0, 0)
        stack.enter_context(_exiting_if_a_party_is_lost(generator.session))
        if role != "client":
            generator.serve()
        elif not prompts:
            return _answer_standard_input(generator, options)
        for prompt in prompts:
            _answer(generator, prompt, options)
    return 0


def _check_options(options: argparse.Namespace, prompts: list[str]) -> None:
    if options.role == "local":
        is_consistent = not options.cluster
    else:
        is_consistent = bool(options.cluster) and not options.model and not options.policy
    if not is_consistent:
        raise UsageError(
            "A party takes --cluster FILE, which names the model and the policy. "
            "Only `party local` takes --model and --policy instead."
        )
    if prompts and options.role in ("owner", "helper"):
        raise UsageError(f"Only the client sees prompts. Start the {options.role} without them.")


def _answer(generator: Generator, prompt: str, options: argparse.Namespace) -> None:
    generate.show(generator.model, [prompt], generate.request(generator, prompt, options), options)


def _answer_standard_input(generator: Generator, options: argparse.Namespace) -> int:
    """Answers line after line, and returns the exit status. A line that is refused does not end the parties."""
    from mpc_approx.inference.generation import make_request

    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(
            encoding="utf-8-sig", errors="surrogateescape"
        )  # A byte-order mark is no part of a prompt.
    status = 0
    while True:
        try:
            line = sys.stdin.readline()
        except KeyboardInterrupt:  # No job is under way, so the parties can part in good order.
            common.say("Interrupted.")
            return 130
        if not line:
            return status
        if not line.strip():
            continue
        try:
            prompt = _text_of(line)
            make_request(generator.model, prompt, **generate.settings(options))
        except UsageError as error:
            common.say(f"error: {error}")
            if options.json:  # A program that reads our output expects one line for each prompt.
                print(json.dumps({"error": str(error)}), flush=True)
            status = 2
        else:
            _answer(generator, prompt, options)


def _text_of(line: str) -> str:
    try:
        line.encode()
    except UnicodeEncodeError:
        raise UsageError("A line of standard input is not UTF-8 text. Send prompts in the UTF-8 encoding.") from None
    return line.rstrip("\r\n")


@contextlib.contextmanager
def _exiting_if_a_party_is_lost(session: Session) -> Iterator[None]:
    """Ends this process if a party is lost while we are not listening, as when we wait for a prompt."""
    leaving = threading.Event()

    def watch() -> None:
        while session.process.poll() is None:
            time.sleep(0.2)
        if not leaving.wait(1) and session.abort.alive:
            common.say(f"error: {session.failure()}")
            os._exit(3)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        leaving.set()
