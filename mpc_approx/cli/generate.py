"""Continue a prompt on three SPU parties, with the prompt and the weights secret.

Several prompts run as one batch. Example:

  mpc-approx generate "I enjoy walking with my cute dog" --tokens 10
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from mpc_approx.cli import common
from mpc_approx.errors import UsageError

if TYPE_CHECKING:
    from mpc_approx.inference.generation import Generation, Generator
    from mpc_approx.models import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request(parser)
    common.add_model(parser)
    add_network(parser)
    parser.add_argument(
        "--dtype",
        default="float32",
        choices=("float32", "float16", "bfloat16"),
        help="of the model's blocks (default: float32)",
    )
    parser.add_argument("--policy", default="default", help="fast, default, precise, or a saved policy")


def add_network(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--network", help="compile for local (the default), lan, wan, or a round trip and a speed such as 25ms,1Gbit"
    )


def add_request(parser: argparse.ArgumentParser) -> None:
    common.add_prompts(parser)
    parser.add_argument(
        "--prefix", metavar="TEXT", help="text before each prompt, which the owner reads and computes in the clear"
    )
    parser.add_argument(
        "--draft",
        metavar="MODEL",
        help="guess tokens with this public model, or 'prompt'; the other parties learn the number of passes",
    )
    parser.add_argument("--guesses", type=int, metavar="N", help="guesses to check in each pass (default: 7)")
    parser.add_argument("--stream", action="store_true", help="show the text as it is made")
    add_decoding(parser)


def add_decoding(parser: argparse.ArgumentParser) -> None:
    """The options that a chat has too."""
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="sample at this temperature (default: 0, greedy)"
    )
    parser.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens; 0 for all")
    parser.add_argument(
        "--top-p", type=float, metavar="P", help="sample among the likeliest tokens that hold P of the probability"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")
    parser.add_argument(
        "--pad-to", type=int, default=0, metavar="N", help="pad prompts to N tokens, to keep their length secret"
    )
    parser.add_argument(
        "--stop-early", action="store_true", help="stop at the end of the text; the other parties learn its length"
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="SETTING",
        help="go on without a setting of generation_config.json that mpc-approx lacks, such as num_beams",
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    common.add_json(parser)


def run(options: argparse.Namespace) -> None:
    prompts = common.prompts(options)
    if not prompts or not all(prompt.strip() for prompt in prompts):
        raise UsageError('The prompt is empty. Give some text, as in: mpc-approx generate "Once upon a time"')
    with common.progress(options.quiet, bar=not options.stream) as progress:
        progress("Loading the model", 0, options.tokens)
        from mpc_approx.inference.generation import Generator
        from mpc_approx.policy.recipes import read_policy

        policy = read_policy(options.policy)
        with Generator(
            options.model,
            revision=options.revision,
            dtype=options.dtype,
            policy=policy,
            network=options.network,
            progress=None if options.stream else progress,
        ) as generator:
            result = request(generator, prompts[0] if len(prompts) == 1 else prompts, options)
    show(generator.model, prompts, result, options)


def settings(options: argparse.Namespace) -> dict[str, Any]:
    names = "tokens", "temperature", "top_k", "top_p", "seed", "pad_to", "prefix", "stop_early", "ignore"
    return {name: getattr(options, name) for name in names}


def request(generator: Generator, prompt: str | list[str], options: argparse.Namespace) -> Generation:
    def stream(text: str | list[str]) -> None:
        common.say(" | ".join([text] if isinstance(text, str) else text).replace("\n", "\\n"))

    return generator.generate(
        prompt,
        draft=options.draft,
        guesses=options.guesses,
        stream=stream if options.stream else None,
        **settings(options),
    )


def show(model: Model, prompts: list[str], result: Generation, options: argparse.Namespace) -> None:
    from mpc_approx.reports import terminal

    if options.json:
        return common.print_json(result)
    for prompt, text in zip(prompts, [result.text] if isinstance(result.text, str) else result.text, strict=True):
        print(terminal.plain((options.prefix or "") + prompt + text if model.writer.continues_prompt else text))
    print(f"\n{cost_line(result)}", flush=True)


def cost_line(result: Generation) -> str:
    from mpc_approx.reports import tables

    traffic = f"{tables.size(result.bytes)} sent by all parties, {result.messages:,} messages"
    return f"{traffic}, {result.seconds:.1f} seconds, after {result.setup_seconds:.1f} seconds of set-up"
