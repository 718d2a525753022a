"""Run one party of a cluster: the weights' owner, the client, or the helper.

Each host runs its own role with the same cluster file. The client takes prompts as arguments, from a file, or line
by line from standard input. The role "local" starts all three on loopback, to try it out:

  mpc-approx party local "I enjoy walking with my cute dog"
  mpc-approx party owner --cluster cluster.toml --key owner.key
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import threading
import time
from typing import Any

from mpc_approx.cli import common, generate
from mpc_approx.errors import UsageError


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


def run(options: argparse.Namespace) -> None:
    local, prompts = options.role == "local", common.prompts(options)
    if local == bool(options.cluster) or (not local and (options.model or options.policy)):
        raise UsageError(
            "A party takes --cluster FILE, which names the model and the policy. "
            "Only `party local` takes --model and --policy instead."
        )
    if prompts and options.role in ("owner", "helper"):
        raise UsageError(f"Only the client sees prompts. Start the {options.role} without them.")
    from mpc_approx.runtime.cluster import Cluster

    cluster = None if local else Cluster.load(options.cluster)
    from mpc_approx import models, party
    from mpc_approx.inference import generation

    name = cluster.model if cluster else options.model or common.DEFAULT_MODEL
    model = models.load(name)
    for prompt in prompts:  # Refuse now what would fail after the others have been kept waiting.
        generation.make_request(model, prompt, **generate.settings(options))
    with contextlib.ExitStack() as stack:
        source = cluster or stack.enter_context(party.local_cluster(name, options.policy or "default"))
        role, progress = (
            "client" if local else options.role,
            stack.enter_context(common.progress(options.quiet, bar=False)),
        )
        progress("Waiting for the other parties", 0, 0)
        generator = stack.enter_context(
            party.join(source, role, key=options.key, weights=options.weights, progress=progress)
        )
        progress("Connected", 0, 0)
        leaving = threading.Event()
        stack.callback(leaving.set)
        threading.Thread(target=_exit_with, args=(generator.session, leaving), daemon=True).start()
        if role != "client":
            generator.serve()
        for prompt in (
            prompts or (line.rstrip("\r\n") for line in sys.stdin if line.strip()) if role == "client" else ()
        ):
            generate.show(generator.model, [prompt], generate.request(generator, prompt, options), options)


def _exit_with(session: Any, leaving: threading.Event) -> None:
    """Ends this process if a party is lost while we are not listening, as when we wait for a prompt."""
    while session.process.poll() is None:
        time.sleep(0.2)
    if not leaving.wait(1) and session.abort.alive:
        common.say(f"error: {session.failure()}")
        os._exit(3)
