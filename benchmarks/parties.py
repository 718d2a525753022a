"""One job with all parties in one process, and with each in its own over loopback.

    python -m benchmarks.parties --model distilbert/distilgpt2

CPU seconds are those of all processes, from start to exit. On one machine, three processes share its cores for the
tracing and compiling that three hosts would do side by side.
"""

import argparse
import json
import os
import subprocess
import sys

COMMANDS = {"One process": ["generate"], "Three processes": ["party", "local"]}


def measure(command, arguments):
    command = [*command, arguments.prompt, "--model", arguments.model, "--tokens", str(arguments.tokens)]
    environment = os.environ | ({} if arguments.cached else {"MPC_APPROX_CACHE": ""})
    before = os.times()
    output = subprocess.check_output(
        [sys.executable, "-m", "mpc_approx", *command, "--json", "--quiet"], env=environment
    )
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return json.loads(output) | {"cpu": cpu, "whole": after.elapsed - before.elapsed}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="I enjoy walking with my cute dog")
    parser.add_argument("--tokens", type=int, default=4)
    parser.add_argument("--cached", action="store_true", help="use the cache of compiled programs")
    arguments = parser.parse_args()
    print("| Parties | Set-up s | Run s | Whole command s | CPU s |\n|---|--:|--:|--:|--:|")
    for name, command in COMMANDS.items():
        row = measure(command, arguments)
        print(f"| {name} | {row['setup_seconds']:.1f} | {row['seconds']:.1f} | {row['whole']:.1f} | {row['cpu']:.1f} |")


if __name__ == "__main__":
    main()
