"""Finds the operation whose error reaches the output, and says why it failed."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from mpc_approx.analysis.quality import doubles
from mpc_approx.analysis.quality.emulator import Emulator, exact_results
from mpc_approx.analysis.quality.faults import USE_OURS, Fault
from mpc_approx.analysis.quality.measures import Metrics
from mpc_approx.analysis.quality.ranges import Range, range_of
from mpc_approx.circuit.emulation import Emulation
from mpc_approx.circuit.format import MAX_SHIFT, Format
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Node
from mpc_approx.compiler.passes.simplify import scaled
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.kernels.matmul import Matmul
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.support import scopes

# Steps this far off are tried first, in the program's order, since the first may have spoilt the others.
_SUSPECT = 0.01
# Each group of like steps takes one more run to clear or convict. Runs of a small program cost next to nothing.
_TRIALS, _TRIALS_IF_SMALL = 6, 32
_SCALE_DOWN = "Scale the values down before this step."


@dataclass(frozen=True)
class _Step:
    """One node's result against the exact operation on the same operands, at the element where they differ most."""

    error: float  # Relative to the exact result's typical size, or to the element's own if that is larger.
    got: float
    expected: float
    operand: float
    # Whether rounding the operands and the result to the format accounts for the error.
    is_rounding: bool
    range: Range


def blame(emulator: Emulator, arrays: Sequence[np.ndarray], measure: Callable[[list[np.ndarray]], Metrics]) -> Fault:
    """For a program whose emulation fails.

    Many steps go wrong harmlessly, such as garbage that is masked later. So like steps are tried as a group, with all
    other steps computed exactly, and the group is convicted if the output is still wrong.
    """
    everyone, steps, wrapped = set(emulator.nodes), dict[Node, _Step](), list[Fault]()

    def note_wrap(node: Node, _: list[np.ndarray], result: np.ndarray) -> None:
        wrapped.extend(filter(None, [_integer_wrap(node, result)]))

    if not measure(emulator.run(arrays, everyone, note_wrap)).passes:
        return wrapped[0] if wrapped else _wrong_when_exact(emulator)

    def note_step(node: Node, operands: list[np.ndarray], result: np.ndarray) -> None:
        step = _compare(node, operands, result, emulator.settings.format)
        if step and (node not in steps or step.error > steps[node].error):  # A loop runs a node many times.
            steps[node] = step

    emulator.run(arrays, watch=note_step)
    groups: dict[tuple[str, str], list[Node]] = collections.defaultdict(list)
    for node in sorted(steps, key=lambda node: -min(steps[node].error, _SUSPECT)):
        groups[_explain(node, steps[node], emulator.settings).cause, node.kind].append(node)
    trials = _TRIALS if any(map(doubles.is_large, steps)) else _TRIALS_IF_SMALL
    excess: dict[Node, float] = {}
    for group in list(groups.values())[:trials]:
        excess[group[0]] = measure(emulator.run(arrays, everyone - set(group))).excess
        if excess[group[0]] > 1:
            break
    if not excess:
        return _wrong_when_exact(emulator)
    guilty = max(excess, key=excess.__getitem__)
    return _explain(guilty, steps[guilty], emulator.settings)


def _integer_wrap(node: Node, result: np.ndarray) -> Fault | None:
    if not jnp.issubdtype(node.dtype, jnp.integer):
        return None
    outside = result[result != result.astype(node.dtype)]
    if not outside.size:
        return None
    what = f"{outside[0]:,} does not fit {np.dtype(node.dtype)}. Plain JAX wraps or clamps it, and SPU does not."
    return Fault("integer-wrap", node.path, node.kind, float(outside[0]), what, "Cast to a wider dtype first, or clip.")


def _wrong_when_exact(emulator: Emulator) -> Fault:
    # A fit that stands alone, as an activation's derivative does, has no exact form to be mended with.
    if fit := next((node for node in emulator.nodes if isinstance(node.kernel, Piecewise)), None):
        what = "A fit, such as the one for an activation's derivative, is too coarse for this output."
        remedy = "No policy changes it. Write the derivative out, or fit it to a smaller error: see mpc_approx.fit."
        return Fault("approximation", fit.path, fit.kind, None, what, remedy)
    what = (
        "The program differs from the function even when each step is computed in doubles. Either the function "
        "loses its digits in float32, or it needs infinity or NaN, or one of our rewrites changed its meaning."
    )
    return Fault("rewritten-differs", "", "", None, what, "Compare it in float64, and report it if it is stable there.")


