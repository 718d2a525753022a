"""Tells a slow party from a lost one. Heartbeats have connections of their own, so they never wait behind data."""

from __future__ import annotations

import os
import ssl
import threading
import time
from collections.abc import Callable

import psutil

from mpc_approx.errors import RunError
from mpc_approx.runtime.peers import Peers
from mpc_approx.runtime.streams import Stream

SERVICE = "heartbeat"
_ALIVE, _FINISHED = b".", b"!"
_RETRY_SECONDS = 0.2


class Heartbeat:
    """Tells the others each second that this party lives, and calls `fail` when one of them falls silent."""

    def __init__(self, peers: Peers, fail: Callable[[str], None]) -> None:
        self._peers, self._fail = peers, fail
        self._main_process = psutil.Process(os.getppid())
        self._finishing = threading.Event()
        # When each peer was last heard.
        self._heard: dict[str, float] = {}
        # Why each peer cannot be called, until it can.
        self._obstacles = dict.fromkeys(peers.others, "it does not answer")
        # The peers that have finished, and those that we have told so of ourselves.
        self._finished: set[str] = set()
        self._told: set[str] = set()

    def start(self) -> None:
        """Returns once this party has reached both others, and has been reached by both."""
        cluster = self._peers.cluster
        deadline = time.monotonic() + cluster.connect_seconds
        for peer in self._peers.others:
            threading.Thread(target=self._beat, args=(peer,), daemon=True).start()
        while missing := [peer for peer in self._peers.others if peer in self._obstacles or peer not in self._heard]:
            if time.monotonic() > deadline:
                raise RunError(self._could_not_connect(missing))
            time.sleep(0.02)
        threading.Thread(target=self._watch, daemon=True).start()

    def finish(self) -> None:
        """Says that this party needs no more messages, and returns once the others have said so too."""
        self._finishing.set()
        for peer in self._peers.others:
            while not (peer in self._finished and (peer in self._told or self._is_silent(peer))):
                time.sleep(0.02)

    def listen(self, peer: str, stream: Stream) -> None:
        while True:
            if _FINISHED in stream.receive():
                self._finished.add(peer)
            self._heard[peer] = time.monotonic()

    def _beat(self, peer: str) -> None:
        while True:
            try:
                with self._peers.call(peer, SERVICE) as stream:
                    self._obstacles.pop(peer, None)
                    self._beat_on(stream, peer)
            except ConnectionRefusedError:
                pass  # An earlier obstacle, such as a wrong certificate, says more than the closed port that follows.
            except OSError as error:
                self._note_obstacle(peer, error)
            time.sleep(_RETRY_SECONDS)

    def _beat_on(self, stream: Stream, peer: str) -> None:
        while not self._finishing.is_set():
            # With its main process stopped, this party would keep the others waiting for ever.
            if self._main_process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                stream.send(_ALIVE)
            self._finishing.wait(1)
        while True:
            stream.send(_FINISHED)
            self._told.add(peer)
            time.sleep(1)

    def _note_obstacle(self, peer: str, error: OSError) -> None:
        if peer not in self._obstacles:
            return
        if isinstance(error, ssl.SSLCertVerificationError):
            self._obstacles[peer] = f"its certificate is refused: {error.verify_message}"
        elif isinstance(error, ssl.SSLError):
            self._obstacles[peer] = f"TLS failed: {str(error.reason).lower().replace('_', ' ')}"
        else:
            self._obstacles[peer] = error.strerror or str(error)

    def _could_not_connect(self, missing: list[str]) -> str:
        cluster = self._peers.cluster
        parties = " or ".join(
            f"the {peer} at {cluster.party(peer).address} ({self._obstacles.get(peer, 'it has not called back')})"
            for peer in missing
        )
        hint = ", each with the certificate listed for it" if cluster.uses_tls else ""
        return (
            f"Could not connect to {parties} within {cluster.connect_seconds:g} s. "
            f"Check that all three parties run with the same cluster file{hint}."
        )

    def _is_silent(self, peer: str) -> bool:
        return time.monotonic() - self._heard[peer] > self._peers.cluster.silence_seconds

    def _watch(self) -> None:
        limit = self._peers.cluster.silence_seconds
        while True:
            time.sleep(0.25)
            may_go = self._finished if self._finishing.is_set() else set()
            lost = [peer for peer in self._peers.others if peer not in may_go and self._is_silent(peer)]
            if lost:
                self._fail(
                    f"The {' and the '.join(lost)} stopped or cannot be reached: "
                    f"silent for {limit:g} s. Start all three parties again."
                )
