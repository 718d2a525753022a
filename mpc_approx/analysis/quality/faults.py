"""Finds the first operation whose error reaches the output, and says why it failed."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen
import jax
import numpy as np

from mpc_approx.analysis.quality.emulator import Emulator, Step
from mpc_approx.circuit.format import MAX_SHIFT
from mpc_approx.compiler.graph import Graph, Node
from mpc_approx.compiler.passes.simplify import scaled
from mpc_approx.compiler.tracing import redirect
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.support import scopes

# A step this far off is a suspect. Our kernels stay below it, and 1/n does up to n of a few thousand.
_SUSPECT = 0.01
# Each group of suspects takes one more run to clear or convict.
_MAX_TRIALS = 6
_USE_OURS = "Use approximate() with its default policy"


@dataclass(frozen=True)
class Fault:
    """`cause` is a stable name for programs to read; docs/checking.md lists them."""

    cause: str
    layer: str
    operation: str
    value: float | None
    explanation: str
    remedy: str


def non_finite_inputs(graph: Graph, arrays: Sequence[Any], names: Sequence[str]) -> Iterator[Fault]:
    """Masks may hold −inf, so inputs are searched for NaN alone."""
    for node, array, name in zip(graph.inputs, arrays, names, strict=True):
        values = np.asarray(array, np.float32) if node.is_float else np.zeros(())
        bad = ~np.isfinite(values) if node.is_weight else np.isnan(values)
        if bad.any() and graph.users[node]:
            index, reader = tuple(map(int, np.argwhere(bad)[0])), graph.users[node][0]
            what = (
                f"{name} holds {values[index]} at {index}. SPU turns NaN into 0 and infinity into 2^44, without a word."
            )
            yield Fault(
                "nan",
                reader.path if reader else "",
                reader.kind if reader else "output",
                None,
                what,
                "Repair that array, or load it again.",
            )


def missed_patches(traced: Graph) -> Iterator[Fault]:
    """Functions that someone replaced by assignment, and that the model still reaches under another name."""
    first = {node.kernel.name: node for node in reversed(traced.nodes) if getattr(node.kernel, "pending", False)}
    for name, node in first.items():
        for module in (jax.nn, flax.linen) if name in redirect.STOCK else ():
            if getattr(module, name, redirect.STOCK[name]) is not redirect.STOCK[name]:
                what = (
                    f"{module.__name__}.{name} has been replaced, "
                    "but the patch never fired here: the model holds the original function."
                )
                yield Fault("patch-never-fired", node.path, name, None, what, f"{_USE_OURS}; it reaches aliases.")


def first_fault(
    emulator: Emulator, arrays: Sequence[Any], is_wrong: Callable[[list[np.ndarray]], bool]
) -> Fault | None:
    """Many steps go wrong harmlessly, such as garbage that is masked later. So all other suspects are mended, and a
    suspect is convicted if the output is still wrong."""
    groups: dict[tuple[str, str], list[Node]] = collections.defaultdict(list)
    for node, step in emulator.steps.items():
        if step.error > _SUSPECT:
            groups[_explain(emulator, node, step).cause, node.kind].append(node)
    everyone = {node for group in groups.values() for node in group}
    trials = list(groups.values())[:_MAX_TRIALS]
    guilty = next(
        (group for group in trials if len(groups) == 1 or is_wrong(emulator.run(arrays, everyone - set(group)))), None
    )
    worst = guilty[0] if guilty else max(emulator.steps, key=lambda node: emulator.steps[node].error, default=None)
    return _explain(emulator, worst, emulator.steps[worst]) if worst else None


def _explain(emulator: Emulator, node: Node, step: Step) -> Fault:
    format, squarings = emulator.settings.format, emulator.settings.exp_squarings
    outcome = f"gave {step.got:.4g} instead of {step.expected:.4g}"
    wider = "Scale the values down, or use a 128-bit ring (ring_bits=128)."

    def fault(cause: str, value: float, what: str, remedy: str) -> Fault:
        operation = (
            node.kind if node.kind == node.op or node.kernel or not node.part_of else f"{node.op} in {node.kind}"
        )
        return Fault(cause, node.path or scopes.layer_of(""), operation, value, what, remedy)

    if format.fraction_bits < MAX_SHIFT:
        what = (
            "Too few fraction bits: "
            f"{format.fraction_bits} in FM{format.ring_bits} resolve only {format.ulp:.2g}, so this {outcome}."
        )
        return fault("too-few-fraction-bits", step.expected, what, "Use a 64-bit ring with 18 fraction bits (FM64).")
    if node.op in ("exp", "expm1", "logistic") and abs(step.operand) > 2**squarings:
        what = (
            f"Stock exp is (1 + x/{2**squarings})^{2**squarings}, "
            f"which explodes below {-2 * 2**squarings}. At {step.operand:.4g} it {outcome}."
        )
        masks = " Masked scores must be zeroed before the softmax sums them." if node.kind == "softmax" else ""
        return fault("exp-explodes", step.operand, what + masks, f"{_USE_OURS}; it clips first.")
    if node.op in ("rsqrt", "sqrt") and step.largest >= step.limit:
        what = (
            f"Stock rsqrt holds below {step.limit:.0f}, "
            f"and the variance or other input is {step.largest:.4g}. It {outcome}."
        )
        return fault("rsqrt-range", step.largest, what, f"{_USE_OURS}; its normalisation has a wider range.")
    if step.largest >= step.limit:
        what = "A row's sum of squares" if isinstance(node.kernel, Normalize) else "A product"
        what += (
            f" reaches {step.largest:.4g}, "
            f"beyond the limit of 2^{math.log2(step.limit):.0f}, and overflows. It {outcome}."
        )
        return fault(
            "product-overflow",
            step.largest,
            what,
            f"{_USE_OURS}. If that is in use: {wider}" if node.part_of else wider,
        )
    if node.op == "div" and abs(step.operand) > 1 / format.ulp:
        what = f"Stock division holds for divisors up to {1 / format.ulp:.0f}. For {step.operand:.4g} it {outcome}."
        return fault("divisor-range", step.operand, what, wider)
    if abs(factor := scaled(node)[1]) < 2**8 * format.ulp:
        what = (
            f"A mean over {1 / factor:,.0f} values, or a division by that, "
            f"multiplies by 1/n rounded to {format.fraction_bits} bits. It {outcome}."
        )
        return fault("mean-rounding", 1 / factor, what, f"{_USE_OURS}; it divides in two exact steps.")
    if node.op in ("add", "sub") and abs(step.expected) > format.limit(1):
        what = (
            f"A sum reaches {step.expected:.4g} and wraps round the ring, as two masks added together do. It {outcome}."
        )
        return fault("ring-wrap", step.expected, what, f"{_USE_OURS}; it bounds masks.")
    remedy = 'Choose a more accurate approximation here, such as "precise".'
    if isinstance(node.kernel, Piecewise) or isinstance(getattr(node.kernel, "choice", None), Piecewise):
        remedy = "Fit again with a wider domain or a smaller max_error."
    return fault(
        "approximation",
        step.operand,
        f"The approximation is too coarse, or its input out of range. It {outcome}.",
        remedy,
    )
