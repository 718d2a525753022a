"""The bodies of loops and branches, as graphs that know which of their inputs are secret."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mpc_approx.compiler.graph import PUBLIC, SECRET, Builder, Graph, Node
from mpc_approx.compiler.tracing import capture
from mpc_approx.errors import UnsupportedError


def bodies(node: Node) -> list[Graph]:
    """A `scan`'s body, a `while`'s condition and body, or a `cond`'s branches. Other nodes have none.

    Each graph has all the inputs of its jaxpr, though it reads a constant operand directly. An input is public or
    secret, and never a weight: nothing inside a body can be left to the weights' owner.
    """
    params, operands = node.params, node.inputs
    if node.op == "cond":
        return [_body(branch, node, operands[1:], []) for branch in params["branches"]]
    if node.op == "scan":
        fixed, changing = operands[: params["num_consts"]], operands[params["num_consts"] :]
        return [_loop_body(params["jaxpr"], node, fixed, [x.is_secret for x in changing], params["num_carry"])]
    if node.op == "while":
        for_condition, rest = operands[: params["cond_nconsts"]], operands[params["cond_nconsts"] :]
        for_body, carry = rest[: params["body_nconsts"]], rest[params["body_nconsts"] :]
        body = _loop_body(params["body_jaxpr"], node, for_body, [x.is_secret for x in carry], len(carry))
        secret = [x.is_secret for x in body.inputs[len(for_body) :]]
        return [_body(params["cond_jaxpr"], node, for_condition, secret), body]
    return []


def rewrite_bodies(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """Transforms each body that runs on SPU. A loop over constants or weights alone runs in the clear, and is left."""
    transformed: dict[Any, dict[str, Any]] = {}

    def rewrite(builder: Builder, node: Node) -> Node | None:
        if node.op not in capture.CONTROL_FLOW or node.is_constant or node.is_weight:
            return None
        loop = id(node.params), node.inputs  # Each result of one loop is a node of its own.
        if loop not in transformed:
            jaxprs = [capture.to_jaxpr(transform(body), node.scopes) for body in bodies(node)]
            transformed[loop] = capture.with_body_jaxprs(node.op, node.params, jaxprs)
        return builder.make(node.primitive, node.inputs, transformed[loop], node.aval, node.result)

    return graph.rewritten(rewrite)


def _body(jaxpr: Any, node: Node, fixed: Sequence[Node], secret: Sequence[bool]) -> Graph:
    """A body whose first inputs are the operands `fixed`. `secret` says which of the other inputs are."""
    roles = [SECRET if flag else PUBLIC for flag in (*(x.is_secret for x in fixed), *secret)]
    constants = {place: x for place, x in enumerate(fixed) if x.is_constant}
    return capture.from_jaxpr(jaxpr, roles, within=node.scopes, constants=constants)


def _loop_body(jaxpr: Any, node: Node, fixed: Sequence[Node], secret: list[bool], carried: int) -> Graph:
    """A carry that starts public turns secret if any step makes it so, which may turn another in the next step."""
    while True:
        body = _body(jaxpr, node, fixed, secret)
        turned = [place for place in range(carried) if body.outputs[place].is_secret and not secret[place]]
        if not turned:
            return body
        if any(secret[place] and not body.outputs[place].is_secret for place in range(carried)):
            _require_settling(jaxpr, node, fixed, secret, carried)
        secret = [flag or place in turned for place, flag in enumerate(secret)]


def _require_settling(jaxpr: Any, node: Node, fixed: Sequence[Node], secret: list[bool], carried: int) -> None:
    """SPU's compiler follows the carries turn by turn until none changes between public and secret, maybe for ever."""
    seen: list[list[bool]] = []
    while secret not in seen:
        seen.append(secret)
        results = _body(jaxpr, node, fixed, secret).outputs[:carried]
        secret = [result.is_secret for result in results] + secret[carried:]
    if secret != seen[-1]:
        problem = "passes public and secret values through one carry in turn, on which SPU's compiler never ends"
        raise UnsupportedError(node.op, node.path, problem, "Pass all of the carry's first values as secret inputs.")
