"""Forms a cluster of three processes, and tells a slow party from a lost or a restarted one.

Each process has a random name, and each heartbeat carries its sender's *roster*: the latest name that it has heard for
each role. The cluster is formed once all three rosters are equal. After that, another name means that a party has been
restarted, and so has lost its shares. Heartbeats have connections of their own, so they never wait behind data.
"""

from __future__ import annotations

import os
import ssl
import threading
import time
from collections.abc import Callable

import psutil

from mpc_approx.errors import RunError
from mpc_approx.runtime.cluster import ROLES
from mpc_approx.runtime.peers import Peers
from mpc_approx.runtime.streams import Stream

SERVICE = "heartbeat"
_ALIVE, _FINISHED = b".", b"!"
_NAME_BYTES = 8
ROSTER_BYTES = _NAME_BYTES * len(ROLES)
_RETRY_SECONDS = 0.2


class Heartbeat:
    """Tells the others each second that this party lives, and calls `fail` when one falls silent or is restarted."""

    def __init__(self, peers: Peers, fail: Callable[[str], None]) -> None:
        self._peers, self._fail = peers, fail
        self._main_process = psutil.Process(os.getppid())
        self._formed, self._finishing = threading.Event(), threading.Event()
        # Guards the names and the rosters, and wakes the senders when there is news.
        self._news = threading.Condition()
        self._names = dict.fromkeys(ROLES, bytes(_NAME_BYTES)) | {peers.role: os.urandom(_NAME_BYTES)}
        # Each peer's latest roster, and when it came.
        self._rosters: dict[str, bytes] = {}
        self._heard: dict[str, float] = {}
        # Why each peer cannot be called, until it can.
        self._obstacles = dict.fromkeys(peers.others, "it does not answer")
        # The peers that have finished, and those that we have told so of ourselves.
        self._finished: set[str] = set()
        self._told: set[str] = set()

    def start(self) -> None:
        """Returns once the cluster is formed."""
        deadline = time.monotonic() + self._peers.cluster.connect_seconds
        for peer in self._peers.others:
            threading.Thread(target=self._beat, args=(peer,), daemon=True).start()
        with self._news:
            while missing := [peer for peer in self._peers.others if self._rosters.get(peer) != self._roster]:
                if time.monotonic() > deadline:
                    unreached = [peer for peer in missing if peer in self._obstacles or peer not in self._heard]
                    raise RunError(self._could_not_connect(unreached or missing))
                self._news.wait(_RETRY_SECONDS)
            self._formed.set()
        threading.Thread(target=self._watch, daemon=True).start()

    def formed_roster(self) -> bytes:
        """Waits for the cluster to be formed. No other three processes have the same roster."""
        self._formed.wait()
        return self._roster

    def finish(self) -> None:
        """Says that this party needs no more messages, and returns once the others have said so too."""
        with self._news:
            self._finishing.set()
            self._news.notify_all()
        for peer in self._peers.others:
            while not (peer in self._finished and (peer in self._told or self._is_silent(peer))):
                time.sleep(0.02)

    def listen(self, peer: str, stream: Stream) -> None:
        while True:
            message = stream.receive_exactly(1 + ROSTER_BYTES)
            with self._news:
                self._hear(peer, state=message[:1], roster=message[1:])
                self._news.notify_all()

    @property
    def _roster(self) -> bytes:
        return b"".join(self._names[role] for role in ROLES)

    def _hear(self, peer: str, state: bytes, roster: bytes) -> None:
        name = roster[ROLES.index(peer) * _NAME_BYTES :][:_NAME_BYTES]
        if not self._formed.is_set():
            self._names[peer], self._rosters[peer], self._heard[peer] = name, roster, time.monotonic()
        elif name == self._names[peer]:
            self._heard[peer] = time.monotonic()
        elif peer not in self._finished:
            self._fail(f"The {peer} has started anew, so the shares are lost.")
        if state == _FINISHED and roster == self._roster:
            self._finished.add(peer)

    def _beat(self, peer: str) -> None:
        while True:
            try:
                with self._peers.call(peer, SERVICE) as stream:
                    self._obstacles.pop(peer, None)
                    self._beat_on(stream, peer)
            except ConnectionRefusedError:
                # An earlier obstacle, such as a wrong certificate, says more than the closed port that follows.
                self._obstacles.setdefault(peer, "it does not answer")
            except OSError as error:
                self._note_obstacle(peer, error)
            time.sleep(_RETRY_SECONDS)

    def _beat_on(self, stream: Stream, peer: str) -> None:
        while True:
            message = self._message()
            # With its main process stopped, this party would keep the others waiting for ever.
            if self._main_process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                stream.send(message)
                if message.startswith(_FINISHED):
                    self._told.add(peer)
            with self._news:
                self._news.wait_for(lambda sent=message: self._message() != sent, timeout=1)  # type: ignore[misc]

    def _message(self) -> bytes:
        return (_FINISHED if self._finishing.is_set() else _ALIVE) + self._roster

    def _note_obstacle(self, peer: str, error: OSError) -> None:
        if isinstance(error, ssl.SSLCertVerificationError):
            self._obstacles[peer] = f"its certificate is refused: {error.verify_message}"
        elif isinstance(error, ssl.SSLError):
            self._obstacles[peer] = f"TLS failed: {str(error.reason).lower().replace('_', ' ')}"
        else:
            self._obstacles[peer] = error.strerror or str(error)

    def _could_not_connect(self, missing: list[str]) -> str:
        cluster = self._peers.cluster
        parties = " or ".join(
            f"the {peer} at {cluster.party(peer).address} ({self._obstacle(peer)})" for peer in missing
        )
        hint = ", each with the certificate listed for it" if cluster.uses_tls else ""
        return (
            f"Could not connect to {parties} within {cluster.connect_seconds:g} s. "
            f"Check that all three parties run with the same cluster file{hint}."
        )

    def _obstacle(self, peer: str) -> str:
        otherwise = "it cannot reach the third party" if peer in self._heard else "it has not called back"
        return self._obstacles.get(peer, otherwise)

    def _is_silent(self, peer: str) -> bool:
        return time.monotonic() - self._heard[peer] > self._peers.cluster.silence_seconds

    def _watch(self) -> None:
        limit = self._peers.cluster.silence_seconds
        while True:
            time.sleep(0.25)
            may_go = self._finished if self._finishing.is_set() else set()
            lost = [peer for peer in self._peers.others if peer not in may_go and self._is_silent(peer)]
            if lost:
                self._fail(f"The {' and the '.join(lost)} stopped or cannot be reached: silent for {limit:g} s.")
