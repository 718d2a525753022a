"""A sample of the random programs, and tests of the rule that judges them. `benchmarks/proof.py` is the long run."""

import collections
import dataclasses

import numpy as np
import pytest
import random_programs
from random_programs import FAILURES, Program, Step, outcome


def program_of(*names, magnitude=1.0, ending="identity"):
    steps = tuple(Step(name, "plain", i) for i, name in enumerate(names))
    return Program(0, "prepare", (3, 8), magnitude, steps, ending)


def assert_none_wrong(seeds):
    """The emulator's rounding is seeded, so nothing here is left to chance."""
    outcomes = {str(program): outcome(program) for program in map(Program.random, seeds)}
    assert {name: each for name, each in outcomes.items() if each.verdict in FAILURES} == {}
    # Neither refusing nor excusing may be the way to pass.
    counts = collections.Counter(each.verdict for each in outcomes.values())
    assert counts["right"] >= 0.7 * len(seeds)
    assert not counts["refused"]


def test_random_programs_in_emulation():
    assert_none_wrong(range(30))


@pytest.mark.slow
def test_more_random_programs_in_emulation():
    assert_none_wrong(range(30, 230))


@pytest.mark.parametrize("under", ["prepare", "approximate"])
def test_a_program_on_spu(spu, under):
    """Its values are near 1 and it ranks nothing, so SPU's rounding stays a thousand times below the threshold."""
    program = dataclasses.replace(program_of("embed", "layer_norm_by_hand", "masked_softmax", "soft_sign"), under=under)
    assert outcome(program, random_programs.on_spu(spu)).verdict == "right"
    assert random_programs.passes_check(program)


def spoilt(change):
    return lambda _, function, weights, inputs: [change(np.asarray(function(weights, inputs)))]


@pytest.mark.parametrize(
    ("program", "change", "verdict"),
    [
        (program_of("gelu"), lambda y: y, "right"),
        (program_of("gelu"), lambda y: y * 1.05, "wrong"),
        (program_of("gelu", magnitude=1e5), lambda y: y * 1.05, "wrong"),  # Its x³ is no excuse.
        (program_of("gelu", magnitude=1e-2), lambda y: y + 2e-3, "stated error"),
        (program_of("gelu", magnitude=1e-2), lambda y: y + 5e-2, "wrong"),
        (program_of("masked_softmax"), lambda y: y[::-1], "wrong"),  # Nor is a mask.
        (program_of("square", magnitude=1e5), lambda y: 0 * y, "too large"),
        (program_of("square", magnitude=1e3), lambda y: 0 * y, "wrong"),
        (program_of("cube", "sign", magnitude=1e-3), lambda y: 0 * y, "resolution"),
        (program_of("cube", "sign", magnitude=30), lambda y: 0 * y, "wrong"),
    ],
)
def test_only_what_the_ring_cannot_hold_is_excused(program, change, verdict):
    assert outcome(program, spoilt(change)).verdict == verdict


def test_shrinking_keeps_the_step_at_fault():
    def run(program, function, weights, inputs):
        is_faulty = any(step.name == "relu" for step in program.steps)
        return [np.asarray(function(weights, inputs)) + (10 if is_faulty else 0)]

    shrunk = random_programs.shrunk(program_of("centre", "relu", "cumsum"), run)
    assert [step.name for step in shrunk.steps] == ["relu"]
