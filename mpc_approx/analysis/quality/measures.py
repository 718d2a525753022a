"""How far outputs are from their reference, each by a measure that fits its kind."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special

from mpc_approx.circuit.format import Format
from mpc_approx.errors import UsageError, require_choice

MAX_KL = 1e-3
MAX_RELATIVE_ERROR = 0.02
# An embedding this far from its reference has a cosine of 0.999 with it.
MAX_EMBEDDING_ERROR = 0.045
# Two tokens whose exact logits are this close may swap places through rounding alone.
NEAR_TIE = 0.1
# An error of a few steps of the default format counts as none. A coarser format earns no more.
ROUNDING = 4 * Format().ulp

# What a caller may say that its floats are.
KINDS = ("values", "embedding")
_NARROWEST_EMBEDDING = 64
# SPU has no infinity. An entry that the reference masks must come out at least this far down.
_MASKED = -(2.0**20)
_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Judgement:
    """One output's distance from its reference, and the largest that passes."""

    output: str
    kind: str
    measure: str
    value: float
    threshold: float

    @property
    def passes(self) -> bool:
        return self.value <= self.threshold


@dataclass(frozen=True)
class Metrics:
    """A stage against the reference. The first three are None but for logits, and perplexity needs targets."""

    mean_kl: float | None
    top_agreement: float | None
    perplexity: float | None
    max_error: float
    # The largest error over the largest exact value, or over 1 if that is smaller.
    relative_error: float
    judgements: list[Judgement] = field(default_factory=list)

    @property
    def passes(self) -> bool:
        return all(each.passes for each in self.judgements)

    @property
    def excess(self) -> float:
        """How many times its threshold the worst output is off."""
        return max((each.value / (each.threshold or 1e-9) for each in self.judgements), default=0)


@dataclass(frozen=True)
class Criteria:
    """How outputs are judged. See `check` for the fields; `counted` marks the rows of the first output that matter."""

    logits: bool = False
    targets: np.ndarray | None = None
    counted: np.ndarray | None = None
    max_kl: float = MAX_KL
    max_error: float | None = None
    kind: str | None = None

    def __post_init__(self) -> None:
        if not (self.max_kl >= 0 and (self.max_error is None or self.max_error >= 0)):
            raise UsageError("Thresholds must be numbers from 0 up.")
        if self.kind is not None:
            require_choice("kind of output", self.kind, KINDS)

    def measure(self, exact: Sequence[np.ndarray], got: Sequence[np.ndarray], names: Sequence[str] = ()) -> Metrics:
        exact, got, targets = list(map(_as_reals, exact)), list(map(_as_reals, got)), self.targets
        names = names or [f"output {i}" for i in range(len(exact))]
        if self.logits and not (exact and _is_float(exact[0]) and exact[0].size):
            raise UsageError("The first output holds no floats, so it cannot be judged as logits. Leave `logits` out.")
        if targets is not None and (targets.shape != exact[0].shape[:-1] or targets.max() >= exact[0].shape[-1]):
            raise UsageError(f"The targets must have the shape {exact[0].shape[:-1]}, and index the logits' last axis.")
        if self.counted is not None:
            exact[0], got[0] = exact[0][self.counted], got[0][self.counted]
            targets = None if targets is None else targets[self.counted]

        judgements, largest, relative, divergence = [], 0.0, 0.0, _Divergence()
        for i, (name, a, b) in enumerate(zip(names, exact, got, strict=True)):
            error = errors(a, b)
            worst = float(error.max(initial=0))
            largest, relative = max(largest, worst), max(relative, worst / float(_magnitudes(a).max(initial=1)))
            if not (self.logits and i == 0):
                judgements.append(self.judge(name, a, error))
            elif a.ndim and a.shape[-1] > 1:
                divergence = _divergence(a, b, targets)
                judgements.append(
                    Judgement(name, "distribution", "mean KL divergence", divergence.mean_kl or 0, self.max_kl)
                )
            else:
                # At even odds, an error e in one logit gives a divergence of e²/8.
                judgements.append(Judgement(name, "single score", "largest error", worst, math.sqrt(8 * self.max_kl)))
        return Metrics(*divergence, largest, relative, judgements)

    def judge(self, name: str, exact: np.ndarray, error: np.ndarray) -> Judgement:
        """For an output that is not logits, from the error of each entry."""
        if not _is_float(exact):
            return Judgement(name, "integers", "entries that differ", float(np.count_nonzero(error)), 0)
        sizes, error = np.atleast_1d(_magnitudes(exact), np.maximum(error - ROUNDING, 0))
        is_wide = exact.ndim > 1 and exact.shape[-1] >= _NARROWEST_EMBEDDING
        default = MAX_RELATIVE_ERROR
        if self.kind is None and _is_distribution(exact):
            kind, measure, values = "distribution", "total variation", error.sum(-1) / 2
        elif self.kind == "embedding" or (self.kind is None and is_wide):
            # The length alone would hide one wrong entry among many, so an entry may be off by twice as much at most.
            by_length = _ratio(np.linalg.norm(error, axis=-1), np.linalg.norm(sizes, axis=-1))
            by_entry = _ratio(error.max(-1, initial=0), 2 * sizes.max(-1, initial=0))
            kind, measure, values = "embedding", "distance over length", np.maximum(by_length, by_entry)
            default = MAX_EMBEDDING_ERROR
        else:
            kind, measure, values = "values", "relative error", _ratio(error, np.maximum(sizes, _typical(sizes)))
        threshold = default if self.max_error is None else self.max_error
        return Judgement(name, kind, measure, float(np.max(values, initial=0)), threshold)


