"""The table of layers: each one's error in emulation, its spare bits and its cost."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpc_approx.analysis.quality import faults
from mpc_approx.analysis.quality.faults import Fault
from mpc_approx.analysis.quality.ranges import Range, range_of
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler import estimate
from mpc_approx.compiler.graph import Graph, Node
from mpc_approx.support import scopes


@dataclass(frozen=True)
class Layer:
    """In emulated fixed point: a layer's error, and the value in it that comes closest to its limit."""

    name: str
    # The output's distance from exact, over its size. None where the rewrites left no output to compare.
    error: float | None
    operation: str
    largest: float
    limit: float
    headroom_bits: float
    bytes: float


class LayerWatch:
    """Watches an exact run and an emulated one. A layer's last sum is its output, whose meaning no rewrite changes.

    Attributes:
      misused_fits: a fault for each fit that the emulated run fed values outside its domain.
    """

    def __init__(self, settings: SpuSettings) -> None:
        self.settings = settings
        self.misused_fits: dict[Node, Fault] = {}
        self._exact: dict[str, Any] = {}
        self._emulated: dict[str, np.ndarray] = {}
        self._tightest: dict[str, tuple[str, Range]] = {}

    def exact(self, node: Node, operands: list[Any], result: Any) -> None:
        if node.op == "add" and node.is_float:
            self._exact[scopes.layer_of(node.path)] = result

    def emulated(self, node: Node, operands: list[np.ndarray], result: np.ndarray) -> None:
        name = scopes.layer_of(node.path)
        if node.op == "add" and node.is_float:
            self._emulated[name] = result
        if operands and (fault := faults.outside_domain(node, operands[0])):
            self.misused_fits.setdefault(node, fault)
        _, before = self._tightest.get(name, ("", Range(0, 1)))
        now = range_of(node, operands, self.settings.format)
        if before.largest / before.limit < now.largest / now.limit < math.inf:
            self._tightest[name] = node.kind, now

    def layers(self, graph: Graph) -> list[Layer]:
        sent: dict[str, float] = collections.defaultdict(float)
        for node, cost in estimate.node_costs(graph, self.settings).items():
            sent[scopes.layer_of(node.path)] += cost.bytes
        return [
            Layer(name, self._error(name), kind, largest, limit, math.log2(limit / largest), sent[name])
            for name, (kind, (largest, limit)) in self._tightest.items()
        ]

    def _error(self, name: str) -> float | None:
        exact, got = self._exact.get(name), self._emulated.get(name)
        if exact is None or got is None or exact.shape != got.shape:
            return None
        exact = np.asarray(exact, np.float64)
        with np.errstate(all="ignore"):
            error = float(np.linalg.norm(exact - got) / (np.linalg.norm(exact) + 1e-30))
        return error if math.isfinite(error) else None
