"""A function's weights, shared once for inputs of any shape."""

import concurrent.futures
import contextlib
import functools
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mpc_approx import Session, UsageError, from_torch, party
from mpc_approx.circuit.cost import NETWORKS
from mpc_approx.inference import own_function
from mpc_approx.inference.own_function import SharedFunction
from mpc_approx.inference.shared import SharedWeights
from mpc_approx.runtime.cluster import ROLES, Cluster
from mpc_approx.support.arrays import shapes_of

WEIGHTS = {"kernel": np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3), "bias": np.float32([1, 2, 3])}


def forward(weights, inputs):
    return jnp.tanh(inputs["x"] @ weights["kernel"] + weights["bias"])


def assert_right(private, rows):
    inputs = {"x": np.random.default_rng(rows).normal(size=(rows, 4)).astype(np.float32)}
    np.testing.assert_allclose(private(inputs), forward(WEIGHTS, inputs), atol=0.02)


def test_weights_are_shared_once_for_all_shapes(spu):
    shared = SharedWeights(WEIGHTS, lambda: WEIGHTS, session=spu.session)
    one, two, again = (shared.executable("forward", forward, {"x": np.zeros((rows, 4))}) for rows in (1, 2, 1))
    assert one is again
    assert one.program is not two.program
    assert one.weights == two.weights


def test_functions_keep_apart_the_arrays_that_they_close_over(spu):
    shared, x = SharedWeights(WEIGHTS, lambda: WEIGHTS, session=spu.session), np.ones(3, np.float32)
    for key, own in enumerate(np.float32([[1, 2, 3], [-1, -2, -3]])):

        def function(weights, x, own=own):
            return jnp.tanh(x * own + weights["bias"])

        np.testing.assert_allclose(shared.run(key, function, x), function(WEIGHTS, x), atol=0.02)


def test_a_cluster_outlives_every_bad_call(cluster):
    file = Cluster.load(cluster(tls=False, silence_seconds=30))

    def client(private):
        assert_right(private, 1)
        for bad, message in [
            ({"x": np.full((1, 4), np.nan)}, "NaN"),
            ({"x": np.ones((1, 5))}, "dot_general"),
            ({"y": np.ones((1, 4))}, "KeyError"),
            ({"x": np.ones((30, 4))}, "The helper refused"),
            ({"x": np.ones((0, 4))}, "empty"),
            ({"x": "text"}, "Pass arrays"),
            (functools.reduce(lambda tree, _: [tree], range(9), 1.0), "nested"),
        ]:
            with pytest.raises(UsageError, match=message):
                private(bad)
        with pytest.raises(UsageError, match="kind of request"), private.request("other", own_function._Call({})):
            pass
        assert_right(private, 2)

    def take_part(role):
        weights, limit = WEIGHTS if role == "owner" else shapes_of(WEIGHTS), 100 if role == "helper" else 1000
        with (
            Session(cluster=file, role=role) as session,
            SharedFunction(forward, weights, session=session, max_elements=limit) as private,
        ):
            private.agree_on_setup()
            return client(private) if role == "client" else private.serve()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        futures = {role: pool.submit(take_part, role) for role in ROLES}
    futures["client"].result()
    assert futures["owner"].result() == futures["helper"].result() == 2


@pytest.mark.parametrize("wide", [None, *(pytest.param(each, marks=pytest.mark.slow) for each in (False, "if needed"))])
def test_large_weights_get_wide_circuits_only_where_that_may_be_known(spu, cluster, random, wide):
    weights, x = (random.normal(size=shape).astype(np.float32) for shape in ((8, 256), (1, 8)))
    weights *= 3000

    def layer(weights, x):
        return jax.nn.gelu(nn.LayerNorm(use_bias=False, use_scale=False).apply({}, x) @ weights)

    with contextlib.ExitStack() as stack:
        if wide is None:
            private = SharedFunction(layer, weights, session=spu.session)
        else:
            file = cluster(tls=False, silence_seconds=30, wide=wide)
            pool, reports = stack.enter_context(concurrent.futures.ThreadPoolExecutor(2)), []
            for role in "owner", "helper":
                pool.submit(party.serve_function, file, role, layer, weights, once=True, report=reports.append)
            private = stack.enter_context(party.join_function(file, "client", layer, weights))
        if wide is False:
            with pytest.raises(UsageError, match="The owner refused"):
                private(x)
        else:
            np.testing.assert_allclose(private(x), layer(weights, x), atol=100)  # Of outputs up to 30,000.
            assert private.policy.wide
    if wide is False:
        assert sum("wide = true" in report for report in reports) == 1


def test_the_owner_needs_values():
    with pytest.raises(UsageError, match="only shapes"):
        SharedFunction(lambda weights, x: jnp.tanh(x), shapes_of(WEIGHTS))


@pytest.mark.slow
def test_the_example_on_three_hosts(cluster, tmp_path, random):
    weights = {"first": random.normal(size=(8, 16)), "second": random.normal(size=(16, 3))}
    inputs = random.normal(size=(20, 8))
    logits = np.asarray(jax.nn.gelu(inputs @ weights["first"]) @ weights["second"])
    is_clear = np.diff(np.sort(logits)[:, -2:])[:, 0] > 1
    file, example = cluster(model="", silence_seconds=30), Path(__file__).parents[1] / "examples/three_hosts.py"
    for role in ROLES:
        (tmp_path / role).mkdir()
    np.savez(tmp_path / "owner/weights.npz", **weights)

    def start(role):
        command = [sys.executable, example, role, file, tmp_path / f"{role}.key"]
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path / role, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        start("owner")
        start("helper")
        for rows in slice(3), slice(3, None):  # Two clients, one after the other.
            np.save(tmp_path / "client/inputs.npy", inputs[is_clear][rows])
            assert start("client").communicate(timeout=300)[0].strip() == str(logits[is_clear][rows].argmax(-1))


@pytest.mark.slow
def test_a_pytorch_module_whose_weights_only_the_owner_has(cluster):
    torch = pytest.importorskip("torch")
    file, x = cluster(tls=False, silence_seconds=30, network="wan"), torch.linspace(-1, 1, 8).reshape(2, 4)

    def build():
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2)).eval()

    module = build()
    with torch.device("meta"):
        empty = build()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for role, held in ("owner", module), ("helper", empty):
            pool.submit(party.serve_function, file, role, *from_torch(held), once=True)
        with party.join_function(file, "client", *from_torch(empty)) as private:
            assert private.policy.network == NETWORKS["wan"]
            result = private(x)
    np.testing.assert_allclose(result, module(x).detach(), atol=0.02)
