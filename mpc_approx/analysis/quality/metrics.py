"""How far one set of outputs is from another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

# Two tokens whose exact logits are this close may swap places through rounding alone.
NEAR_TIE = 0.1


@dataclass(frozen=True)
class Metrics:
    """Against exact float32. The first three are None unless the outputs are logits, and perplexity needs targets."""

    mean_kl: float | None
    top_agreement: float | None
    perplexity: float | None
    max_error: float
    # The largest error over the largest exact value, or over 1 if that is smaller.
    relative_error: float


def compare(
    exact: Sequence[np.ndarray],
    got: Sequence[np.ndarray],
    logits: bool,
    targets: np.ndarray | None = None,
    counted: np.ndarray | None = None,
) -> Metrics:
    """`counted` marks the rows of logits that matter. A target of −1 is left out of the perplexity."""
    if counted is not None:
        exact, got, targets = [exact[0][counted]], [got[0][counted]], None if targets is None else targets[counted]
    with np.errstate(all="ignore"):
        errors = [np.where(a == b, 0, np.abs(np.float32(1) * a - b)) for a, b in zip(exact, got, strict=True)]
    worst = [float(np.nan_to_num(each, nan=np.inf, posinf=np.inf).max(initial=0)) for each in errors]
    relative = max(
        error / np.abs(1.0 * a[np.isfinite(a)]).max(initial=1) for error, a in zip(worst, exact, strict=True)
    )
    if not logits:
        return Metrics(None, None, None, max(worst), float(relative))

    rows = [each[0].reshape(-1, each[0].shape[-1]) for each in (exact, got)]
    targets = np.full(len(rows[0]), -1) if targets is None else targets.ravel()
    divergence = surprise = 0.0
    for start in range(0, len(rows[0]), 64):  # In doubles, a few rows at a time.
        p, q = (special.log_softmax(np.nan_to_num(each[start : start + 64]).astype(np.float64), -1) for each in rows)
        wanted = targets[start : start + 64]
        divergence += np.sum(np.exp(p) * (p - q))
        surprise -= q[wanted >= 0, wanted[wanted >= 0]].sum()
    perplexity = float(np.exp(min(surprise / (targets >= 0).sum(), 700))) if (targets >= 0).any() else None
    kl = float(divergence / len(rows[0])) if not np.isnan(rows[1]).any() else np.inf
    return Metrics(kl, float(np.mean(rows[0].argmax(-1) == rows[1].argmax(-1))), perplexity, worst[0], float(relative))
