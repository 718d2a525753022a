import atexit
import os
import shutil
import tempfile

# Before SPU loads: with few cores, its spinning matrix threads would stall every product.
os.environ.setdefault("OMP_THREAD_LIMIT", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
if "MPC_APPROX_CACHE" not in os.environ:  # The tests leave the user's own cache of compiled programs alone.
    os.environ["MPC_APPROX_CACHE"] = tempfile.mkdtemp(prefix="mpc-approx-tests-")
    atexit.register(shutil.rmtree, os.environ["MPC_APPROX_CACHE"], ignore_errors=True)

import json

import hypothesis
import numpy as np
import pytest

import mpc_approx
from mpc_approx import party
from mpc_approx.circuit.cost import Cost
from mpc_approx.runtime import certificates
from mpc_approx.runtime.cluster import ROLES

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
hypothesis.settings.load_profile("quick")


class Spu:
    """Three real parties. Calling it runs a function on secret arguments, and leaves the traffic in `cost`."""

    def __init__(self, *args):
        self.args, self.session = args, mpc_approx.Session(*args)

    def __call__(self, function, *arguments):
        if not self.session.abort.alive:  # A test made SPU fail, on purpose or not.
            self.session = mpc_approx.Session(*self.args)
        before = self.session.cost
        result = self.session(function)(*arguments)
        self.cost = Cost(self.session.cost.bytes - before.bytes, self.session.cost.messages - before.messages)
        return result


@pytest.fixture(scope="session")
def spu():
    parties = Spu()
    yield parties
    parties.session.close()


@pytest.fixture
def other_spu():
    made = []
    yield lambda *args: made.append(Spu(*args)) or made[-1]
    for parties in made:
        parties.session.close()


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    import models_for_tests

    return models_for_tests.save(tmp_path_factory.mktemp("gpt2"), num_hidden_layers=1)


@pytest.fixture
def cluster(tmp_path, tiny_gpt2):
    """Writes a cluster file whose model folder has no weights."""
    shutil.copytree(tiny_gpt2, tmp_path / "public", ignore=shutil.ignore_patterns("*.msgpack"))
    addresses = party.loopback_addresses()
    for role in ROLES:
        certificates.create(role, tmp_path)

    def write(name="cluster.toml", tls=True, **settings):
        settings = (
            {"model": "public", "silence_seconds": 5}
            | {f"{role}.address": each for role, each in zip(ROLES, addresses, strict=True)}
            | settings
        )
        settings = {f"{role}.certificate": f"{role}.crt" for role in ROLES if tls} | settings
        (tmp_path / name).write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
        return tmp_path / name

    return write


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and returns its status, output and errors."""
    from mpc_approx.cli import main

    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())
