"""Run one party of a cluster: the weights' owner, the client, or the helper.

Each host runs its own role with the same cluster file. The owner and the helper serve any task, for one client after
another. This client takes prompts as arguments, from a file, or line by line from standard input. The role "local"
starts all three on loopback, to try it out:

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
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from mpc_approx.cli import common, generate
from mpc_approx.errors import UsageError

if TYPE_CHECKING:
    from mpc_approx.inference.generation import Generation, Progress
    from mpc_approx.inference.shared import SharedModel
    from mpc_approx.models import Model
    from mpc_approx.runtime.cluster import Cluster
    from mpc_approx.runtime.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("role", choices=("owner", "client", "helper", "local"))
    add_cluster(parser)
    parser.add_argument(
        "--once", action="store_true", help="exit when the first client leaves or a party is lost, instead of going on"
    )
    parser.add_argument(
        "--weights", default="", metavar="NAME", help="owner: a hub name or folder, if not the cluster's model"
    )
    parser.add_argument("--system", metavar="FILE", help="owner: a secret system prompt for every chat")
    parser.add_argument("--model", help=f"local: a hub name or folder (default: {common.DEFAULT_MODEL})")
    parser.add_argument("--policy", help="local: fast, default, precise, or a saved policy")
    generate.add_request(parser)


def add_cluster(parser: argparse.ArgumentParser) -> None:
    """For a command that can be a cluster's client."""
    parser.add_argument("--cluster", metavar="FILE", help="the cluster file that all parties share")
    parser.add_argument("--key", default="", metavar="FILE", help="this party's private key, for TLS")


def run(options: argparse.Namespace) -> int:
    prompts = common.prompts(options)
    _check_options(options, prompts)
    # These take seconds to import, so mistakes in the options and in the cluster file are reported first.
    from mpc_approx.runtime.cluster import Cluster

    cluster = Cluster.load(options.cluster) if options.cluster else None
    from mpc_approx import models, party
    from mpc_approx.inference.request import make_request
    from mpc_approx.support import files

    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(common.progress(options.quiet, bar=False))
        if cluster and options.role != "client":
            party.serve(
                cluster,
                options.role,
                key=options.key,
                weights=options.weights,
                system=files.read_text(options.system).strip() if options.system else None,
                once=options.once,
                report=common.say,
                progress=progress,
            )
            return 0
        name = options.model or common.DEFAULT_MODEL
        model = party.load_model(cluster, "client") if cluster else models.load(name)
        if not model.generates:
            raise UsageError(f"{model.name} does not generate text. The client of its task is `mpc-approx run`.")
        for prompt in prompts:  # Refuse now what would fail after the others have been kept waiting.
            make_request(model, prompt, **generate.settings(options))
        cluster = cluster or Cluster.load(stack.enter_context(party.local_cluster(name, options.policy or "default")))
        answer = stack.enter_context(_client(cluster, model, options, progress))
        if not prompts:
            return _answer_standard_input(answer, options)
        for prompt in prompts:
            answer(prompt)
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
    if options.weights and options.role != "owner":
        raise UsageError("Only the owner opens the weights. Start the other parties without them.")
    if options.system and options.role != "owner":
        raise UsageError("Only the owner takes --system. A client gives its own to `mpc-approx chat`.")
    if prompts and options.role in ("owner", "helper"):
        raise UsageError(f"Only the client sees prompts. Start the {options.role} without them.")


@contextlib.contextmanager
def _client(
    cluster: Cluster, model: Model, options: argparse.Namespace, progress: Progress
) -> Iterator[Callable[[str], None]]:
    """Connects, and gives a function that answers a prompt."""
    from mpc_approx import party
    from mpc_approx.inference.connection import Connection
    from mpc_approx.inference.generation import Generator

    once = options.once or options.role == "local"

    @contextlib.contextmanager
    def connect() -> Iterator[SharedModel]:
        progress("Waiting for the other parties", 0, 0)
        with party.join_model(cluster, "client", model, key=options.key) as shared:
            progress("Connected", 0, 0)
            with _exiting_if_a_party_is_lost(shared.session) if once else contextlib.nullcontext():
                yield shared

    def answer(prompt: str) -> None:
        def work(shared: SharedModel) -> Generation:
            return generate.request(Generator(shared, progress=progress), prompt, options)

        result = work(first) if once else connection.call(work)
        generate.show(model, [prompt], result, options)

    with Connection(connect, common.say) as connection:
        first = connection.open()
        yield answer


def _answer_standard_input(answer: Callable[[str], None], options: argparse.Namespace) -> int:
    """Answers line after line, and returns the exit status. A line that is refused harms no other."""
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
            answer(_text_of(line))
        except UsageError as error:
            common.say(f"error: {error}")
            if options.json:  # A program that reads our output expects one line for each prompt.
                print(json.dumps({"error": str(error)}), flush=True)
            status = 2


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
