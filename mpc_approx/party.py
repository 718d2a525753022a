"""One party of a cluster, for a model or for a function of your own, and all three on loopback to try it out."""

from __future__ import annotations

import contextlib
import functools
import json
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from mpc_approx.errors import RunError, UsageError, require_choice
from mpc_approx.inference import tasks  # noqa: F401  Its import teaches the owner and the helper these requests.
from mpc_approx.inference.chat import check_system
from mpc_approx.inference.generation import Generator, Progress
from mpc_approx.inference.own_function import MAX_ELEMENTS, SharedFunction
from mpc_approx.inference.shared import SharedModel, SharedWeights
from mpc_approx.models import Model, load
from mpc_approx.policy.recipes import read_policy
from mpc_approx.runtime import scratch
from mpc_approx.runtime.cluster import ROLES, Cluster
from mpc_approx.runtime.session import Session
from mpc_approx.support import files

Weights = TypeVar("Weights", bound=SharedWeights)


def _to_standard_error(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def join(
    cluster: Cluster | files.PathLike, role: str, *, key: str = "", weights: str = "", progress: Progress | None = None
) -> Iterator[Generator]:
    """Connects to the other two parties. The client then calls `generate`, and the others call `serve`.

    For other tasks, the client passes the generator's `shared` to `pipeline`.

    Args:
      cluster: the cluster file.
      role: "owner", "client" or "helper".
      key: this party's private key, if the cluster uses TLS.
      weights: for the owner, a hub name or folder with the weights, if they are not with the cluster's model.
      progress: as for `Generator`.
    """
    cluster = _opened(cluster)
    with join_model(cluster, role, load_model(cluster, role, weights), key=key) as shared:
        yield Generator(shared, progress=progress)


def serve(
    cluster: Cluster | files.PathLike,
    role: str,
    *,
    key: str = "",
    weights: str = "",
    system: str | None = None,
    once: bool = False,
    report: Callable[[str], None] = _to_standard_error,
    progress: Progress = lambda *_: None,
) -> None:
    """Runs the owner or the helper of the cluster's model, for any task and for one client after another.

    Args:
      cluster, role, key, weights, progress: as for `join`.
      system: for the owner, a system prompt that opens every chat, and that the other parties are not given.
      once: return when the first client leaves, and raise `RunError` if a party is lost.
      report: hears of each refused request and each lost party.
    """
    cluster = _opened(cluster)
    if system is not None and role != "owner":
        raise UsageError(f"Only the owner has a system prompt of its own. Start the {role} without one.")
    model = load_model(cluster, role, weights)
    if system is not None:
        check_system(model, system)

    def serve_one_client(shared: SharedModel) -> None:
        Generator(shared, progress=progress).serve(system=system)

    connect = functools.partial(join_model, cluster, role, model, key=key)
    _keep_serving(connect, serve_one_client, role, once, report, progress)


def join_function(
    cluster: Cluster | files.PathLike,
    role: str,
    function: Callable[..., Any],
    weights: Any,
    *,
    key: str = "",
    max_elements: int = MAX_ELEMENTS,
) -> contextlib.AbstractContextManager[SharedFunction]:
    """Connects to the other two parties to run `function(weights, *inputs)`. The client calls what the block gets.

    Args:
      cluster, role, key: as for `join`.
      function, weights, max_elements: as for `SharedFunction`. Only the owner needs more than the weights' shapes.
    """
    share = functools.partial(SharedFunction, function, weights, max_elements=max_elements)
    return _joined(_opened(cluster), role, key, share)


def serve_function(
    cluster: Cluster | files.PathLike,
    role: str,
    function: Callable[..., Any],
    weights: Any,
    *,
    key: str = "",
    max_elements: int = MAX_ELEMENTS,
    once: bool = False,
    report: Callable[[str], None] = _to_standard_error,
) -> None:
    """Runs the owner or the helper of a function, for one client after another. See `join_function` and `serve`."""
    connect = functools.partial(join_function, cluster, role, function, weights, key=key, max_elements=max_elements)
    _keep_serving(connect, SharedFunction.serve, role, once, report, progress=lambda *_: None)


def load_model(cluster: Cluster, role: str, weights: str = "") -> Model:
    """The cluster's model. The owner reads the weights now, so that a fault in them shows before any client comes."""
    if weights and role != "owner":
        raise UsageError(f"Only the owner opens the weights. Start the {role} without them.")
    if not cluster.model:
        raise UsageError('The cluster file names no model. Add a line such as: model = "openai-community/gpt2"')
    model = load(cluster.model, weights=weights or None, revision=cluster.revision or None)
    if role == "owner":
        _ = model.weights
    return model


def join_model(
    cluster: Cluster, role: str, model: Model, *, key: str = ""
) -> contextlib.AbstractContextManager[SharedModel]:
    """As `join`, with a model that is loaded already."""
    return _joined(cluster, role, key, functools.partial(SharedModel, model))


@contextlib.contextmanager
def _joined(cluster: Cluster, role: str, key: str, share: Callable[..., Weights]) -> Iterator[Weights]:
    require_choice("role", role, ROLES)
    policy = read_policy(cluster.policy)
    if cluster.wide is True:
        policy = policy.widened()
    with Session(cluster=cluster, role=role, key=key) as session, share(policy=policy, session=session) as shared:
        shared.may_widen = cluster.wide == "if needed"
        session.agree({"the cluster file's network": cluster.network})
        shared.policy = policy.on_network(cluster.network or session.measure_network())
        shared.agree_on_setup()
        yield shared


def _keep_serving(
    connect: Callable[[], contextlib.AbstractContextManager[Weights]],
    serve_one_client: Callable[[Weights], object],
    role: str,
    once: bool,
    report: Callable[[str], None],
    progress: Progress,
) -> None:
    """Each client gets a session of its own: it holds a third of the shares, which go when it goes."""
    require_choice("role for serving", role, ("owner", "helper"))
    last_problem = ""
    while True:
        progress("Waiting for the other parties", 0, 0)
        was_connected = False
        try:
            with connect() as shared:
                was_connected, last_problem = True, ""
                progress("Connected", 0, 0)
                shared.announce = lambda stage: progress(stage, 0, 0)
                shared.on_refusal = lambda refusal: report(f"Refused a request: {refusal}")
                serve_one_client(shared)
        except Exception as error:
            # A fault of this party's own set-up, such as a wrong key, would only come again.
            if once or not (was_connected or isinstance(error, RunError)):
                raise
            problem = str(error) if isinstance(error, RunError | UsageError) else f"{type(error).__name__}: {error}"
            if problem != last_problem:
                report(last_problem := problem)
        if once:
            return


def _opened(cluster: Cluster | files.PathLike) -> Cluster:
    return cluster if isinstance(cluster, Cluster) else Cluster.load(cluster)


def loopback_addresses() -> list[str]:
    """An address that is free at this moment for each role."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in ROLES]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


@contextlib.contextmanager
def local_cluster(model: str, policy: str = "default") -> Iterator[Path]:
    """Starts an owner and a helper on loopback, and gives the cluster file for one client to join."""
    with contextlib.ExitStack() as stack:
        with scratch.explained_failures():
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mpc-approx-")), "cluster.toml")
        settings = {"model": _absolute_if_a_path(model), "policy": _absolute_if_a_path(policy), "wide": "if needed"}
        settings |= {f"{role}.address": address for role, address in zip(ROLES, loopback_addresses(), strict=True)}
        lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]
        files.write_text(path, "\n".join(lines))
        others = []
        for role in "owner", "helper":
            command = [sys.executable, "-m", "mpc_approx", "party", role, "--cluster", str(path), "--quiet", "--once"]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True))
            stack.callback(process.kill)
            others.append(process)
        yield path
        for process in others:
            process.wait()


def _absolute_if_a_path(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).exists() else name