def errors(exact: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Each entry's distance from its reference: 0 where both are masked, and infinite where either is NaN."""
    dtype = np.float32 if _is_float(exact) else np.float64
    exact = np.asarray(exact, dtype)
    with np.errstate(all="ignore"):
        got = np.asarray(got, dtype)
        agree = (exact == got) | (_is_mask(exact) & (got <= _MASKED))
        return np.where(agree, 0, np.nan_to_num(np.abs(exact - got), nan=np.inf, posinf=np.inf))


def _as_reals(x: np.ndarray) -> np.ndarray:
    return np.stack([x.real, x.imag]) if np.iscomplexobj(x) else x


def _is_float(x: np.ndarray) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _is_mask(exact: np.ndarray) -> np.ndarray:
    return exact <= -Format().limit(1)


def _magnitudes(exact: np.ndarray) -> np.ndarray:
    exact = np.asarray(exact, np.float32)
    return np.where(np.isfinite(exact) & ~_is_mask(exact), np.abs(exact), 0)


def _is_distribution(exact: np.ndarray) -> bool:
    if not (exact.ndim and exact.size and exact.shape[-1] > 1):
        return False
    return bool(np.all(exact >= 0) and np.all(np.abs(exact.sum(-1, dtype=np.float64) - 1) < 1e-4))


def _typical(sizes: np.ndarray) -> float:
    """The size against which entries near zero are judged. Large entries must not excuse errors in ordinary ones."""
    visible = sizes[sizes > ROUNDING].astype(np.float64)
    if not visible.size:
        return ROUNDING
    return min(math.sqrt(np.mean(visible**2)), max(float(np.quantile(visible, 0.25, method="lower")), 1))


def _ratio(error: np.ndarray, size: np.ndarray) -> np.ndarray:
    return error / np.maximum(size, ROUNDING)


class _Divergence(NamedTuple):
    mean_kl: float | None = None
    top_agreement: float | None = None
    perplexity: float | None = None


def _divergence(exact: np.ndarray, got: np.ndarray, targets: np.ndarray | None) -> _Divergence:
    """A target of −1 is left out of the perplexity."""
    exact, got = (each.reshape(-1, each.shape[-1]) for each in (exact, got))
    targets = np.full(len(exact), -1) if targets is None else targets.ravel()
    total = surprise = 0.0
    for start in range(0, len(exact), _ROWS_AT_ONCE):  # In doubles, a few rows at a time.
        rows = slice(start, start + _ROWS_AT_ONCE)
        p, q = (special.log_softmax(np.nan_to_num(each[rows]).astype(np.float64), -1) for each in (exact, got))
        scored = targets[rows] >= 0
        total += np.sum(np.exp(p) * (p - q))
        surprise -= q[scored, targets[rows][scored]].sum()
    count = np.count_nonzero(targets >= 0)
    return _Divergence(
        math.inf if np.isnan(exact).any() or np.isnan(got).any() else float(total / len(exact)),
        float(np.mean(exact.argmax(-1) == got.argmax(-1))),
        math.exp(min(surprise / count, 700)) if count else None,
    )
