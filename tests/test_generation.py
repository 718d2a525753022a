import json
import shutil
import signal
import subprocess
import sys

import cloudpickle
import jax
import models_for_tests
import numpy as np
import psutil
import pytest
import tokenizers
import transformers
from scipy import special, stats

import mpc_approx
from mpc_approx import UsageError
from mpc_approx.inference import sampling
from mpc_approx.inference.constraints import Constraints, Text
from mpc_approx.inference.decoding import Decoder
from mpc_approx.inference.request import Job, make_request
from mpc_approx.runtime import memory

PROMPTS = ["w1 w2 w3 w4", "w9", "w5 w40"]


@pytest.fixture
def demanding(tiny_gpt2, tmp_path):
    """Loads the tiny GPT-2 with these settings in its generation_config.json."""

    def load(**settings):
        shutil.copytree(tiny_gpt2, tmp_path / "demanding", dirs_exist_ok=True)
        models_for_tests.edit_json(tmp_path / "demanding" / "generation_config.json", **settings)
        return mpc_approx.load(tmp_path / "demanding")

    return load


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
@pytest.mark.slow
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


def test_reuse_streaming_and_the_end_of_a_text(tiny_gpt2, demanding, spu, monkeypatch):
    exact, _ = models_for_tests.exact_greedy(mpc_approx.load(tiny_gpt2), "w1 w2", 4)
    model = demanding(eos_token_id=[exact[1], 0])  # config.json lists only 0.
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
    assert len(generator.generate("w30 w31", 4, stream=lambda _: True, stop_early=True).token_ids) == 1


@pytest.mark.parametrize("top_k", [0, 4])
@pytest.mark.slow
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


@pytest.mark.parametrize("top_k", [0, 5])
def test_top_p_keeps_exactly_the_nucleus(spu, random, top_k):
    """Each row's noise favours another token so much that it wins if, and only if, it is in the nucleus."""
    probabilities, temperature = np.array([0.05, 0.3, 0.02, 0.15, 0.38, 0.1]), 0.5
    logits = np.tile(temperature * np.log(probabilities) - 80, (top_k or 6, 1)).astype(np.float32)
    job = Job(len(logits), 1, 1, sampled=True, top_k=top_k, nucleus=True)
    noise = sampling.draw(job, 6, temperature, 0.75, random)._replace(gumbel=100 * np.eye(len(logits), dtype="f"))
    choose = mpc_approx.approximate()(lambda logits, noise: sampling.choose(logits, top_k, noise))
    assert spu(choose, logits, noise).tolist() == ([4, 1, 3, 4, 4] if top_k else [4, 1, 4, 3, 4, 4])


def test_constraints_on_spu(spu, random):
    ids = np.array([[0, 0, 0, 5, 69, 5], [7, 8, 3, 7, 9, 7], [0, 0, 0, 0, 0, 4]], np.int32)
    mask, logits = (ids > 0).astype(np.int32), random.normal(0, 3, (3, 70)).astype(np.float32)
    text = Text(ids, mask, mask.sum(1, keepdims=True), np.array([[0], [2], [0]], np.int32))
    constraints = Constraints(
        eos_token_id=(1, 2),
        suppress_tokens=(10,),
        begin_suppress_tokens=(11,),
        bad_words_ids=((12,),),
        forced_bos_token_id=20,
        forced_eos_token_id=(1,),
        min_length=4,
        repetition_penalty=2.0,
        no_repeat_ngram_size=2,
    )

    def constrain(logits, text, token):
        return constraints.adjust(logits, text), constraints.force(token, text, tokens=3)

    adjusted, forced = spu(mpc_approx.approximate()(constrain), logits, text, np.full(3, 30, np.int32))
    banned = adjusted < -1000
    assert [np.flatnonzero(row).tolist() for row in banned] == [
        [1, 2, 10, 11, 12, 69],
        [8, 9, 10, 12],
        [1, 2, 10, 11, 12],
    ]
    seen = np.array([np.isin(np.arange(70), row[row > 0]) for row in ids])
    wanted = np.where(seen, np.minimum(logits * 2, logits / 2), logits)
    np.testing.assert_allclose(adjusted[~banned], wanted[~banned], atol=1e-3)
    assert forced.tolist() == [30, 1, 20]