def _compare(node: Node, operands: list[np.ndarray], result: np.ndarray, format: Format) -> _Step | None:
    """None for a step without error."""
    # A product that only an argmax reads is left at another scale.
    if not node.size or getattr(node.kernel, "order_only", False):
        return None
    got, expected = (np.asarray(y, np.float64) for y in (result, exact_results(node, operands, format)[node.result]))
    if isinstance(node.kernel, Matmul) and node.kernel.spans:  # It leaves out the blocks that a mask will hide.
        expected = np.where(got == 0, 0, expected)
    finite = np.where(np.isfinite(expected), expected, 0)
    typical = max(math.sqrt(np.mean(np.square(finite))), format.ulp)
    errors = np.nan_to_num(np.abs(got - expected) / np.maximum(np.abs(finite), typical), posinf=1)
    worst = np.unravel_index(errors.argmax(), errors.shape)
    if not errors[worst]:
        return None

    encoded = [np.asarray(Emulation(format, np).encode(x)) if x.dtype == np.float32 else x for x in operands]
    is_encoded = all(a is b for a, b in zip(encoded, operands, strict=True))
    attainable = expected if is_encoded else exact_results(node, encoded, format)[node.result]
    actual, meant = float(got[worst]), float(expected[worst])
    is_rounding = abs(actual - float(attainable[worst])) <= max(2 * format.ulp, abs(actual - meant) / 2)

    decisive = operands[-1] if node.op in ("div", "rem") else operands[0]
    is_elementwise = node.op in clear.ELEMENTWISE or decisive.shape == got.shape
    operand = np.broadcast_to(decisive, got.shape)[worst] if is_elementwise else np.abs(1.0 * decisive).max(initial=0)
    operand = operand * getattr(node.kernel, "stretch", 1)  # An activation's gain may have moved into the weights.
    return _Step(errors[worst], actual, meant, float(operand), is_rounding, range_of(node, operands, format))


def _explain(node: Node, step: _Step, settings: SpuSettings) -> Fault:
    """The remedy is the one to give if no other setting is found to help."""
    format, steps = settings.format, 2**settings.exp_squarings
    largest, limit = step.range

    def fault(cause: str, value: float, what: str, remedy: str) -> Fault:
        operation = (
            f"{node.op} in {node.kind}" if node.part_of and not node.kernel and node.op != node.kind else node.kind
        )
        what += f" It gave {step.got:.6g} instead of {step.expected:.6g}."
        return Fault(cause, node.path or scopes.layer_of(""), operation, float(value), what, remedy)

    if format.fraction_bits < MAX_SHIFT:
        what = f"Too few fraction bits: {format.fraction_bits} in FM{format.ring_bits} resolve only {format.ulp:.2g}."
        return fault("too-few-fraction-bits", step.expected, what, "Use a 64-bit ring with 18 fraction bits (FM64).")
    if node.op in ("exp", "expm1", "logistic") and abs(step.operand) > steps:
        what = f"Stock exp is (1 + x/{steps})^{steps}, which explodes below {-2 * steps}, and x is {step.operand:.4g}."
        if node.kind == "softmax":
            what += " Masked scores must be zeroed before the softmax sums them."
        return fault("exp-explodes", step.operand, what, "Clip the input of exp.")
    if node.op in ("rsqrt", "sqrt") and step.range.is_exceeded:
        what = f"Stock rsqrt holds below {limit:.0f}, and the variance or other input is {largest:.4g}."
        return fault("rsqrt-range", largest, what, _SCALE_DOWN)
    if step.range.is_exceeded:
        what = "A row's sum of squares" if isinstance(node.kernel, Normalize) else "A product"
        what += f" reaches {largest:.4g}, beyond the limit of 2^{math.log2(limit):.0f}, and overflows."
        return fault("product-overflow", largest, what, _SCALE_DOWN)
    if node.op in ("div", "rem") and abs(step.operand) >= 1 / format.ulp:
        what = f"Stock division holds for divisors below {1 / format.ulp:.0f}, and this one is {step.operand:.4g}."
        return fault("divisor-range", step.operand, what, "Scale the dividend and the divisor down.")
    if 0 < abs(factor := scaled(node)[1]) < 2**8 * format.ulp:
        what = (
            f"A mean over {1 / factor:,.0f} values, or a division by that, "
            f"multiplies by 1/n rounded to {format.fraction_bits} bits."
        )
        return fault("mean-rounding", 1 / factor, what, "Divide in two steps.")
    if abs(step.expected) > format.limit(1):
        what = f"A value of {step.expected:.4g} wraps round the ring, as the sum of two masks does."
        return fault(
            "ring-wrap", step.expected, what, f"{USE_OURS}; it bounds masks." if settings.baseline else _SCALE_DOWN
        )
    if step.is_rounding or node.kind in ("matmul", "mul", "conv_general_dilated"):
        what = f"The format resolves only {format.ulp:.2g}, and the output depends on finer digits of this step."
        return fault("resolution", step.expected, what, "Scale the values up before this step, and down after it.")
    what = f"The approximation is too coarse, or its input of {step.operand:.4g} is out of its range."
    if isinstance(node.kernel, Piecewise) or isinstance(getattr(node.kernel, "choice", None), Piecewise):
        return fault("approximation", step.operand, what, "Fit again with a wider domain or a smaller max_error.")
    remedy = "Scale its input, or fit the function to a smaller error on the range that you need: see mpc_approx.fit."
    return fault("approximation", step.operand, what, remedy)
