import json

import flax.linen as nn
import jax
import models_for_tests
import numpy as np
import pytest
import transformers
from jax import lax

import mpc_approx
from mpc_approx.circuit.cost import Cost
from mpc_approx.circuit.settings import SpuSettings

IDS = np.arange(2, 14, dtype=np.int32)[None]


@pytest.fixture(scope="module")
def traffic():
    """What a function sends on three real parties, which let stock SPU's leaks pass."""
    with mpc_approx.Session(settings=SpuSettings(baseline=True)) as session:

        def measure(function, *arguments):
            before = session.cost
            session(function)(*arguments)
            return Cost(session.cost.bytes - before.bytes, session.cost.messages - before.messages)

        yield measure


def assert_close(estimate, cost):
    assert estimate.bytes == pytest.approx(cost.bytes, rel=0.05)
    assert estimate.messages == pytest.approx(cost.messages, rel=0.15)


def assert_estimates_hold(traffic, function, weights, x):
    result = mpc_approx.profile(function, jax.eval_shape(lambda: weights), x)
    shared, run = mpc_approx.prepare(function, weights, x)
    assert_close(result.baseline.total, traffic(function, weights, x))
    assert_close(result.patched.total, traffic(run, shared, x))
    return result


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_estimates_match_whole_runs(traffic, architecture):
    model, weights = models_for_tests.build(architecture, num_hidden_layers=1)
    result = assert_estimates_hold(traffic, lambda w, ids: model(ids, params=w).logits[:, -1].argmax(-1), weights, IDS)
    assert sum(usage.bytes for usage in result.patched.by_operation.values()) == pytest.approx(
        result.patched.total.bytes
    )
    assert result.patched.total.bytes < result.baseline.total.bytes / 2
    assert result.baseline.remaining
    assert not result.patched.remaining


class ResidualNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(8, (3, 3), 2, use_bias=False)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        x = nn.relu(x + nn.Conv(8, (3, 3), feature_group_count=8)(x))
        return nn.Dense(4)(nn.gelu(nn.avg_pool(x, (2, 2), (2, 2)).mean((1, 2))))


def test_convolutions_and_pooling(traffic):
    images = np.zeros((2, 16, 16, 3), np.float32)
    weights = jax.tree.map(
        lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(ResidualNetwork().init, jax.random.key(0), images)
    )
    assert_estimates_hold(traffic, ResidualNetwork().apply, weights, images)


def test_a_loop_and_a_ranking_of_which_only_later_results_are_read(traffic):
    def function(w, x):
        _, states = lax.scan(lambda h, row: (h + row, nn.gelu(h @ w)), x[0], x)
        return lax.top_k(states[-1], 3)[1]

    weights, x = np.ones((8, 8), np.float32), np.ones((50, 8), np.float32)
    estimate = mpc_approx.profile(function, weights, x, under="approximate").patched.total
    assert_close(estimate, traffic(mpc_approx.approximate()(function), weights, x))


def test_approximate_pays_for_what_prepare_does_in_the_clear(traffic):
    def function(w, x):
        return nn.gelu(x * nn.softmax(w))

    x = np.ones((4, 16), np.float32)
    prepared, wrapped = (mpc_approx.profile(function, x, x, under=each).patched for each in ("prepare", "approximate"))
    assert ("softmax" in prepared.by_operation, "softmax" in wrapped.by_operation) == (False, True)
    assert_close(wrapped.total, traffic(mpc_approx.approximate()(function), x, x))


def test_a_slow_network_trades_bytes_for_messages(cli, tiny_gpt2):
    local, wan = (
        json.loads(cli("profile", "--model", tiny_gpt2, "--length", 6, "--json", "--network", name)[1])
        for name in ("local", "wan")
    )
    assert wan["patched"]["total"]["messages"] < local["patched"]["total"]["messages"]
    assert wan["baseline"]["total"] == local["baseline"]["total"]


def test_measuring_by_layer(cli, tiny_gpt2, tmp_path):
    estimated, measured = (
        json.loads(cli("profile", "--model", tiny_gpt2, "--length", 6, "--json", *options)[1])
        for options in ([], ["--measure", "--html", tmp_path / "report.html"])
    )
    assert measured["measured"]
    for side in "baseline", "patched":
        block = measured[side]["by_layer"]["transformer/h/0"]
        assert block["bytes"] == pytest.approx(estimated[side]["by_layer"]["transformer/h/0"]["bytes"], rel=0.05)
        assert block["seconds"] > 0
    assert "all three parties" in (tmp_path / "report.html").read_text()


def test_a_7b_configuration_needs_no_weights(cli, tmp_path):
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    patched = json.loads(cli("profile", "--model", tmp_path, "--json")[1])["patched"]
    assert patched["replaced"] == {"embed": 1, "rms_norm": 65, "softmax": 32, "silu": 32, "argmax": 1}
    assert 6.7e9 * 48 < patched["peak_memory_bytes"] < 6.8e9 * 56
    assert patched["total"]["seconds"] < patched["lan_seconds"] < patched["wan_seconds"]
