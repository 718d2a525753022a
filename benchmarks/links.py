"""What the links cost: one job on three parties over loopback, under this checkout and under others.

    python -m benchmarks.links --against ../mpc-approx-0.1.0

The first prompt pays for the set-up and is not counted. CPU seconds are those of all three parties together.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from mpc_approx import party
from mpc_approx.runtime import certificates
from mpc_approx.runtime.cluster import ROLES

PROMPT = "I enjoy walking with my cute dog"


def write_cluster(folder, model, tls):
    lines = [f"model = {json.dumps(model)}", "connect_seconds = 600", "silence_seconds = 120"]
    for role, address in zip(ROLES, party.loopback_addresses(), strict=True):
        certificate, _ = certificates.create(role, folder)
        lines.append(f'{role}.address = "{address}"')
        if tls:
            lines.append(f'{role}.certificate = "{certificate.name}"')
    path = Path(folder, "cluster.toml")
    path.write_text("\n".join(lines))
    return path


def cpu_seconds(processes):
    parents = [psutil.Process(process.pid) for process in processes]
    return sum(sum(each.cpu_times()[:2]) for parent in parents for each in (parent, *parent.children()))


def measure(checkout, arguments):
    """The figures of each repetition."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        cluster, processes = write_cluster(folder, arguments.model, not arguments.plaintext), {}
        for role in ROLES:
            command = [sys.executable, "-m", "mpc_approx", "party", role, "--cluster", str(cluster), "--quiet"]
            command += ["--key", f"{folder}/{role}.key", "--json", "--tokens", str(arguments.tokens)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            environment = os.environ | {"PYTHONPATH": str(checkout)}
            processes[role] = stack.enter_context(subprocess.Popen(command, cwd=checkout, env=environment, **pipes))
            stack.callback(processes[role].kill)
        rows = []
        for _ in range(1 + arguments.repeat):
            before = cpu_seconds(processes.values())
            print(arguments.prompt, file=processes["client"].stdin, flush=True)
            row = json.loads(processes["client"].stdout.readline())
            rows.append(row | {"cpu": cpu_seconds(processes.values()) - before})
        processes["client"].communicate()
    return rows[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", nargs="*", default=[], type=Path, metavar="FOLDER", help="other checkouts")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name, or a folder's full path")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=4)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--plaintext", action="store_true", help="without TLS")
    arguments = parser.parse_args()
    print("| Checkout | MB | Messages | Run s | CPU s |\n|---|--:|--:|--:|--:|")
    for checkout in Path(__file__).parent.parent, *arguments.against:
        rows = measure(checkout.resolve(), arguments)
        size, messages, seconds, cpu = (
            statistics.median(row[key] for row in rows) for key in ("bytes", "messages", "seconds", "cpu")
        )
        print(f"| {checkout.name} | {size / 1e6:.1f} | {messages:,.0f} | {seconds:.2f} | {cpu:.2f} |", flush=True)


if __name__ == "__main__":
    main()
