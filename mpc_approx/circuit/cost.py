"""What SPU's basic steps cost under ABY3, and how long a cost takes on a network."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from mpc_approx.errors import UsageError

# Where a kernel can trade bytes for messages, it pays up to this many bytes to save one.
BYTES_PER_MESSAGE = 5000
_SECONDS_OF_WORK_PER_BYTE = 5e-9
# SPU turns this many bits of a word into an integer by oblivious transfer, and more with a Boolean adder.
MAX_BITS_BY_TRANSFER = 8


@dataclass(frozen=True)
class Cost:
    """Bytes sent by all parties together, and messages sent by the busiest one."""

    bytes: float = 0
    messages: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.bytes + other.bytes, self.messages + other.messages)

    @property
    def weight(self) -> float:
        """One number by which kernels choose between methods."""
        return self.bytes + BYTES_PER_MESSAGE * self.messages

    def repeated(self, times: float) -> Cost:
        """The cost of doing the same again and again, one after another."""
        return Cost(self.bytes * times, self.messages * times)

    def stacked(self, elements: float) -> Cost:
        """The cost of doing the same to many elements at once, which share their messages."""
        return Cost(self.bytes * elements, self.messages if elements else 0)


def price(step: str, ring_bits: int = 64) -> Cost:
    """The cost of one step on one element. Parties take turns at some roles, hence the thirds."""
    word, adder_levels = ring_bits // 8, ring_bits.bit_length() - 1
    return {
        "multiply": Cost(3 * word, 1),
        "truncate": Cost(2 * word + 12, 5 / 3),
        "compare": Cost(12 * word + 12, ring_bits.bit_length() + 1),
        "convert_bit": Cost(4 * word, 4 / 3),
        "bit_times_value": Cost(8 * word, 3),
        "to_word": Cost(6 * word * (adder_levels + 1), adder_levels + 2),
    }[step]


def gate_price(width: int) -> Cost:
    """The `&` of two secret words with this many bits. SPU rounds their size up to a power of two."""
    return Cost(3 * max(1 << max(width - 1, 0).bit_length(), 8) // 8, 1)


def field_price(width: int, ring_bits: int = 64) -> Cost:
    """Turning this many bits of a secret word into an integer."""
    word = ring_bits // 8
    if width <= MAX_BITS_BY_TRANSFER:
        return Cost((3 * width + 1) * word, price("convert_bit").messages)
    return price("to_word", ring_bits) + Cost(4 * word, 2)


def secret_slice_price(rows: int, width: int, ring_bits: int = 64) -> Cost:
    """SPU's own read of one row at a secret index. Its point-function tree grows with the logarithm of the rows."""
    depth = max(rows - 1, 1).bit_length()
    return Cost(1312 + 588 * depth, 41 + 6 * depth) + price("multiply", ring_bits).stacked(width)


@dataclass(frozen=True)
class Network:
    bits_per_second: float
    round_trip_seconds: float

    def seconds(self, cost: Cost) -> float:
        """Time on the wire: each of three parties sends a third, and each message waits half a round trip."""
        return cost.bytes / 3 * 8 / self.bits_per_second + cost.messages * self.round_trip_seconds / 2

    def total_seconds(self, cost: Cost) -> float:
        """The same with the parties' own work, by which the compiler chooses between forms of a kernel."""
        return self.seconds(cost) + cost.weight * _SECONDS_OF_WORK_PER_BYTE


LOCAL = Network(math.inf, 0.0)
NETWORKS = {"lan": Network(5e9, 0.4e-3), "wan": Network(400e6, 40e-3)}
_ROUND_TRIP_AND_SPEED = re.compile(r"(\d+(?:\.\d+)?) *ms[ ,]+(\d+(?:\.\d+)?) *([MG])bit(?:/s)?", re.IGNORECASE)


def as_network(network: Network | str) -> Network:
    """Reads "local", "lan", "wan", or a round trip and a speed such as "25ms,1Gbit"."""
    if isinstance(network, Network):
        return network
    if known := {"local": LOCAL, **NETWORKS}.get(str(network)):
        return known
    given = _ROUND_TRIP_AND_SPEED.fullmatch(str(network).strip())
    if not given or not float(given[2]):
        raise UsageError(f"Unknown network {network!r}. Give local, lan, wan, or a round trip and a speed: 25ms,1Gbit.")
    return Network(float(given[2]) * (1e9 if given[3] in "Gg" else 1e6), float(given[1]) / 1000)
