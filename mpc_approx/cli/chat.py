"""Hold a conversation on three SPU parties, with the messages and the weights secret.

Messages come from standard input, one on each line. A line that ends with a backslash goes on in the next, and so do
the lines between two that hold only three double quotes. Ctrl-D ends the chat. Examples:

  mpc-approx chat --system "Answer in one sentence." --stop-early
  mpc-approx chat --cluster cluster.toml --key client.key --pad-to 64
"""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from mpc_approx.cli import common, generate
from mpc_approx.cli import party as party_command
from mpc_approx.errors import UsageError

if TYPE_CHECKING:
    from mpc_approx.inference.chat import Chat
    from mpc_approx.inference.generation import Generator, Progress

DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FENCE = '"""'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    system = parser.add_mutually_exclusive_group()
    system.add_argument("--system", metavar="TEXT", help="a system prompt, as secret as the messages")
    system.add_argument(
        "--prefix", metavar="TEXT", help="a system prompt that the owner reads and computes in the clear"
    )
    parser.add_argument("--tokens", type=int, default=64, metavar="N", help="new tokens for each reply (default: 64)")
    generate.add_decoding(parser)
    parser.add_argument("--model", help=f"a hub name or a folder (default: {DEFAULT_CHAT_MODEL})")
    parser.add_argument("--revision", help="the model's branch, tag or commit on the hub")
    parser.add_argument("--policy", help="fast, default, precise, or a saved policy")
    generate.add_network(parser)
    party_command.add_cluster(parser)


def run(options: argparse.Namespace) -> int:
    if options.cluster and any((options.model, options.revision, options.policy, options.network)):
        raise UsageError("The cluster file names the model, the policy and the network. Leave those options out.")
    if options.key and not options.cluster:
        raise UsageError("--key is for a cluster. Give --cluster FILE too.")
    if isinstance(sys.stdin, io.TextIOWrapper):  # What is not UTF-8 is then refused with its message alone.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    status = 0
    with common.progress(options.quiet, bar=False) as show_stage:

        def progress(stage: str, made: int, _tokens: int) -> None:
            if not made and stage != "Generating":  # Later lines would break into the reply.
                show_stage(stage, 0, 0)

        with _generator(options, progress) as generator:
            chat = generator.chat(options.system, **generate.settings(options))
            for text in messages(_typed_lines()):
                try:
                    _answer(chat, text, options)
                except UsageError as error:
                    common.say(f"error: {error}")
                    if options.json:  # A program that reads our output expects one line for each message.
                        common.print_json({"error": str(error)})
                    status = 2
    return status


@contextlib.contextmanager
def _generator(options: argparse.Namespace, progress: Progress) -> Iterator[Generator]:
    progress("Loading the model", 0, 0)
    from mpc_approx import party
    from mpc_approx.inference.generation import Generator
    from mpc_approx.policy.recipes import read_policy

    if options.cluster:
        progress("Waiting for the other parties", 0, 0)
        with party.join(options.cluster, "client", key=options.key, progress=progress) as generator:
            yield generator
        return
    name, policy = options.model or DEFAULT_CHAT_MODEL, read_policy(options.policy or "default")
    with Generator(name, revision=options.revision, policy=policy, network=options.network, progress=progress) as local:
        yield local


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.rstrip("\r\n")


def messages(lines: Iterable[str]) -> Iterator[str]:
    """Joins lines into messages, and skips blank ones."""
    parts: list[str] = []
    is_fenced = False
    for line in lines:
        if line.strip() == _FENCE:
            is_fenced = not is_fenced
        elif is_fenced:
            parts.append(line)
        elif line.endswith("\\"):
            parts.append(line[:-1])
            continue
        else:
            parts.append(line)
        if not is_fenced:
            text, parts = "\n".join(parts), []
            if text.strip():
                yield text
    if (text := "\n".join(parts)).strip():
        yield text


def _answer(chat: Chat, text: str, options: argparse.Namespace) -> None:
    from mpc_approx.reports.terminal import plain

    if options.json:
        return common.print_json(chat.send(text))
    shown = ""

    def show(reply: str) -> None:
        nonlocal shown
        if reply.startswith(shown):
            print(plain(reply[len(shown) :]), end="", flush=True)
            shown = reply

    # A character that takes several tokens is decoded as U+FFFD until its last one comes.
    result = chat.send(text, stream=lambda reply: show(reply.rstrip("\ufffd")))
    show(chat.messages[-1]["content"])
    print(flush=True)
    if not options.quiet:
        common.say(generate.cost_line(result))
