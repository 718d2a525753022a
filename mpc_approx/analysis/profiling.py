"""What a model costs on SPU, by layer and by kind of operation, stock beside patched."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from mpc_approx.circuit.cost import NETWORKS, Cost, Network
from mpc_approx.circuit.format import Format
from mpc_approx.compiler import estimate
from mpc_approx.compiler.audit import HAZARDS, describe_hazard
from mpc_approx.compiler.graph import Graph, Node, hashable
from mpc_approx.compiler.program import TracedModel, Under, optimize_model, trace_model
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.recipes import Recipe, as_recipe
from mpc_approx.policy.rules import Policy
from mpc_approx.runtime import memory
from mpc_approx.runtime.session import Session
from mpc_approx.support import scopes

if TYPE_CHECKING:
    from mpc_approx.models import Model

# Local work of three parties on two cores, from the benchmarks' machine: a secret multiply-add, reading a weight, a
# byte sent, and a message.
_SECONDS_PER_PRODUCT, _SECONDS_PER_WEIGHT, _SECONDS_PER_BYTE, _SECONDS_PER_MESSAGE = 0.55e-9, 8e-9, 5e-9, 1.5e-4


@dataclass(frozen=True)
class Usage:
    """Bytes sent by all three parties together, messages sent by the busiest, and seconds on one machine."""

    bytes: float = 0
    messages: float = 0
    seconds: float = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(self.bytes + other.bytes, self.messages + other.messages, self.seconds + other.seconds)


@dataclass(frozen=True)
class Costs:
    """One recipe's figures. `lan_seconds` and `wan_seconds` add estimated time on the wire to the local time."""

    recipe: str
    total: Usage
    by_layer: dict[str, Usage]
    by_operation: dict[str, Usage]
    lan_seconds: float
    wan_seconds: float
    # Estimated, for all three parties on one machine.
    peak_memory_bytes: float
    replaced: dict[str, int]
    # Costly or unsafe operations that stay as stock SPU runs them.
    remaining: list[str]


@dataclass(frozen=True)
class Profile:
    measured: bool
    baseline: Costs
    patched: Costs

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def profile(
    function: Callable[..., Any],
    weights: Any,
    *inputs: Any,
    policy: Policy | str | None = None,
    baseline: Policy | str = "stock",
    under: Under = "prepare",
    network: Network | str | None = None,
    measure: bool = False,
    public: Collection[int] = (),
    ring_bits: int = 64,
    fraction_bits: int = 0,
) -> Profile:
    """The cost of `function(weights, *inputs)` under ABY3. Only shapes are read, so `jax.ShapeDtypeStruct`s will do.

    Args:
      function, weights, *inputs, public: as for `prepare`. `weights` may be None.
      policy: a `Policy`, a preset, a saved policy's path, or one of the recipes "stock", "tutorial", "puma", "best".
      baseline: what to compare with, in the same forms.
      under: how you will run it, "prepare" or "approximate".
      network: the one to choose circuits for, such as "wan". The default is the policy's own.
      measure: run on SPU, with zeros for data, instead of estimating.
      ring_bits, fraction_bits: SPU's number format.
    """
    model = trace_model(function, weights, inputs, public, under=under)
    recipes = [as_recipe(each, Format(ring_bits, fraction_bits)) for each in (baseline, policy)]
    if network is not None:
        recipes = [dataclasses.replace(each, policy=each.policy.on_network(network)) for each in recipes]
    return Profile(measure, *(_costs(model, recipe, measure) for recipe in recipes))


def _costs(model: TracedModel, recipe: Recipe, measure: bool) -> Costs:
    ledger = Ledger(recipe.policy, baseline=recipe.settings.baseline)
    program = optimize_model(model, ledger)
    graph, weights = program.graph, sum(node.size for node in program.shared.values())
    costs = estimate.node_costs(graph, recipe.settings)
    parts = (
        _measured(graph, costs, recipe) if measure else {node: _estimated(node, cost) for node, cost in costs.items()}
    )

    by_layer: dict[str, Usage] = collections.defaultdict(Usage)
    by_operation: dict[str, Usage] = collections.defaultdict(Usage)
    for node, usage in parts.items():
        if usage.bytes:
            by_layer[scopes.layer_of(node.path)] += usage
            by_operation[node.kind] += usage
    total = sum(by_layer.values(), Usage())
    lan, wan = (total.seconds + NETWORKS[name].seconds(Cost(total.bytes, total.messages)) for name in ("lan", "wan"))
    return Costs(
        recipe.name,
        total,
        dict(by_layer),
        dict(sorted(by_operation.items(), key=lambda item: -item[1].bytes)),
        lan,
        wan,
        peak_memory_bytes=memory.needed(weights, graph, recipe.settings, 3),
        replaced=ledger.counts,
        remaining=describe_remaining(ledger),
    )


