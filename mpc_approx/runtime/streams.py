"""Byte streams that one thread may write while another reads, with or without TLS."""

from __future__ import annotations

import contextlib
import socket
import ssl
import threading

_READ_BYTES = 2**18
_TLS_RECORD_BYTES = 2**14


class Stream:
    """A connected socket. Failures are `OSError`s."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._surplus = bytearray()

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def receive(self) -> bytes:
        """Waits for some bytes."""
        data = self.socket.recv(_READ_BYTES)
        if not data:
            raise ConnectionError("it closed the connection")
        return data

    def receive_exactly(self, size: int) -> bytes:
        """Waits for this many bytes. More may have come, which only the next call of this method sees."""
        while len(self._surplus) < size:
            self._surplus += self.receive()
        data = bytes(self._surplus[:size])
        del self._surplus[:size]
        return data

    def shut_down(self) -> None:
        """Wakes every thread that waits on this stream, with an error."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class TlsStream(Stream):
    """Shakes hands on a connected socket, and encrypts all that follows.

    An `ssl.SSLSocket` cannot serve two threads. Here TLS works on buffers under a lock, and waiting happens outside it.
    """

    def __init__(self, connection: socket.socket, context: ssl.SSLContext) -> None:
        super().__init__(connection)
        self._incoming, self._outgoing, self._lock = ssl.MemoryBIO(), ssl.MemoryBIO(), threading.Lock()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_server)
        while not self._advance_handshake():
            self._incoming.write(super().receive())

    def _advance_handshake(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            super().send(self._outgoing.read())  # After a failure, this tells the other side why.
        return True

    @property
    def peer_certificate(self) -> bytes | None:
        return self._tls.getpeercert(binary_form=True)

    def send(self, data: bytes) -> None:
        with self._lock:
            self._tls.write(data)
            encrypted = self._outgoing.read()
        self.socket.sendall(encrypted)

    def receive(self) -> bytes:
        data = self._decrypt(b"") if self._incoming.pending else b""
        while not data:
            data = self._decrypt(super().receive())
        return data

    def _decrypt(self, encrypted: bytes) -> bytes:
        records = []
        with self._lock:
            self._incoming.write(encrypted)
            while self._incoming.pending:
                try:
                    record = self._tls.read(_TLS_RECORD_BYTES)
                except ssl.SSLWantReadError:  # The rest of this record has yet to come.
                    break
                if not record:
                    raise ConnectionError("it closed the connection")
                records.append(record)
        return b"".join(records)


def splice(one: Stream, other: Stream) -> None:
    """Copies each stream to the other, until either ends."""

    def copy(source: Stream, target: Stream) -> None:
        with contextlib.suppress(OSError):
            while True:
                target.send(source.receive())
        source.shut_down()
        target.shut_down()

    backward = threading.Thread(target=copy, args=(other, one), daemon=True)
    backward.start()
    copy(one, other)
    backward.join()
