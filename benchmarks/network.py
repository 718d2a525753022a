"""GPT-2 with each party in a network namespace of its own, first plain and then with added delay.

    sudo python -m benchmarks.network --tokens 2 --delay 5

It needs iproute2, vde-switch and vde-wirefilter. It moves into a namespace of its own first, so no packet can leave the
machine. Both recipes run on our runtime, so they get the same links and settings.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROLES = ("owner", "client", "helper")


def take_part(role, recipe, cluster, tokens):
    """The client runs the job each time it reads a line, and prints the figures."""
    import numpy as np

    import mpc_approx
    from benchmarks import models, peers
    from mpc_approx import party

    with party.join(cluster, role) as generator:
        model, session = generator.model, generator.session
        if recipe == "ours":
            for _ in sys.stdin if role == "client" else ():
                print(json.dumps(vars(generator.generate(models.PROMPT, tokens))), flush=True)
            return role == "client" or generator.serve()
        session.settings = mpc_approx.runtime.settings.SpuSettings(invert_before_broadcast=True)
        arguments = (
            session.share(model.weights if role == "owner" else model.shapes, "owner"),
            session.share(model.encode(models.PROMPT)[None]),
        )
        with peers.patched(recipe):
            program = session.compile(peers.greedy(model, tokens, cached=True), *arguments)
        session.exchange(program.digest)  # No party's compiling counts as run time.
        session.wait()
        while session.exchange(role == "client" and bool(sys.stdin.readline()))["client"]:
            cost, began = session.cost, time.perf_counter()
            made = session.reveal(session.run(program, *arguments))
            seconds = time.perf_counter() - began
            sent = np.array(
                list(
                    session.exchange([session.cost.bytes - cost.bytes, session.cost.messages - cost.messages]).values()
                )
            ).tolist()
            if role == "client":
                figures = {
                    "bytes": sum(size for size, _ in sent),
                    "messages": max(count for _, count in sent),
                    "seconds": seconds,
                }
                print(json.dumps(figures | {"text": model.decode(made[0])}), flush=True)
        return role == "client" or session.exchange(None)


def ip(*commands, inside=()):
    subprocess.run([*inside, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def build_network(stack, folder, delay):
    """Three hosts on a bridge, each with a delaying detour that its link can be moved to. Returns how to enter each."""

    def background(*command, **options):
        process = stack.enter_context(subprocess.Popen(command, **options))
        stack.callback(process.kill)
        time.sleep(0.3)
        return process

    ip("link add core up type bridge")
    hosts = []
    for i in range(3):
        host = background("unshare", "--net", "sleep", "infinity")
        hosts.append(["nsenter", f"--net=/proc/{host.pid}/ns/net"])
        ip(
            f"link add link{i} up master core type veth peer eth0 netns {host.pid}",
            f"link add detour{i} up type bridge",
        )
        ip(f"address add 192.0.2.{i + 1}/24 dev eth0", "link set eth0 up", "link set lo up", inside=hosts[-1])
        ip(
            *(f"tuntap add {end}{i} mode tap" for end in "ab"),
            f"link set a{i} up master detour{i}",
            f"link set b{i} up master core",
        )
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        background("vde_switch", "--hub", "--tap", f"a{i}", "--sock", f"{folder}/hub{i}", **quiet)
        background("wirefilter", "-v", f"{folder}/hub{i}:tap://b{i}", "-d", str(delay), **quiet)
    return hosts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=2)
    parser.add_argument(
        "--delay", type=float, default=5, help="ms each way on each host's link; a round trip takes four"
    )
    parser.add_argument("--model", default="openai-community/gpt2", help="must be downloaded already")
    parser.add_argument("--inside", nargs="*", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    again = [sys.executable, "-m", "benchmarks.network", *sys.argv[1:], "--inside"]
    if arguments.inside is None:
        os.execvpe("unshare", ["unshare", "--net", *again], os.environ | {"HF_HUB_OFFLINE": "1"})
    if arguments.inside:
        return take_part(*arguments.inside, arguments.tokens)

    from mpc_approx.circuit.cost import Cost, Network

    print("| Recipe | Added round trip | MB | Messages | Run s | Estimated s | Text |\n|---|--:|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        hosts, cluster = build_network(stack, folder, arguments.delay), Path(folder, "cluster.toml")
        for port, recipe in enumerate(("ours", "best"), 9300):
            addresses = "".join(f'{role}.address = "192.0.2.{i + 1}:{port}"\n' for i, role in enumerate(ROLES))
            cluster.write_text(
                f'model = "{arguments.model}"\nallow_plaintext = true\nsilence_seconds = 120\n{addresses}'
            )
            ip(*(f"link set link{i} master core" for i in range(3)))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            parties = [
                subprocess.Popen([*host, *again, role, recipe, cluster], **pipes)
                for host, role in zip(hosts, ROLES, strict=True)
            ]
            plain = None
            for round_trip in 0, 4 * arguments.delay:
                ip(*(f"link set link{i} master detour{i}" for i in range(3) if round_trip))
                print(file=parties[1].stdin, flush=True)
                row = json.loads(parties[1].stdout.readline())
                plain = plain or row["seconds"]
                estimate = plain + Network(400e6, round_trip / 1000).seconds(Cost(row["bytes"], row["messages"]))
                cells = (
                    f"{row['bytes'] / 1e6:.0f} | {row['messages']:,} | "
                    f"{row['seconds']:.1f} | {f'{estimate:.1f}' if round_trip else ''}"
                )
                print(f"| {recipe} | {round_trip:g} ms | {cells} | `{row['text']}` |", flush=True)
            for process in parties[1], *parties[::2]:
                process.communicate()


if __name__ == "__main__":
    main()
