"""`check` for a hub model: its output on a text or a sample, and the continuations of prompts side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from mpc_approx.analysis.quality.checking import Check, ExtraStages, Text, examine_widening
from mpc_approx.analysis.quality.faults import Fault
from mpc_approx.analysis.quality.measures import MAX_KL, NEAR_TIE, Criteria
from mpc_approx.analysis.quality.stages import Run, Subject
from mpc_approx.circuit.format import Format
from mpc_approx.compiler.program import Under
from mpc_approx.errors import UsageError
from mpc_approx.models import Model
from mpc_approx.policy.recipes import as_recipe
from mpc_approx.policy.rules import Policy

DEFAULT_PROMPTS = ("I enjoy walking with my cute dog", "The history of cryptography begins with")
# The logits of every position are kept in doubles, for several stages.
MAX_LOGITS = 2**28

Inputs = dict[str, np.ndarray]


def check_model(
    model: Model,
    prompts: Sequence[str] = (),
    text: str | None = None,
    *,
    tokens: int = 10,
    length: int = 128,
    rows: int = 2,
    policy: Policy | str | None = None,
    under: Under = "prepare",
    spu: bool = False,
    half: Sequence[str] = ("float16",),
    half_blocks: Sequence[str] = ("*",),
    max_kl: float = MAX_KL,
    max_error: float | None = None,
    ring_bits: int = 64,
    fraction_bits: int = 0,
) -> Check:
    """Compares with the PyTorch model if that can be had, so that faults of loading show too.

    A model that generates continues the prompts, and is compared along the exact texts, unless a `text` is given.
    A model of images or audio is given a made-up sample.
    """
    if text is not None and prompts:
        raise UsageError("Give prompts or a text, not both.")
    prompts = prompts or DEFAULT_PROMPTS
    starts: list[int] = []
    if not model.reads_text:
        inputs = model.example_inputs()
    elif text is not None:
        inputs = model.text_inputs(model.encode_rows(text, length, rows))
    elif model.generates:
        inputs, starts = model.continuation_inputs(prompts, tokens)
    else:
        inputs = model.text_inputs(map(model.encode, prompts))
    if model.reads_text and inputs[model.written].size * model.vocab_size > MAX_LOGITS:
        most = MAX_LOGITS // model.vocab_size
        raise UsageError(f"A check takes up to {most} tokens for this model. Use fewer or shorter texts.")

    criteria = Criteria(model.gives_logits, max_kl=max_kl, max_error=max_error, kind="embedding")
    recipe = as_recipe(policy, Format(ring_bits, fraction_bits))
    subject = Subject(model.forward, model.weights, (inputs,), (), under, recipe)
    writer = _Writer(model, prompts, starts, tokens)
    if starts:
        inputs = writer.continued(lambda given: [np.asarray(model.forward(model.weights, *given))], inputs)
        subject = dataclasses.replace(subject, inputs=(inputs,))
        criteria = dataclasses.replace(criteria, counted=writer.scored(inputs))
    if model.generates:
        targets = np.pad(inputs[model.written][:, 1:], ((0, 0), (0, 1)), constant_values=-1)
        criteria = dataclasses.replace(criteria, targets=targets)

    with examine_widening(subject, ExtraStages(spu, half, half_blocks)) as examination:
        result = examination.result(criteria, model.reference(inputs), "the PyTorch model")
        runs = {name: run for name, run in examination.runs.items() if name in result.stages}
        return writer.with_texts(result, runs, inputs) if starts and runs else result


@dataclasses.dataclass(frozen=True)
class _Writer:
    """Continues each prompt by `tokens` tokens, from its place in `starts`."""

    model: Model
    prompts: Sequence[str]
    starts: list[int]
    tokens: int

    def scored(self, inputs: Inputs) -> np.ndarray:
        """The positions whose next token belongs to a prompt or its continuation."""
        return np.arange(inputs[self.model.written].shape[1]) < np.add(self.starts, self.tokens - 1)[:, None]

    def continued(self, run: Run, inputs: Inputs) -> Inputs:
        """Greedy texts by Jacobi iteration: replace all guessed tokens by the model's choices until none changes.

        A stage that agrees with the guess, which is the exact text, takes one pass. Each pass settles a token at least.
        """
        ids = inputs[self.model.written].copy()
        inputs, places = inputs | {self.model.written: ids}, np.arange(ids.shape[1])
        settled, ends = np.array(self.starts)[:, None], np.add(self.starts, self.tokens)[:, None]
        while (settled < ends).any():
            chosen = np.roll(run((inputs,))[0].argmax(-1), 1, 1)
            changed = (places >= settled) & (places < ends) & (chosen != ids)
            ids[changed] = chosen[changed]
            settled = np.where(changed.any(1), changed.argmax(1) + 1, ends[:, 0])[:, None]
        return inputs

    def with_texts(self, result: Check, runs: dict[str, Run], exact: Inputs) -> Check:
        """Adds each stage's texts. If the last stage's departs at no near-tie, the check fails."""
        model = self.model
        logits = np.asarray(model.forward(model.weights, exact))
        written = {"exact": exact[model.written]}
        written |= {name: self.continued(run, exact)[model.written] for name, run in runs.items()}
        texts = []
        for row, (prompt, start) in enumerate(zip(self.prompts, self.starts, strict=True)):
            new = slice(start, start + self.tokens)
            for name, ids in written.items():
                texts.append(
                    compare_texts(
                        model, name, prompt, written["exact"][row, new], ids[row, new], logits[row, start - 1 :]
                    )
                )

        wrong = [each for each in texts if each.stage == list(runs)[-1] and each.verdict == "fault"]
        if wrong and not result.faults:
            first = wrong[0]
            what = (
                f"New token {first.first_difference} differs from the exact one by a margin of {first.margin:.2f}, "
                "which is no near-tie."
            )
            remedy = (
                "Use a 128-bit ring (ring_bits=128)."
                if result.recipe.startswith("precise")
                else 'Use the preset "precise".'
            )
            result = dataclasses.replace(
                result, ok=False, faults=[Fault("approximation", "", "", first.margin, what, remedy)]
            )
        return dataclasses.replace(result, texts=texts)


def compare_texts(
    model: Model, stage: str, prompt: str, exact: np.ndarray, got: np.ndarray, logits: np.ndarray
) -> Text:
    """`logits` has the exact model's row for each new token."""
    text = model.continuation(prompt, got)
    if np.array_equal(exact, got):
        return Text(stage, prompt, text)
    first = int(np.argmax(exact != got))
    margin = float(logits[first, exact[first]] - logits[first, got[first]])
    return Text(stage, prompt, text, first + 1, margin, "near-tie" if margin < NEAR_TIE else "fault")
