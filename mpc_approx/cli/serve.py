"""Serve a model privately behind an OpenAI-compatible HTTP endpoint.

This process is the client's party, and sees every request. With --cluster, the owner and the helper run elsewhere as
`mpc-approx party`. Without it, all three parties run here. Examples:

  mpc-approx serve --model distilbert/distilgpt2
  mpc-approx serve --cluster cluster.toml --key client.key
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import os
import socket
import ssl
from pathlib import Path
from typing import TYPE_CHECKING

from mpc_approx.cli import common, party
from mpc_approx.errors import UsageError

if TYPE_CHECKING:
    from mpc_approx.inference.connection import Connect

_KEY_VARIABLE = "MPC_APPROX_API_KEY"
_MIN_KEY_LENGTH = 16
# Beside the queue, for health checks and for requests that are being read or refused.
_SPARE_CONNECTIONS = 256
_SHUTDOWN_SECONDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    party.add_cluster(parser)
    parser.add_argument("--model", help=f"without a cluster: a hub name or folder (default: {common.DEFAULT_MODEL})")
    parser.add_argument("--revision", help="without a cluster: the model's branch, tag or commit on the hub")
    parser.add_argument("--policy", help="without a cluster: fast, default, precise, or a saved policy")
    parser.add_argument("--name", help="what requests call the model (default: its hub name, or its folder's name)")
    parser.add_argument(
        "--host", default="127.0.0.1", help="beyond loopback, needs a key and TLS (default: %(default)s)"
    )
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument("--api-key-file", metavar="FILE", help=f"the key that callers show; or set {_KEY_VARIABLE}")
    parser.add_argument("--tls-certificate", metavar="FILE", help="the endpoint's PEM certificate, for HTTPS")
    parser.add_argument("--tls-key", metavar="FILE", help="that certificate's private key")
    for option, default, meaning in (
        ("--max-bytes", 2**20, "the largest body of a request"),
        ("--max-queue", 16, "how many requests may wait"),
        ("--max-tokens", 256, "the most new tokens for a prompt"),
        ("--pad-to", 16, "pad texts to N tokens, and longer ones to a power of two"),
    ):
        parser.add_argument(
            option, type=_positive, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument(
        "--stop-early", action="store_true", help="stop at the end of a text; the other parties learn its length"
    )
    parser.add_argument("--ignore", action="append", default=[], metavar="SETTING", help="as for `mpc-approx generate`")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number, 1 or more")
    return int(text)


def run(options: argparse.Namespace) -> None:
    api_key = _api_key(options)
    _check_options(options, api_key)
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise UsageError("This needs Starlette and uvicorn. Run: pip install 'mpc-approx[serve]'")
    with contextlib.closing(_listen(options.host, options.port)) as listener:
        import uvicorn

        from mpc_approx.inference.endpoint import app
        from mpc_approx.inference.endpoint.engine import Engine
        from mpc_approx.inference.endpoint.settings import Settings

        name, connect = _parties(options)
        settings = Settings(
            name=options.name or (Path(name).resolve().name if Path(name).exists() else name),
            api_key=api_key,
            max_bytes=options.max_bytes,
            max_tokens=options.max_tokens,
            pad_to=options.pad_to,
            stop_early=options.stop_early,
            ignore=tuple(options.ignore),
        )
        engine = Engine(connect, options.max_queue, common.say)
        config = uvicorn.Config(
            app.create(engine, settings),
            ssl_certfile=options.tls_certificate,
            ssl_keyfile=options.tls_key,
            limit_concurrency=options.max_queue + _SPARE_CONNECTIONS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            log_level="critical",  # Its lines could hold a caller's text, in a path or in a traceback.
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
        )
        host = f"[{options.host}]" if ":" in options.host else options.host
        address = f"{'https' if options.tls_key else 'http'}://{host}:{listener.getsockname()[1]}/v1"
        common.say(f"Serving {settings.name} at {address}")
        server = uvicorn.Server(config)
        engine.on_fault = lambda: setattr(server, "should_exit", True)
        with engine:
            server.run([listener])


def _api_key(options: argparse.Namespace) -> str:
    """A key given as an argument would show in the process list, so it cannot be."""
    from mpc_approx.support import files

    if not options.api_key_file and _KEY_VARIABLE not in os.environ:
        return ""
    key = (files.read_text(options.api_key_file) if options.api_key_file else os.environ[_KEY_VARIABLE]).strip()
    if len(key) < _MIN_KEY_LENGTH or not (key.isascii() and key.isprintable()):
        raise UsageError(
            f"The API key must be one line of at least {_MIN_KEY_LENGTH} ASCII characters. "
            "Make one with: openssl rand -hex 24"
        )
    return key


def _check_options(options: argparse.Namespace, api_key: str) -> None:
    from mpc_approx.runtime.cluster import is_loopback

    if options.cluster and (options.model or options.policy or options.revision):
        raise UsageError("The cluster file names the model and the policy. Leave out --model, --revision and --policy.")
    if options.key and not options.cluster:
        raise UsageError("--key is this party's key in a cluster. For callers' key, use --api-key-file.")
    if bool(options.tls_certificate) != bool(options.tls_key):
        raise UsageError("TLS needs both --tls-certificate and --tls-key.")
    if not (is_loopback(options.host) or (api_key and options.tls_key)):
        raise UsageError(
            f"On {options.host!r}, others could read prompts and use the model. Give an API key (--api-key-file), "
            "--tls-certificate and --tls-key, or listen on 127.0.0.1."
        )
    if options.tls_key:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.tls_certificate, options.tls_key, "")
        except OSError as error:
            raise UsageError(
                f"TLS cannot use {options.tls_certificate} and {options.tls_key}: {error.strerror}. "
                "Give a PEM certificate and its unencrypted key."
            ) from None


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise UsageError(f"The port must be from 0 to 65535, not {port}.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).split(" (")[0]
        raise UsageError(f"Cannot listen on {host}:{port}: {reason}. Choose another --host or --port.") from None


def _parties(options: argparse.Namespace) -> tuple[str, Connect]:
    """The model's name, and how to reach the parties."""
    from mpc_approx.inference.shared import SharedModel
    from mpc_approx.models import load
    from mpc_approx.party import join_model, load_model
    from mpc_approx.policy.recipes import read_policy
    from mpc_approx.runtime.cluster import Cluster

    if options.cluster:
        cluster = Cluster.load(options.cluster)
        model = load_model(cluster, "client")
        common.say("Waiting for the owner and the helper...")
        return cluster.model, functools.partial(join_model, cluster, "client", model, key=options.key)
    policy, name = read_policy(options.policy or "default"), options.model or common.DEFAULT_MODEL
    model = load(name, revision=options.revision)
    _ = model.weights  # A fault in them shows now, and not at the first request.
    common.say("No cluster file: all three parties run on this machine, which sees both the weights and the prompts.")
    return name, functools.partial(SharedModel, model, policy=policy)
