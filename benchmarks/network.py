"""GPT-2 with each party in a network namespace of its own, first plain and then with added delay.

    sudo python -m benchmarks.network --tokens 2 --delay 5

It needs iproute2, vde-switch and vde-wirefilter. It moves into a namespace of its own first, so no packet can leave the
machine. Both recipes run on our runtime, so they get the same links and settings. Ours is compiled for the
delayed network in both rows.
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
    from benchmarks import models
    from mpc_approx import party

    if recipe != "ours":
        return take_part_in_baseline(role, recipe, cluster, tokens)
    with party.join(cluster, role) as generator:
        if role != "client":
            return generator.serve()
        for _ in sys.stdin:
            print(json.dumps(vars(generator.generate(models.PROMPT, tokens))), flush=True)


def take_part_in_baseline(role, recipe, cluster_file, tokens):
    import mpc_approx
    from benchmarks import models, peers
    from mpc_approx.circuit.settings import SpuSettings
    from mpc_approx.runtime.cluster import Cluster

    cluster, settings = Cluster.load(cluster_file), SpuSettings(invert_before_broadcast=True, baseline=True)
    model = mpc_approx.load(cluster.model)
    with mpc_approx.Session(settings=settings, cluster=cluster, role=role) as session:
        weights = session.share(model.weights if role == "owner" else model.shapes, "owner")
        ids = session.share(model.encode(models.PROMPT)[None])
        with peers.patched(recipe):
            program = session.compile(peers.greedy(model, tokens, cached=True), weights, ids)
        session.exchange(program.digest)  # No party's compiling counts as run time.
        while session.exchange(role == "client" and bool(sys.stdin.readline()))["client"]:
            before, began = session.cost, time.perf_counter()
            made = session.reveal(session.run(program, weights, ids))
            seconds = time.perf_counter() - began
            sent = session.exchange([session.cost.bytes - before.bytes, session.cost.messages - before.messages])
            if role == "client":
                sizes, counts = zip(*sent.values(), strict=True)
                figures = {"bytes": sum(sizes), "messages": max(counts), "seconds": seconds}
                print(json.dumps(figures | {"text": model.decode(made[0])}), flush=True)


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
            settings = "".join(f'{role}.address = "192.0.2.{i + 1}:{port}"\n' for i, role in enumerate(ROLES))
            # The delay comes only after the parties have connected, so they could not measure it.
            settings += f'network = "{4 * arguments.delay:g}ms,400Mbit"\n'
            cluster.write_text(
                f'model = "{arguments.model}"\nallow_plaintext = true\nsilence_seconds = 120\n{settings}'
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