def describe_remaining(ledger: Ledger) -> list[str]:
    return [f"{count} × {op}, which {describe_hazard(op)}" for op, count in ledger.remaining.items()]


def _estimated(node: Node, cost: Cost) -> Usage:
    seconds = cost.bytes * _SECONDS_PER_BYTE + cost.messages * _SECONDS_PER_MESSAGE
    if products := _multiply_adds(node):
        seconds += products * _SECONDS_PER_PRODUCT + max(x.size for x in node.inputs) * _SECONDS_PER_WEIGHT
    return Usage(cost.bytes, cost.messages, seconds)


def _multiply_adds(node: Node) -> float:
    if len(node.inputs) != 2 or not node.size:
        return 0
    a, b = node.inputs
    if node.op == "conv_general_dilated":
        return node.size * b.size / b.shape[node.params["dimension_numbers"].rhs_spec[0]]
    if node.kind == "matmul":  # m·k·n, from the sizes m·k, k·n and m·n.
        return (a.size * b.size * node.size) ** 0.5
    return a.size * b.size if node.kind == "embed" else 0


@dataclass
class _Stretch:
    """Nodes that run as one program: a costly operation or the steps of one function, and the free ones before it."""

    label: Node
    nodes: list[Node] = field(default_factory=list)

    @property
    def work(self) -> Hashable:
        """Equal for stretches that do the same, so that each is run once."""
        place = {node: i for i, node in enumerate(self.nodes)}
        return tuple(
            (node.op, hashable(node.params), *(place.get(x, (x.aval, x.is_secret, x.is_constant)) for x in node.inputs))
            for node in self.nodes
        )


def _measured(graph: Graph, costs: dict[Node, Cost], recipe: Recipe) -> dict[Node, Usage]:
    """Runs each stretch on zeros, since costs do not depend on the data."""
    stretches = _stretches(graph, costs)
    known: dict[Hashable, Usage] = {}
    with Session(settings=recipe.settings) as session:
        for stretch in stretches:
            if stretch.work not in known:
                known[stretch.work] = _run_stretch(session, graph, stretch.nodes)
    return {stretch.label: known[stretch.work] for stretch in stretches}


def _stretches(graph: Graph, costs: dict[Node, Cost]) -> list[_Stretch]:
    work = [node for node in costs if node.inputs and not node.is_constant]
    stretches: list[_Stretch] = []
    waiting: list[Node] = []
    for node in work:
        waiting.append(node)
        if costs[node].bytes or node is work[-1] or node.op in HAZARDS:
            last = stretches[-1].label if stretches else None
            continues_function = last and node.part_of and (last.path, last.kind) == (node.path, node.kind)
            if not continues_function:
                stretches.append(_Stretch(node))
            stretches[-1].nodes += waiting
            waiting = []
    return stretches


def _run_stretch(session: Session, graph: Graph, nodes: list[Node]) -> Usage:
    inside = set(nodes)
    inputs = tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x not in inside and not x.is_constant))
    part = Graph(graph.builder, inputs, tuple(node for node in nodes if not inside.issuperset(graph.users[node])))
    memory.require(memory.needed(sum(x.size for x in inputs), part, session.settings, 3))
    arguments = [session.share(np.zeros(x.shape, x.dtype), public=not x.is_secret) for x in inputs]
    cost, seconds = session.cost, session.seconds
    session.run(session.compile(functools.partial(Graph.evaluate, part), arguments), arguments)
    return Usage(session.cost.bytes - cost.bytes, session.cost.messages - cost.messages, session.seconds - seconds)


def profile_model(
    model: Model,
    length: int,
    batch: int = 1,
    *,
    policy: Policy | str | None = None,
    baseline: Policy | str = "stock",
    under: Under = "prepare",
    network: Network | str | None = None,
    measure: bool = False,
    ring_bits: int = 64,
    fraction_bits: int = 0,
) -> Profile:
    """One pass of a hub model: up to the next token if it generates, else up to its main output.

    `length` counts tokens, and only for a model that reads text. The other arguments are those of `profile`.
    """

    def forward(weights: Any, inputs: Any) -> Any:
        output = model.forward(weights, inputs)
        return output[:, -1].argmax(-1) if model.generates else output

    return profile(
        forward,
        model.shapes,
        model.example_inputs(length, batch),
        policy=policy,
        baseline=baseline,
        under=under,
        network=network,
        measure=measure,
        ring_bits=ring_bits,
        fraction_bits=fraction_bits,
    )
