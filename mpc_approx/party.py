"""One party of a cluster, and all three on loopback to try it out."""

from __future__ import annotations

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mpc_approx.errors import UsageError, require_choice
from mpc_approx.inference.generation import Generator, Progress
from mpc_approx.models import load
from mpc_approx.policy.recipes import read_policy
from mpc_approx.runtime import scratch
from mpc_approx.runtime.cluster import ROLES, Cluster
from mpc_approx.runtime.session import Session
from mpc_approx.support import files


@contextlib.contextmanager
def join(
    cluster: Cluster | files.PathLike, role: str, *, key: str = "", weights: str = "", progress: Progress | None = None
) -> Iterator[Generator]:
    """Connects to the other two parties. The client then calls `generate`, and the others call `serve`.

    Args:
      cluster: the cluster file.
      role: "owner", "client" or "helper".
      key: this party's private key, if the cluster uses TLS.
      weights: for the owner, a hub name or folder with the weights, if they are not with the cluster's model.
      progress: as for `Generator`.
    """
    require_choice("role", role, ROLES)
    if weights and role != "owner":
        raise UsageError(f"Only the owner opens the weights. Start the {role} without them.")
    cluster = cluster if isinstance(cluster, Cluster) else Cluster.load(cluster)
    policy = read_policy(cluster.policy)
    model = load(cluster.model, weights=weights or None, revision=cluster.revision or None)
    with (
        Session(cluster=cluster, role=role, key=key) as session,
        Generator(model, policy=policy, session=session, progress=progress) as generator,
    ):
        generator.agree_on_setup()
        yield generator


def loopback_addresses() -> list[str]:
    """An address that is free at this moment for each role."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in ROLES]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


@contextlib.contextmanager
def local_cluster(model: str, policy: str = "default") -> Iterator[Path]:
    """Starts an owner and a helper on loopback, and gives the cluster file for a client to join."""
    with contextlib.ExitStack() as stack:
        with scratch.explained_failures():
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mpc-approx-")), "cluster.toml")
        settings = {"model": _absolute_if_a_path(model), "policy": _absolute_if_a_path(policy)}
        settings |= {f"{role}.address": address for role, address in zip(ROLES, loopback_addresses(), strict=True)}
        lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]
        files.write_text(path, "\n".join(lines))
        others = []
        for role in "owner", "helper":
            command = [sys.executable, "-m", "mpc_approx", "party", role, "--cluster", str(path), "--quiet"]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True))
            stack.callback(process.kill)
            others.append(process)
        yield path
        for process in others:
            process.wait()


def _absolute_if_a_path(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).exists() else name