def test_methods_that_we_lack_are_named_and_can_be_ignored(demanding):
    model = demanding(num_beams=4, bad_words_ids=[[3], [4, 5]], min_p=0.1, top_k=5, top_p=0.5)
    with pytest.raises(UsageError, match=r"num_beams=4, bad_words_ids=\[\[4, 5.*--ignore num_beams --ignore bad_"):
        make_request(model, "w1")
    ignore = ["num_beams", "bad_words_ids"]
    assert make_request(model, "w1", 2, ignore=ignore).job == Job(1, 1, 2)
    with pytest.raises(UsageError, match="min_p"):
        make_request(model, "w1", temperature=1, ignore=ignore)

    sampled = make_request(model, "w1", temperature=1, ignore=[*ignore, "min_p"])
    assert (sampled.job.top_k, sampled.top_p) == (5, 0.5)
    unlimited = make_request(model, "w1", temperature=1, top_k=0, top_p=1, ignore=[*ignore, "min_p"])
    assert (unlimited.job.top_k, unlimited.job.nucleus) == (0, False)


def test_a_conversation_is_one_prompt(tiny_gpt2):
    model, messages = mpc_approx.load(tiny_gpt2), [{"role": "user", "content": "w7"}] * 3
    model.tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    one, several = make_request(model, messages), make_request(model, [messages, "w1"])
    assert (one.is_batch, one.ids.tolist()) == (False, [[9, 9, 9]])
    assert (several.is_batch, several.ids.tolist()) == (True, [[9, 9, 9], [0, 0, 3]])
    for wrong in messages[0], None, b"w1", [3, 4]:
        with pytest.raises(UsageError, match="a text or a list of messages"):
            make_request(model, wrong)


def test_generation_for_a_device_of_ones_own(tiny_gpt2):
    model = mpc_approx.load(tiny_gpt2)
    weights = model.weights
    pickled = cloudpickle.dumps(mpc_approx.prepare_generation(model, 2, 3))
    assert not any(x.tobytes()[:32] in pickled for x in jax.tree.leaves(weights))

    generation = cloudpickle.loads(pickled)
    shared = generation.derive(weights)
    states, step = [jax.jit(generation.first)(shared, model.encode("w1 w2")[None])], jax.jit(generation.step)
    for place in generation.places:
        states.append(step(shared, states[-1], place))
    models_for_tests.assert_same_but_for_near_ties(model, "w1 w2", [int(state["token"][0]) for state in states], 3)


def test_a_continuation_keeps_its_first_space_under_sentencepiece(tiny_gpt2):
    model = mpc_approx.load(tiny_gpt2)
    pieces = tokenizers.SentencePieceBPETokenizer()
    pieces.train_from_iterator(["hello world", "helloworld"] * 2, show_progress=False)
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces)
    assert model.continuation("hello", model.encode("world")) == " world"
    assert model.continuation("hello", [pieces.token_to_id("w")]) == "w"


def test_the_network_reaches_the_compiler(tiny_gpt2, spu):
    generator = mpc_approx.Generator(tiny_gpt2, policy="fast", network="wan", session=spu.session)
    assert generator.shared.policy == mpc_approx.Policy("fast", network="wan") != mpc_approx.Policy("fast")
    with pytest.raises(UsageError, match="already has"):
        mpc_approx.Generator(generator.shared, network="lan")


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
        (["w1", "--top-p", 0.5], "temperature"),
        (["w1", "--temperature", 1, "--top-p", 0], "above 0"),
        (["w1", "--ignore", "eos_token_id"], "Unknown setting to ignore"),
        (["w1", "--network", "fast"], "Unknown network"),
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
    monkeypatch.setattr(mpc_approx.models.tensors, "read", None)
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
