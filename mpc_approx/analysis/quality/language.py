"""`check` for a hub model: logits on a text, and the continuations of prompts side by side."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpc_approx.analysis.quality.checking import MAX_KL, Check, Criteria, Text, run_check, stage_runs
from mpc_approx.analysis.quality.faults import Fault
from mpc_approx.analysis.quality.metrics import NEAR_TIE
from mpc_approx.analysis.quality.stages import Run, Stages
from mpc_approx.circuit.format import Format
from mpc_approx.errors import UsageError
from mpc_approx.models import Model
from mpc_approx.policy.recipes import as_recipe
from mpc_approx.policy.rules import Policy

DEFAULT_PROMPTS = ("I enjoy walking with my cute dog", "The history of cryptography begins with")
# The logits of every position are kept in doubles, for several stages.
MAX_LOGITS = 2**28


def check_model(
    model: Model,
    prompts: Sequence[str] = (),
    text: str | None = None,
    *,
    tokens: int = 10,
    length: int = 128,
    rows: int = 2,
    policy: Policy | str | None = None,
    spu: bool = False,
    half: Sequence[str] = ("float16",),
    half_blocks: Sequence[str] = ("*",),
    max_kl: float = MAX_KL,
    ring_bits: int = 64,
    fraction_bits: int = 0,
) -> Check:
    """With `text`, compares logits on it. Otherwise continues the prompts, and compares along the exact texts."""
    recipe = as_recipe(policy, Format(ring_bits, fraction_bits))
    if text is not None and prompts:
        raise UsageError("Give prompts or a text, not both.")
    prompts = prompts or DEFAULT_PROMPTS
    starts, continues = [], model.generates and text is None
    if not model.reads_text:
        inputs: list[Any] = [
            np.random.default_rng(0)
            .uniform(-1, 1, (1, model.config.num_channels, *[model.config.image_size] * 2))
            .astype(np.float32)
        ]
    elif text is not None:
        inputs = [model.encode_rows(text, length, rows)]
        inputs += [np.ones_like(inputs[0])]
    else:
        encoded = [model.encode(prompt) for prompt in prompts]
        room = tokens * (continues and not model.config.is_encoder_decoder)
        width = max(map(len, encoded)) + room
        model.require_length(width if tokens > 0 else 0, len(encoded))
        inputs = [
            np.array([np.pad(fill(row), (0, width - len(row))) for row in encoded]) for fill in (np.array, np.ones_like)
        ]
        starts = [len(row) for row in encoded]
    if model.config.is_encoder_decoder:
        written = np.zeros((len(inputs[0]), tokens + 1), np.int32) if continues else np.roll(inputs[0], 1, 1)
        written[:, 0], starts = model.config.decoder_start_token_id, [1] * len(written)
        inputs.append(written)
    if model.reads_text and inputs[0].size * model.config.vocab_size > MAX_LOGITS:
        raise UsageError(
            f"A check takes up to {MAX_LOGITS // model.config.vocab_size} tokens for this model. "
            "Use fewer or shorter texts."
        )
    causal = model.generates and not model.config.is_encoder_decoder
    inputs = inputs[:1] if causal else inputs  # Padding on the right never reaches a causal model's earlier tokens.

    def forward(weights: Any, first: Any, mask: Any = None, decoder_ids: Any = None) -> Any:
        return model.logits(weights, first, decoder_ids, mask)

    stages = Stages(forward, model.weights, tuple(inputs), recipe, ())
    with contextlib.ExitStack() as stack:
        runs = stage_runs(stages, half, half_blocks, spu, stack)
        targets = counted = None
        if continues:
            inputs[-1] = _continue(runs["exact"], inputs, starts, tokens)
            counted = np.arange(inputs[-1].shape[1]) < np.add(starts, tokens - 1)[:, None]
        if model.generates:
            targets = np.pad(inputs[-1][:, 1:], ((0, 0), (0, 1)), constant_values=-1)
        result = run_check(stages, runs, model.weights, tuple(inputs), Criteria(True, targets, counted, max_kl))
        if not continues:
            return result
        logits = runs["exact"](inputs)[0]
        continued = {
            name: inputs[-1] if name == "exact" else _continue(run, inputs, starts, tokens)
            for name, run in runs.items()
        }
    texts = [
        _compare(
            model,
            name,
            prompt,
            inputs[-1][row, start : start + tokens],
            ids[row, start : start + tokens],
            logits[row, start - 1 :],
        )
        for row, (prompt, start) in enumerate(zip(prompts, starts, strict=True))
        for name, ids in continued.items()
    ]
    faults = list(result.faults)
    for wrong in [each for each in texts if each.stage == list(runs)[-1] and each.verdict == "fault"][: not faults]:
        what = (
            f"New token {wrong.first_difference} differs from the exact one by a margin of {wrong.margin:.2f}, "
            "which is no near-tie."
        )
        faults.append(Fault("approximation", "", "", wrong.margin, what, 'Choose the preset "precise".'))
    return dataclasses.replace(result, ok=not faults, faults=faults, texts=texts)


def _continue(run: Run, inputs: list[Any], starts: list[int], tokens: int) -> np.ndarray:
    """Greedy continuations by Jacobi iteration: replace all guessed tokens by the model's choices until none changes.

    A stage that agrees with the guess, which is the exact text, takes one pass. Each pass settles a token at least.
    """
    ids, places = inputs[-1].copy(), np.arange(inputs[-1].shape[1])
    settled, ends = np.array(starts)[:, None], np.add(starts, tokens)[:, None]
    while (settled < ends).any():
        chosen = np.roll(run([*inputs[:-1], ids])[0].argmax(-1), 1, 1)
        changed = (places >= settled) & (places < ends) & (chosen != ids)
        ids[changed] = chosen[changed]
        settled = np.where(changed.any(1), changed.argmax(1) + 1, ends[:, 0])[:, None]
    return ids


def _compare(model: Model, stage: str, prompt: str, exact: np.ndarray, got: np.ndarray, logits: np.ndarray) -> Text:
    text = model.continuation(prompt, got)
    if np.array_equal(exact, got):
        return Text(stage, prompt, text)
    first = int(np.argmax(exact != got))
    margin = float(logits[first, exact[first]] - logits[first, got[first]])
    return Text(stage, prompt, text, first + 1, margin, "near-tie" if margin < NEAR_TIE else "fault")
