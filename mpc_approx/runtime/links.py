"""SPU's own links: in memory between threads, or brpc between hosts, where heartbeats notice a lost party."""

from __future__ import annotations

import hashlib
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from spu import libspu

from mpc_approx.errors import RunError, UsageError
from mpc_approx.runtime.cluster import ROLES, Cluster

# A slow step is not a failure, so receiving never times out in practice. Heartbeats tell the two apart.
_FOREVER_MS = 20 * 24 * 3600 * 1000


def in_memory(rank: int, parties: int) -> Any:
    description = libspu.link.Desc()
    description.recv_timeout_ms = _FOREVER_MS
    for each in range(parties):
        description.add_party(f"party{each}", f"thread{each}")
    return libspu.link.create_mem(description, rank)


def between_hosts(cluster: Cluster, role: str, key: str, scratch: Path, fail: Callable[[str], None]) -> Any:
    own, others = getattr(cluster, role), [other for other in ROLES if other != role]
    try:
        socket.create_server(own.endpoint, family=socket.AF_INET6 if ":" in own.endpoint[0] else socket.AF_INET).close()
    except OSError as error:
        remedy = "Free the port, or give this party another address of this host in the cluster file."
        raise UsageError(
            f"The {role} cannot listen on {own.address}: {str(error.strerror).split(' (')[0]}. {remedy}"
        ) from None

    description = libspu.link.Desc()
    for name, party in zip(ROLES, cluster.parties, strict=True):
        description.add_party(name, party.address)
    description.recv_timeout_ms = description.http_timeout_ms = _FOREVER_MS
    # When SPU runs out of retries it ends the process without a word, so only our own deadlines may give up.
    description.connect_retry_times = description.retry_opts.max_retry = 10**6
    description.connect_retry_interval_ms = description.retry_opts.retry_interval_ms = 200
    description.retry_opts.retry_interval_incr_ms = 0
    description.http_max_payload_size = 8 * 2**20
    if cluster.uses_tls:
        from mpc_approx.runtime import certificates

        if not key:
            raise UsageError(f"The cluster uses TLS, so the {role} needs its private key. Pass --key {role}.key.")
        certificates.require_pair(own.certificate, key)
        trusted = scratch / "peers.pem"
        trusted.write_text(certificates.bundle([getattr(cluster, other).certificate for other in others]))
        description.enable_ssl = True
        for options in description.client_ssl_opts, description.server_ssl_opts:
            options.cert.certificate_path, options.cert.private_key_path = own.certificate, key
            options.verify.ca_file_path, options.verify.verify_depth = str(trusted), 1

    addresses = " and ".join(f"the {other} ({getattr(cluster, other).address})" for other in others)
    hint = ", and that each uses the certificate listed for it" if cluster.uses_tls else ""
    message = (
        f"Could not connect to both {addresses} within {cluster.connect_seconds:g} s. "
        f"Check that both are running{hint}."
    )
    deadline = threading.Timer(cluster.connect_seconds, fail, [message])
    deadline.start()
    try:
        return _secretly_named(libspu.link.create_brpc(description, ROLES.index(role)))
    except RuntimeError:
        raise RunError(message) from None
    finally:
        deadline.cancel()


def _secretly_named(link: Any) -> Any:
    """A sub-link whose name only the three parties know.

    SPU's server also takes messages that come without TLS, but delivers only those that bear the link's name. Each
    party's own part of the name leaves it only under TLS, so a stranger cannot learn the name by feeding it the rest.
    """
    parts = link.all_gather(secrets.token_hex(16))
    for digit in hashlib.sha256(" ".join(parts).encode()).digest()[:16]:
        link = [link.spawn() for _ in range(digit + 1)][-1]  # A sub-link is named after its parent and its number.
    link.barrier()  # Parties that came to different names stop here, within the time for connecting.
    return link


def hang_up(link: Any, seconds: float) -> None:
    """Stays until the others have our last messages, but no longer than `seconds`.

    A party may go before it has answered the last message. SPU then waits for ever.
    """
    stopping = threading.Thread(target=link.stop_link, daemon=True)
    stopping.start()
    stopping.join(seconds)
    time.sleep(0.2)  # For our own last answers to leave, which spares the others that wait.


class Heartbeat:
    """Tells the others each second that this party lives, and calls `fail` when one of them falls silent."""

    def __init__(self, link: Any, silence_seconds: float, fail: Callable[[str], None]) -> None:
        self._rank, self._stop = link.rank, threading.Event()
        self._heard = {peer: time.monotonic() for peer in range(link.world_size) if peer != link.rank}
        # A link serves one thread, so each direction gets its own.
        pairs = [(a, b) for a in range(link.world_size) for b in range(link.world_size) if a != b]
        links = {pair: link.spawn() for pair in pairs}
        self._threads = [
            threading.Thread(target=self._beat, args=(links[self._rank, peer], peer), daemon=True)
            for peer in self._heard
        ]
        self._threads += [
            threading.Thread(target=self._listen, args=(links[peer, self._rank], peer), daemon=True)
            for peer in self._heard
        ]
        for thread in *self._threads, threading.Thread(target=self._watch, args=(silence_seconds, fail), daemon=True):
            thread.start()

    def stop(self) -> None:
        """Returns once every party has stopped too."""
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _beat(self, link: Any, peer: int) -> None:
        while not self._stop.wait(1):
            link.send_async(peer, "alive")
        link.send_async(peer, "done")

    def _listen(self, link: Any, peer: int) -> None:
        while link.recv(peer) == b"alive":
            self._heard[peer] = time.monotonic()
        self._heard[peer] = float("inf")

    def _watch(self, silence_seconds: float, fail: Callable[[str], None]) -> None:
        while True:
            time.sleep(0.25)
            lost = [ROLES[peer] for peer, when in self._heard.items() if time.monotonic() - when > silence_seconds]
            if lost:
                fail(
                    f"The {' and the '.join(lost)} stopped or cannot be reached: "
                    f"silent for {silence_seconds:g} s. Start all three parties again."
                )
