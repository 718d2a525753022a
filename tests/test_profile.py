import json

import jax
import models_for_tests
import numpy as np
import pytest
import transformers

import mpc_approx

IDS = np.arange(2, 14, dtype=np.int32)[None]


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_estimates_match_whole_runs(spu, architecture):
    model, weights = models_for_tests.build(architecture, num_hidden_layers=1)

    def forward(weights, ids):
        return model(ids, params=weights).logits[:, -1].argmax(-1)

    result = mpc_approx.profile(forward, jax.eval_shape(lambda: weights), IDS)
    shared, run = mpc_approx.prepare(forward, weights, IDS)
    for side, function, given in (result.baseline, forward, weights), (result.patched, run, shared):
        spu(function, given, IDS)
        assert side.total.bytes == pytest.approx(spu.cost.bytes, rel=0.05)
        assert side.total.messages == pytest.approx(spu.cost.messages, rel=0.15)
        assert sum(usage.bytes for usage in side.by_operation.values()) == pytest.approx(side.total.bytes)
    assert result.patched.total.bytes < result.baseline.total.bytes / 2
    assert result.baseline.remaining
    assert not result.patched.remaining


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
