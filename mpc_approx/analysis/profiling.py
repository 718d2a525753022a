"""What a model costs on SPU, by layer and by kind of operation, stock beside patched."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mpc_approx.circuit.cost import NETWORKS, Cost
from mpc_approx.circuit.format import Format
from mpc_approx.compiler import estimate, hoist, pipeline
from mpc_approx.compiler.audit import HAZARDS
from mpc_approx.compiler.graph import Graph, Node, hashable
from mpc_approx.compiler.prepare import trace_model
from mpc_approx.policy.ledger import Ledger
from mpc_approx.policy.recipes import Recipe, as_recipe
from mpc_approx.policy.rules import Policy
from mpc_approx.runtime import memory
from mpc_approx.runtime.session import Session
from mpc_approx.support import scopes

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
      measure: run on SPU, with zeros for data, instead of estimating.
      ring_bits, fraction_bits: SPU's number format.
    """
    graph = trace_model(function, weights, inputs, public).graph
    recipes = [as_recipe(each, Format(ring_bits, fraction_bits)) for each in (baseline, policy)]
    return Profile(measure, *(_costs(graph, recipe, measure) for recipe in recipes))


def _costs(graph: Graph, recipe: Recipe, measure: bool) -> Costs:
    ledger = Ledger(recipe.policy, baseline=recipe.settings.baseline)
    graph = pipeline.optimize(graph, ledger)
    graph = hoist.hoist(graph)[1] if recipe.policy.rewrites else graph
    weights = sum(node.size for node in graph.inputs if node.is_weight)
    work = [node for node in graph.nodes if node.inputs and not node.is_constant]
    parts = _measured(graph, work, recipe) if measure else [(node, _estimated(node, recipe)) for node in work]

    by_layer: dict[str, Usage] = collections.defaultdict(Usage)
    by_operation: dict[str, Usage] = collections.defaultdict(Usage)
    for node, usage in parts:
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
    return [f"{count} × {op}, which {HAZARDS[op]}" for op, count in ledger.remaining.items()]


def _estimated(node: Node, recipe: Recipe) -> Usage:
    cost = estimate.node_cost(node, recipe.settings)
    seconds = cost.bytes * _SECONDS_PER_BYTE + cost.messages * _SECONDS_PER_MESSAGE
    if node.kind in ("matmul", "embed") and len(node.inputs) == 2 and node.size:
        a, b = (x.size for x in node.inputs)
        products = a * b if node.kind == "embed" else (a * b * node.size) ** 0.5
        seconds += products * _SECONDS_PER_PRODUCT + max(a, b) * _SECONDS_PER_WEIGHT
    return Usage(cost.bytes, cost.messages, seconds)


def _measured(graph: Graph, work: list[Node], recipe: Recipe) -> list[tuple[Node, Usage]]:
    """Runs each stretch of one layer and one kind as a program of its own. Costs do not depend on the data."""
    stretches: list[tuple[Node, list[Node]]] = []
    waiting: list[Node] = []
    for node in work:
        waiting.append(node)
        if estimate.node_cost(node, recipe.settings).bytes or node is work[-1] or node.op in HAZARDS:
            last = stretches[-1][0] if stretches else None
            if not (last and node.part_of and (last.path, last.kind) == (node.path, node.kind)):
                stretches.append((node, []))
            stretches[-1][1].extend(waiting)
            waiting = []

    known: dict[Any, Usage] = {}
    with Session(settings=recipe.settings) as session:
        for _, nodes in stretches:
            if (key := _shape_of(nodes)) not in known:
                known[key] = _run_stretch(session, graph, nodes)
    return [(label, known[_shape_of(nodes)]) for label, nodes in stretches]


def _shape_of(nodes: list[Node]) -> Any:
    """Equal for stretches that do the same work, so that each is run once."""
    place = {node: i for i, node in enumerate(nodes)}
    return tuple(
        (node.op, hashable(node.params), *(place.get(x, (x.aval, x.is_secret, x.is_constant)) for x in node.inputs))
        for node in nodes
    )


def _run_stretch(session: Session, graph: Graph, nodes: list[Node]) -> Usage:
    inside = set(nodes)
    inputs = tuple(
        dict.fromkeys(
            x for x in itertools.chain(*(node.inputs for node in nodes)) if x not in inside and not x.is_constant
        )
    )
    part = Graph(graph.builder, inputs, tuple(node for node in nodes if not inside.issuperset(graph.users[node])))
    memory.require(memory.needed(sum(x.size for x in inputs), part, session.settings, 3))
    arguments = [session.share(np.zeros(x.shape, x.dtype), public=not x.is_secret) for x in inputs]
    cost, seconds = session.cost, session.seconds
    session.run(session.compile(functools.partial(Graph.evaluate, part), arguments), arguments)
    return Usage(session.cost.bytes - cost.bytes, session.cost.messages - cost.messages, session.seconds - seconds)


def example_inputs(model: Any, length: int, batch: int) -> list[Any]:
    """Shapes for `model.logits`."""
    if not model.reads_text:
        return [jax.ShapeDtypeStruct((batch, model.config.num_channels, *[model.config.image_size] * 2), np.float32)]
    decoder_ids = [jax.ShapeDtypeStruct((batch, 1), np.int32)] if model.config.is_encoder_decoder else []
    return [jax.ShapeDtypeStruct((batch, length), np.int32), *decoder_ids]


def profile_model(model: Any, length: int, batch: int = 1, **options: Any) -> Profile:
    """One pass of a hub model over `length` tokens: up to the next token if it generates, else up to its logits."""
    model.require_length(length, batch)

    def forward(weights: Any, *inputs: Any) -> Any:
        logits = model.logits(weights, *inputs)
        return logits[:, -1].argmax(-1) if model.generates else logits

    return profile(forward, model.shapes, *example_inputs(model, length, batch), **options)
