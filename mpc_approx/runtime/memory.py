"""How much memory a job needs, and whether this machine has it."""

from __future__ import annotations

import collections
import contextlib
from pathlib import Path

import psutil

from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler.graph import Graph
from mpc_approx.errors import UsageError
from mpc_approx.kernels.matmul import Matmul

# Two Python processes with JAX and SPU loaded.
_BASE = 1.1e9
# A kernel's working arrays at their peak, in copies of its largest operand.
_WORKING_COPIES = 14


def needed(weights: int, graph: Graph | None, settings: SpuSettings, parties: int) -> float:
    """Peak bytes for this many parties on one machine. Under ABY3 each holds two ring elements for each value."""
    live = peak = 0
    uses = collections.Counter(x for node in (graph.nodes if graph else ()) for x in node.inputs)
    held = {node for node in (graph.nodes if graph else ()) if node.is_secret and not node.is_weight}
    for node in graph.nodes if graph else ():
        if node in held:
            live += node.size
            largest = max(x.size for x in (node, *node.inputs) if x in held)
            copies = 4 if isinstance(node.kernel, Matmul) else _WORKING_COPIES if node.kernel else 1
            peak = max(peak, live + copies * largest)
        uses.subtract(node.inputs)
        live -= sum(x.size for x in set(node.inputs) & held if not uses[x])
    return _BASE + 4 * weights + (weights + peak) * parties * settings.format.ring_bits / 4


def available() -> float:
    limits = [float(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError, ValueError):  # A container's limit, which is "max" if there is none.
        limits.append(float(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def require(needed_bytes: float, held_bytes: float = 0) -> None:
    if needed_bytes > available() + held_bytes:
        raise UsageError(
            f"This job needs about {needed_bytes / 2**30:.1f} GiB of memory, "
            f"and {(available() + held_bytes) / 2**30:.1f} GiB "
            "is available. Use a smaller model, a shorter prompt, or one host for each party (`mpc-approx party`)."
        )
