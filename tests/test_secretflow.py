"""Runs on the SecretFlow stack only, and always in a network namespace that has nothing but loopback."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import models_for_tests
import pytest

import mpc_approx

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("secretflow"), reason="needs the secretflow extra")
HERE = Path(__file__).parent


def isolated(script, *arguments):
    start = (
        "import os, sys, watch_parties; watch_parties.bring_up_loopback(); "
        "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    )
    sandbox = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    folders = f"{HERE}:{HERE.parent}:{HERE.parent / 'examples'}"
    environment = os.environ | {"PYTHONPATH": folders, "RAY_USAGE_STATS_ENABLED": "0"}
    done = subprocess.run(
        [*sandbox, sys.executable, "-c", start, script, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_example_in_float16(tiny_gpt2):
    out = isolated(
        HERE.parent / "examples/secretflow_gpt2.py",
        "--model",
        tiny_gpt2,
        "--prompt",
        "w1 w2",
        "--tokens",
        "3",
        "--dtype",
        "float16",
    )
    model = mpc_approx.load(tiny_gpt2)
    assert out.count("w1 w2 " + model.decode(models_for_tests.exact_greedy(model, "w1 w2", 3)[0])) == 1


@pytest.mark.parametrize("mode", ["three-processes", "ray"])
def test_context_manager_and_wrapper_reach_the_compiler(tiny_gpt2, mode):
    out = isolated(HERE / "in_secretflow.py", mode, tiny_gpt2)
    assert "context manager: right" in out
    assert "wrapper: right" in out
