import os

# Before SPU loads: with few cores, its spinning matrix threads would stall every product.
os.environ.setdefault("OMP_THREAD_LIMIT", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The tests' arrays are tiny, so plain JAX spends its time compiling. This does not reach SPU's compiler.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import hypothesis
import numpy as np
import pytest

import mpc_approx
from mpc_approx.cost import Cost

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
def cli(capsys):
    """Runs the command in this process, and returns its status, output and errors."""
    from mpc_approx.cli import main

    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())
