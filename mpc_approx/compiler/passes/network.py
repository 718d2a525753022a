"""Gives each kernel the form that takes the least time on the network between the parties."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, TypeVar

from mpc_approx.circuit.cost import LOCAL, Network
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.few_rounds import softmax
from mpc_approx.kernels.few_rounds.all_pairs import LARGEST_GROUP, GroupArgmax, group_sizes
from mpc_approx.kernels.few_rounds.normalization import TableNormalize
from mpc_approx.kernels.few_rounds.stacked import DirectEmbed, StackedActivation
from mpc_approx.kernels.lookup import Embed
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.kernels.selection import Argmax
from mpc_approx.kernels.softmax import Softmax

Form = TypeVar("Form", bound=Kernel)


def adapt_to_network(graph: Graph, network: Network) -> Graph:
    """The other rewrites already suit one machine."""

    def replace(builder: Builder, node: Node) -> Node | None:
        if not node.kernel or not node.is_secret or node.is_weight or not node.size:
            return None
        operands = tuple(x.aval for x in node.inputs), tuple(x.is_secret for x in node.inputs)
        return builder.kernel(_fastest(node.kernel, *operands, network), *node.inputs, result=node.result)

    return graph if network == LOCAL else graph.rewritten(replace)


@functools.lru_cache(maxsize=1024)
def _fastest(kernel: Kernel, operands: tuple[Any, ...], secret: tuple[bool, ...], network: Network) -> Kernel:
    forms = [kernel, *_few_round_forms(kernel, operands, network)]
    if len(forms) == 1:
        return kernel
    return min(forms, key=lambda form: network.total_seconds(form.bill(operands, secret)))


def _few_round_forms(kernel: Kernel, operands: tuple[Any, ...], network: Network) -> Iterator[Kernel]:
    *outer, width = operands[0].shape or (1,)
    rows = math.prod(outer)
    if type(kernel) is Normalize and TableNormalize.suits(kernel, width):
        yield _in_form(TableNormalize, kernel)
    if isinstance(kernel, Activation) and StackedActivation.suits(kernel):
        yield StackedActivation(kernel)
    if type(kernel) is Softmax and len(operands) == 1 and 1 < width <= softmax.LONGEST_ROW:
        # These forms take whole rows. What lies outside the spans is masked anyway.
        searches = [group_sizes(rows, width, network)]
        if width <= LARGEST_GROUP:
            searches.append(())
        for sizes in searches:
            yield _in_form(softmax.FewRoundSoftmax, kernel, spans=(), sizes=sizes)
            if kernel.choice != "precise":
                yield _in_form(softmax.FewRoundSoftmax, kernel, spans=(), sizes=sizes, interpolates=False)
    if type(kernel) is Argmax and width > 1:
        yield _in_form(GroupArgmax, kernel, sizes=group_sizes(rows, width, network))
    if type(kernel) is Embed:
        yield _in_form(DirectEmbed, kernel)


def _in_form(form: type[Form], kernel: Any, **changes: Any) -> Form:
    """A kernel of a subclass, with the fields of this one."""
    return form(**{field.name: getattr(kernel, field.name) for field in dataclasses.fields(kernel)} | changes)
