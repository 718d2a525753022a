"""Measures a cluster's links, and rounds them to one of a few networks, so that cached programs are found again."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence

from mpc_approx.circuit.cost import LOCAL, Network
from mpc_approx.errors import RunError
from mpc_approx.runtime.cluster import ROLES
from mpc_approx.runtime.peers import Peers
from mpc_approx.runtime.streams import Stream

SERVICE = "probe"
# These include the figures of the networks "lan" and "wan".
ROUND_TRIPS = (0.4e-3, 4e-3, 40e-3)
SPEEDS = (40e6, 400e6, 5e9)

_PINGS = 8
_HEADER_BYTES = 4
# Blocks double, as TCP's window does, until one takes long enough to time.
_BLOCK_BYTES = [2**power for power in range(17, 24)]
_ENOUGH_SECONDS = 0.1


def answer(peer: str, stream: Stream) -> None:
    """Acknowledges each block."""
    while (size := int.from_bytes(stream.receive_exactly(_HEADER_BYTES), "big")) <= _BLOCK_BYTES[-1]:
        stream.receive_exactly(size)
        stream.send(b"+")


def measure(peers: Peers) -> Network:
    """The link to the next party, so that three parties measure all three. The best try counts, as load only delays."""
    peer = ROLES[(ROLES.index(peers.role) + 1) % len(ROLES)]
    try:
        with peers.call(peer, SERVICE) as stream:
            stream.socket.settimeout(peers.cluster.silence_seconds)
            round_trip, speed = min(_seconds_for(stream, 0) for _ in range(_PINGS)), 0.0
            for size in _BLOCK_BYTES:
                seconds = max(_seconds_for(stream, size) - round_trip, 1e-6)
                # Jitter could make a small block seem to take no time, so only the last one is believed.
                speed = 8 * size / seconds
                if seconds > _ENOUGH_SECONDS:
                    break
    except OSError as error:
        raise RunError(f"Could not measure the link to the {peer}: {error.strerror or error}.") from None
    return Network(speed, round_trip)


def _seconds_for(stream: Stream, size: int) -> float:
    block = size.to_bytes(_HEADER_BYTES, "big") + bytes(size)
    start = time.perf_counter()
    stream.send(block)
    stream.receive_exactly(1)
    return time.perf_counter() - start


def classify(links: Sequence[Network], *, on_loopback: bool) -> Network:
    """The class of the worst link, which every round waits for."""
    round_trip = _nearest(max(link.round_trip_seconds for link in links), ROUND_TRIPS)
    if on_loopback and round_trip == ROUND_TRIPS[0]:
        return LOCAL
    return Network(_nearest(min(link.bits_per_second for link in links), SPEEDS), round_trip)


def _nearest(value: float, choices: Iterable[float]) -> float:
    return min(choices, key=lambda choice: abs(math.log(max(value, 1e-9) / choice)))
