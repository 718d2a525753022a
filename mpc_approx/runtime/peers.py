"""A party's port, and its connections to the other two. Only a peer that proves its role gets past this module.

A connection starts with mutual TLS, if the cluster has certificates. The caller then sends a greeting that names both
roles and a service. Each side demands the very certificate that the cluster file lists for the other's role.
"""

from __future__ import annotations

import collections
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from mpc_approx.errors import UsageError
from mpc_approx.runtime import certificates
from mpc_approx.runtime.cluster import ROLES, Cluster
from mpc_approx.runtime.streams import Stream, TlsStream

# Called on a thread of its own with the peer's role and its stream, which is closed when the call ends.
Service = Callable[[str, Stream], None]

_GREETING_BYTES = 48
_WELCOME = b"+"
_HANDSHAKE_SECONDS = 20
# Beyond this many connections that have yet to prove a role, the oldest is dropped. So idle ones lock no peer out.
_MAX_UNPROVEN = 64


class Peers:
    """Opens this party's port. Nothing is answered until `serve` is called."""

    def __init__(self, cluster: Cluster, role: str, key: str) -> None:
        self.cluster, self.role = cluster, role
        self.others = [other for other in ROLES if other != role]
        self._credentials = certificates.Credentials(cluster, role, key) if cluster.uses_tls else None
        self._unproven: collections.deque[Stream] = collections.deque()
        self._unproven_lock = threading.Lock()
        own = cluster.party(role)
        family = socket.AF_INET6 if ":" in own.endpoint[0] else socket.AF_INET
        try:
            self._listener = socket.create_server(own.endpoint, family=family)
        except OSError as error:
            reason = str(error.strerror).split(" (")[0]
            raise UsageError(
                f"The {role} cannot listen on {own.address}: {reason}. "
                "Free the port, or give this party another address of this host in the cluster file."
            ) from None

    def serve(self, services: Mapping[str, Service]) -> None:
        """From now on, hands each proven peer to the service that it asks for."""
        accept_forever(self._listener, lambda connection: self._answer(connection, services))

    @contextlib.contextmanager
    def call(self, peer: str, service: str) -> Iterator[Stream]:
        """A stream to one of a peer's services. Raises `OSError` if the peer is not there, or either side refuses."""
        with socket.create_connection(self.cluster.party(peer).endpoint, _HANDSHAKE_SECONDS) as connection:
            stream = self._open(connection, as_server=False)
            self._require_role(stream, peer)
            stream.send(_greeting(self.role, peer, service))
            if stream.receive() != _WELCOME:
                raise ConnectionError("it is not a party of this version")
            connection.settimeout(None)
            yield stream

    def _answer(self, connection: socket.socket, services: Mapping[str, Service]) -> None:
        expected = {_greeting(peer, self.role, name): (peer, name) for peer in self.others for name in services}
        with self._while_unproven(Stream(connection)):
            connection.settimeout(_HANDSHAKE_SECONDS)
            stream = self._open(connection, as_server=True)
            greeting = stream.receive_exactly(_GREETING_BYTES)
            if greeting not in expected:
                return
            peer, service = expected[greeting]
            self._require_role(stream, peer)
        stream.send(_WELCOME)
        connection.settimeout(None)
        services[service](peer, stream)

    def _open(self, connection: socket.socket, *, as_server: bool) -> Stream:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each round waits on a small message.
        if self._credentials is None:
            return Stream(connection)
        return TlsStream(connection, self._credentials.server if as_server else self._credentials.client)

    def _require_role(self, stream: Stream, peer: str) -> None:
        if self._credentials is not None:
            assert isinstance(stream, TlsStream)
            if stream.peer_certificate != self._credentials.listed[peer]:
                raise ConnectionError(f"its certificate is not the {peer}'s")

    @contextlib.contextmanager
    def _while_unproven(self, stream: Stream) -> Iterator[None]:
        with self._unproven_lock:
            self._unproven.append(stream)
            if len(self._unproven) > _MAX_UNPROVEN:
                self._unproven.popleft().shut_down()
        try:
            yield
        finally:
            with self._unproven_lock:
                if stream in self._unproven:
                    self._unproven.remove(stream)


def _greeting(caller: str, callee: str, service: str) -> bytes:
    return f"mpc-approx/1 {caller} {callee} {service}".encode().ljust(_GREETING_BYTES)


def accept_forever(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    """In the background, gives each connection a thread. A connection that fails is dropped, and harms no other."""

    def handle_and_close(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            handle(connection)

    def accept() -> None:
        while True:
            try:
                threading.Thread(target=handle_and_close, args=(listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError):  # No file or thread is to be had, for now.
                time.sleep(0.1)

    threading.Thread(target=accept, daemon=True).start()
