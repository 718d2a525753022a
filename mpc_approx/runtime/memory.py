"""How much memory a job needs, and whether this machine has it."""

from __future__ import annotations

import collections
import contextlib
from pathlib import Path

import psutil

from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler.graph import Graph, Node
from mpc_approx.errors import UsageError
from mpc_approx.kernels.matmul import Matmul

# Two Python processes with JAX and SPU loaded.
_BASE_BYTES = 1.1e9


def needed(weights: int, graph: Graph | None, settings: SpuSettings, parties: int) -> float:
    """Peak bytes for this many parties on one machine, beside the weights in the clear as float32."""
    shared = weights + (_peak_elements(graph) if graph else 0)
    return _BASE_BYTES + 4 * weights + shared * parties * bytes_per_element(settings)


def bytes_per_element(settings: SpuSettings) -> int:
    """What one party holds of one shared value: under ABY3, two ring elements."""
    return 2 * settings.format.ring_bits // 8


def _peak_elements(graph: Graph) -> int:
    """The most secret values, weights aside, that are alive at once."""
    live = peak = 0
    uses = collections.Counter(x for node in graph.nodes for x in node.inputs)
    held = {node for node in graph.nodes if node.is_secret and not node.is_weight}
    for node in graph.nodes:
        if node in held:
            live += node.size
            largest = max(x.size for x in (node, *node.inputs) if x in held)
            peak = max(peak, live + _working_copies(node) * largest)
        uses.subtract(node.inputs)
        live -= sum(x.size for x in set(node.inputs) & held if not uses[x])
    return peak


def _working_copies(node: Node) -> int:
    """A step's working arrays at their peak, in copies of its largest operand."""
    if isinstance(node.kernel, Matmul):
        return 4
    return 14 if node.kernel else 1


def available() -> float:
    limits = [float(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError, ValueError):  # A container's limit, which is "max" if there is none.
        limits.append(float(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def require(needed_bytes: float, held_bytes: float = 0) -> None:
    """Refuses a job that will not fit. `held_bytes` of its need are in use by it already."""
    room = available() + held_bytes
    if needed_bytes > room:
        raise UsageError(
            f"This job needs about {needed_bytes / 2**30:.1f} GiB of memory, and {room / 2**30:.1f} GiB is available. "
            "Use a smaller model, a shorter prompt, or one host for each party (`mpc-approx party`)."
        )
