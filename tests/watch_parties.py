"""Runs three parties in a network namespace of their own, and says where the secrets turned up.

Each party sees only its own files. The links are plaintext, so the capture holds all that any party received.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np

import mpc_approx

PROMPT = "w11 w52 w33 w24 w45"


def bring_up_loopback():
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running


def encodings(values, scale=1):
    """The first values as they would look in the clear, or as a share that is not masked."""
    ring = np.trunc(np.ravel(values)[:4].astype(np.float64) * scale).astype(np.int64)
    return [np.ravel(values)[:4].tobytes(), ring.tobytes(), np.stack([ring, 0 * ring], 1).tobytes()[:-8]]


def main(cluster, weights):
    bring_up_loopback()
    tap, packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)), []
    tap.bind(("lo", 0))
    threading.Thread(target=lambda: packets.extend(iter(lambda: tap.recv(2**17), None)), daemon=True).start()

    prompts = cluster.parent / "client-only"
    prompts.mkdir()
    (prompts / "prompt").write_text(PROMPT + "\n")
    own = {"owner": weights, "client": prompts}

    def confined(role, *command):
        hide = "".join(f"mount -t tmpfs none '{folder}' && " for other, folder in own.items() if other != role)
        return ["unshare", "--mount", "sh", "-c", hide + 'exec "$@"', "sh", *map(str, command)]

    processes, found = {}, {}
    for role, options in ("owner", ["--weights", weights]), ("client", ["--tokens", 1, "--json"]), ("helper", []):
        (cluster.parent / role).mkdir()
        command = confined(role, sys.executable, "-m", "mpc_approx", "party", role, "--cluster", cluster, *options)
        command.append("--once")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes[role] = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(cluster.parent / role)}, **pipes)
    for name, path in ("weights", weights / "flax_model.msgpack"), ("prompt", prompts / "prompt"):
        found[f"can read {name}"] = [
            role for role in processes if not subprocess.call(confined(role, "test", "-e", path))
        ]

    processes["client"].stdin.write((prompts / "prompt").read_bytes())
    processes["client"].stdin.flush()
    printed = {"client": processes["client"].stdout.readline()}
    logs = b"".join(
        path.read_bytes() for role in processes for path in (cluster.parent / role).rglob("*") if path.is_file()
    )
    for role in "client", "owner", "helper":
        out, err = processes[role].communicate()
        printed[role], logs = printed.get(role, b"") + out, logs + err

    model = mpc_approx.load(weights)
    ids = model.encode(PROMPT)
    shared = mpc_approx.prepare_generation(model, len(ids), 1).derive(model.weights)
    secrets = {
        "prompt": [PROMPT.encode(), json.dumps(ids.tolist()).encode(), *encodings(ids)],
        "weights": [form for array in jax.tree.leaves((model.weights, shared)) for form in encodings(array, 2**18)],
        "output": [json.dumps(json.loads(printed["client"])["text"]).encode()],
        "control": [b"the version of spu", b"Link details"],  # These are expected, and show that the search works.
    }
    for place, content in ("on the wire", b"".join(packets)), ("in logs", logs):
        found[place] = [name for name, forms in secrets.items() if any(form in content for form in forms)]
    print(json.dumps(found | {"printed": [role for role, out in printed.items() if out]}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
