import json
import signal
import subprocess
import sys

import jax
import models_for_tests
import numpy as np
import psutil
import pytest
import tokenizers
import transformers
from scipy import special, stats

import mpc_approx
from mpc_approx.inference.decoding import Decoder, Job
from mpc_approx.inference.generation import make_request
from mpc_approx.runtime import memory

PROMPTS = ["w1 w2 w3 w4", "w9", "w5 w40"]


def test_distilgpt2_through_the_command(cli):
    prompt = "I enjoy walking with my cute dog"
    status, out, err = cli(
        "generate", prompt, "--model", "distilbert/distilgpt2", "--tokens", 3, "--dtype", "float16", "--json"
    )
    result = json.loads(out)
    assert status == 0
    assert "Generating: 2/3" in err
    assert list(result) == ["text", "token_ids", "bytes", "messages", "seconds", "setup_seconds"]
    assert result["text"] == ". I love"
    assert 100e6 < result["bytes"] < 140e6
    models_for_tests.assert_same_but_for_near_ties(
        mpc_approx.load("distilbert/distilgpt2"), prompt, result["token_ids"], 3
    )


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_batches_of_different_lengths_on_spu(tmp_path, spu, architecture):
    model = mpc_approx.load(models_for_tests.save(tmp_path, architecture, num_hidden_layers=1, num_decoder_layers=1))
    generator = mpc_approx.Generator(model, session=spu.session)
    for prompt, made in zip(PROMPTS, generator.generate(PROMPTS, 4, pad_to=5).token_ids, strict=True):
        models_for_tests.assert_same_but_for_near_ties(model, prompt, made, 4)


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "OPTForCausalLM", "BloomForCausalLM", "GPTJForCausalLM"])
def test_the_cache_and_padding_suit_other_architectures(tmp_path, architecture):
    model = mpc_approx.load(models_for_tests.save(tmp_path, architecture))
    request = make_request(model, PROMPTS, 4)
    decoder = Decoder(model, request.job)
    first = mpc_approx.prepare(decoder.first, model.weights, request.ids, request.mask, None)
    states, step = (
        [jax.jit(first.run)(first.weights, request.ids, request.mask, None)],
        jax.jit(mpc_approx.approximate()(decoder.step)),
    )
    for made in range(1, 4):
        states.append(step(model.weights, states[-1], decoder.place(request.mask.sum(1), made), None))
    for prompt, row in zip(PROMPTS, np.stack([state["token"] for state in states], 1).tolist(), strict=True):
        models_for_tests.assert_same_but_for_near_ties(model, prompt, row[: row.index(0) + 1] if 0 in row else row, 4)
    assert not first.remaining


def test_the_encoders_output_is_projected_once(tmp_path):
    model = mpc_approx.load(models_for_tests.save(tmp_path, "T5ForConditionalGeneration"), dtype="float16")
    decoder, ids = Decoder(model, Job(1, 37, 3)), np.ones((1, 37), np.int32)
    first = mpc_approx.prepare(decoder.first, model.shapes, ids, None, None)
    step = mpc_approx.prepare(decoder.step, model.shapes, first.result, decoder.place(ids[0, :1], 1), None, public=[1])

    def projections(prepared):
        return sum(node.kind == "matmul" and node.size == 37 * 32 for node in prepared.program.graph.nodes)

    assert projections(first) >= 4
    assert projections(step) == 0


def test_reuse_streaming_and_the_end_of_a_text(tiny_gpt2, spu, monkeypatch):
    model = mpc_approx.load(tiny_gpt2)
    exact, _ = models_for_tests.exact_greedy(model, "w1 w2", 4)
    model.generation_config["eos_token_id"] = exact[1]
    ending = exact[: exact.index(exact[1]) + 1]
    generator, revealed, streamed = mpc_approx.Generator(model, session=spu.session), [], []
    reveal = spu.session.reveal
    monkeypatch.setattr(spu.session, "reveal", lambda tree: revealed.append(reveal(tree)) or revealed[-1])

    whole = generator.generate("w1 w2", 4)
    assert whole.token_ids == ending
    assert ("w1 w2" + whole.text).split() == ["w1", "w2", *(models_for_tests.WORDS[token] for token in ending[:-1])]
    assert np.ravel(revealed).tolist() == ending + ending[-1:] * (4 - len(ending))

    monkeypatch.setattr(spu.session, "compile", None)  # Neither is needed for a second prompt of the same shape.
    monkeypatch.setattr(model, "weights", None)
    assert generator.generate("w30 w31", 4).bytes == whole.bytes
    early = generator.generate("w1 w2", 4, stream=streamed.append, stop_early=True)
    assert (early.token_ids, len(streamed), streamed[-1]) == (ending, len(ending), whole.text)
    assert early.bytes < whole.bytes


@pytest.mark.parametrize("top_k", [0, 4])
def test_sampled_tokens_follow_the_distribution(tiny_gpt2, spu, top_k):
    model = mpc_approx.load(tiny_gpt2)
    generator, logits = (
        mpc_approx.Generator(model, session=spu.session),
        np.asarray(model.logits(model.weights, model.encode("w7")[None]), np.float64)[0, -1],
    )
    batches = [
        generator.generate(["w7"] * 200, 1, temperature=0.6, top_k=top_k, seed=seed).token_ids for seed in range(3)
    ]
    order = np.argsort(-logits)
    counts = np.bincount(np.ravel(batches), minlength=len(logits))[order]
    expected = 600 * special.softmax(logits[order[: top_k or None]] / 0.6)
    assert counts[: top_k or None].sum() == 600
    observed, expected = ([*each[:3], each[3:].sum()] for each in (counts, expected))
    assert stats.chisquare(observed, expected).pvalue > 0.001


def test_a_continuation_keeps_its_first_space_under_sentencepiece(tiny_gpt2):
    model = mpc_approx.load(tiny_gpt2)
    pieces = tokenizers.SentencePieceBPETokenizer()
    pieces.train_from_iterator(["hello world", "helloworld"] * 2, show_progress=False)
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces)
    assert model.continuation("hello", model.encode("world")) == " world"
    assert model.continuation("hello", [pieces.token_to_id("w")]) == "w"


def test_padding_hides_the_length(tiny_gpt2):
    model = mpc_approx.load(tiny_gpt2)
    assert {make_request(model, prompt, 3, pad_to=8).job for prompt in PROMPTS} == {Job(1, 8, 3, padded=True)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "empty"),
        (["w1 " * 60], "too long"),
        (["w1", "--tokens", 0], "at least 1"),
        (["w1 w2", "--pad-to", 1], "pad_to"),
        (["w1", "--top-k", 3], "temperature"),
        (["w1", "--policy", "fastest"], "neither a preset"),
        (["w1", "--model", "./no/such/model"], "Cannot load the model"),
    ],
)
def test_refusals(cli, tiny_gpt2, arguments, message):
    status, out, err = cli("generate", "--model", tiny_gpt2, *arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_a_model_that_will_not_fit_is_refused_before_its_weights_are_read(cli, tiny_gpt2, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 2**28)
    monkeypatch.setattr(mpc_approx.models.checkpoint, "read", None)
    status, _, err = cli("generate", "w1", "--model", tiny_gpt2)
    assert status == 2
    assert "GiB of memory" in err


def test_ctrl_c_ends_everything(tiny_gpt2):
    command = [sys.executable, "-m", "mpc_approx", "generate", "w1", "--model", tiny_gpt2]
    with psutil.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        next(line for line in process.stderr if "Sharing" in line)
        children = process.children()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
        assert process.wait(20) == 130
    assert children
    assert not psutil.wait_procs(children, 5)[1]
