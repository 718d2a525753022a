"""Chats, prefixes, drafts and the growing cache. The reference is the whole text, recomputed on plain JAX."""

import concurrent.futures
import io
import json
import shutil
import types

import jax
import models_for_tests
import numpy as np
import pytest
import transformers

import mpc_approx
from mpc_approx import UsageError, party
from mpc_approx.circuit.cost import Cost
from mpc_approx.cli import chat as chat_command
from mpc_approx.inference import chat as chats
from mpc_approx.inference import drafts
from mpc_approx.inference.decoding import Decoder, past_of
from mpc_approx.inference.guess_checking import GuessChecker, Pass
from mpc_approx.inference.request import Job, make_request
from mpc_approx.inference.shared import SharedModel
from mpc_approx.runtime.session import Session

ROLE = "{{ {'system': 'w50', 'user': 'w51', 'assistant': 'w52'}[message.role] }}"
TEMPLATE = "{% for message in messages %}" + ROLE + " {{ message.content }} <end> {% endfor %}w52"
# As reasoning models do, it writes a reply otherwise once another message follows.
FORGETFUL = TEMPLATE.replace("message.content", "'w9' if message.role == 'assistant' else message.content")
MESSAGES = ["w1 w2\nw3", "w7", "w4 w5 w6 w8 w9"]


def save(folder, architecture="GPT2LMHeadModel", template=TEMPLATE, **settings):
    positions = {"n_positions": 160} if architecture == "GPT2LMHeadModel" else {"max_position_embeddings": 160}
    folder.mkdir(exist_ok=True)
    models_for_tests.save(folder, architecture, **{"num_hidden_layers": 1} | positions | settings)
    models_for_tests.edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("chat"))


class PlainSession:
    """Runs the parties' logic on plain JAX, so that it can be held to exact tokens."""

    roles, is_in_cluster, is_alive, cost = ("owner", "client", "helper"), False, True, Cost()
    exchange, all_or_none = Session.exchange, Session.all_or_none

    def __init__(self):
        self.told_owner = []

    def share(self, tree, source="client", public=False):
        return tree

    def reveal(self, tree, receiver="client"):
        if receiver == "owner":
            self.told_owner.append(tree.tolist())
        return jax.tree.map(np.asarray, tree)

    def compile(self, function, *arguments):
        return function

    def run(self, program, *arguments):
        return program(*arguments)

    def wait(self):
        pass


class PlainModel(SharedModel):
    def __init__(self, folder):
        super().__init__(mpc_approx.load(folder), session=PlainSession())
        self.programs, self.jobs = 0, []

    def _accept(self, message):
        self.jobs.append(message)
        return super()._accept(message)

    def _set_up(self, function, shapes, public, announce):
        self.programs += 1
        jitted = jax.jit(function)

        def executable(*inputs):
            assert jax.tree.map(np.shape, inputs) == jax.tree.map(np.shape, shapes)
            return jitted(self.model.weights, *inputs)

        executable.result = jitted.eval_shape(self.model.shapes, *shapes)
        executable.program = types.SimpleNamespace(is_compiled=True)
        return executable


def exact(model, prompt, tokens, penalty=1.0):
    """Greedy tokens up to the end token, and their margins, with no cache."""
    if not hasattr(model, "whole_text"):
        model.whole_text = jax.jit(model.logits)
    ids, made, margins = model.encode(prompt).tolist(), [], []
    while len(made) < tokens and model.config.eos_token_id not in made:
        text = ids + made
        logits = np.array(model.whole_text(model.weights, np.pad(text, (0, 160 - len(text)))[None]))[0, len(text) - 1]
        logits[text] = np.minimum(logits[text] * penalty, logits[text] / penalty)
        made.append(int(logits.argmax()))
        margins.append(np.diff(np.sort(logits)[-2:])[0])
    return made, margins


def converse(generator, chat, tokens, opening=(), penalty=1.0, on_spu=False, texts=MESSAGES):
    for text in texts:
        prompt = [*opening, *chat.messages, {"role": "user", "content": text}]
        reply, (wanted, margins) = chat.send(text), exact(generator.model, prompt, tokens, penalty)
        if on_spu:
            models_for_tests.assert_same_tokens(reply.token_ids, wanted, margins)
        else:
            assert reply.token_ids == wanted
        assert chat.messages[-1] == {"role": "assistant", "content": reply.text}
    return reply


@pytest.mark.parametrize(
    ("architecture", "template", "options", "penalty"),
    [
        ("GPT2LMHeadModel", TEMPLATE, {"system": "w20 w21"}, 1.0),
        ("LlamaForCausalLM", FORGETFUL, {"prefix": "w20 w21", "pad_to": 20}, 1.5),
        pytest.param("BloomForCausalLM", TEMPLATE, {"stop_early": True}, 1.0, marks=pytest.mark.slow),
    ],
    ids=["gpt2", "llama", "bloom"],
)
def test_a_chat_equals_the_conversation_recomputed_whole(tmp_path, architecture, template, options, penalty):
    save(tmp_path, architecture, template)
    models_for_tests.edit_json(tmp_path / "generation_config.json", repetition_penalty=penalty)
    generator = mpc_approx.Generator(PlainModel(tmp_path))
    converse(generator, generator.chat(tokens=6, **options), 6, penalty=penalty)
    assert bool(generator.session.told_owner) == ("prefix" in options)


def test_turns_send_only_new_tokens_and_share_programs(folder):
    generator = mpc_approx.Generator(shared := PlainModel(folder))
    chat = generator.chat("w20 " * 10, tokens=2)
    converse(generator, chat, 2)
    assert [each["job"]["job"]["length"] for each in shared.jobs[1:]] == [32, 16, 16]

    programs = shared.programs
    converse(generator, generator.chat("w21 " * 13, tokens=2), 2, texts=["w1", "w2 w3 w4", "w5 w6"])
    assert shared.programs == programs

    for _ in range(chats.MAX_CHATS):  # The first chat loses its cache, and computes it again.
        generator.chat()
    converse(generator, chat, 2, texts=["w1"])
    assert shared.jobs[-1]["job"]["job"]["past"] == 0
    chat.close()
    assert len(shared.kept["chats"]) == chats.MAX_CHATS - 1


def test_padding_hides_the_turns_and_where_replies_end(folder, tmp_path):
    model, prompt = mpc_approx.load(folder), [{"role": "user", "content": MESSAGES[0]}]
    shutil.copytree(folder, tmp_path / "model")
    for name in "config.json", "generation_config.json":
        models_for_tests.edit_json(tmp_path / "model" / name, eos_token_id=exact(model, prompt, 1)[0][0])
    generator, seen = mpc_approx.Generator(shared := PlainModel(tmp_path / "model")), []
    for texts in MESSAGES, ["w30", "w31 w32 w33 w34", "w35"]:
        chat = generator.chat(tokens=4, pad_to=14)
        converse(generator, chat, 4, texts=texts)
        seen.append([each["job"]["job"] for each in shared.jobs[-3:]])
    assert seen[0] == seen[1]


def test_refused_messages_leave_the_chat_as_it_was(folder, tiny_gpt2):
    generator = mpc_approx.Generator(PlainModel(folder))
    chat = generator.chat(tokens=2)
    for text, options, message in [
        (" ", {}, "empty"),
        (None, {}, "must be a text"),
        ("w1 " * 160, {}, "conversation is too long"),
        ("w1 w2", {"pad_to": 3}, "pad_to"),
        ("w1", {"tokens": 0}, "at least 1"),
        ("w1", {"tokens": 1.5}, "whole number"),
    ]:
        with pytest.raises(UsageError, match=message):
            chat.send(text, **options)
    assert chat.messages == []
    with pytest.raises(UsageError, match="not both"):
        generator.chat("w1", prefix="w2")
    with pytest.raises(UsageError, match="no chat template"):
        mpc_approx.Generator(PlainModel(tiny_gpt2)).chat()

    generator.model.config.sliding_window = 12
    with pytest.raises(UsageError, match="0 of 12 slots"):
        chat.send("w1 " * 9)
    generator.model.generation_config["no_repeat_ngram_size"] = 2
    with pytest.raises(UsageError, match="no_repeat_ngram_size"):
        generator.chat()


def test_the_owners_system_prompt_must_stay_at_the_start(tmp_path):
    last = (
        "{% for message in messages[1:] %}{{ messages[0].content if loop.last }} w51 {{ message.content }} {% endfor %}"
        "w52"
    )
    generator = mpc_approx.Generator(PlainModel(save(tmp_path, template=last)))
    generator.shared.kept[chats.OWNERS_OPENING] = chats.check_system(generator.model, "w20 w21")
    chat = generator.chat(tokens=1)
    chat.send("w1")
    with pytest.raises(UsageError, match="does not keep the system prompt at the start"):
        chat.send("w2")


def test_a_prefix_changes_no_token_and_tells_the_owner_only_itself(folder):
    generator, prefix = mpc_approx.Generator(PlainModel(folder)), "w10 w11 w12 w13 "
    for prompts in ["w1 w2"], ["w1 w2 w3", "w4"]:
        made = generator.generate(prompts, 3, prefix=prefix).token_ids
        assert made == [exact(generator.model, prefix + prompt, 3)[0] for prompt in prompts]
    assert generator.session.told_owner == [[12, 13, 14]] * 2

    messages = [{"role": "user", "content": "w1"}]
    request = make_request(generator.model, messages, prefix="w10")
    whole = generator.model.encode([{"role": "system", "content": "w10"}, *messages])
    assert [*request.prefix, *request.ids[0]] == whole.tolist()
    for wrong, message in (" ", "empty"), (3, "must be a text"), ("w1 " * 160, "too long"):
        with pytest.raises(UsageError, match=message):
            make_request(generator.model, "w1", prefix=wrong)


@pytest.mark.slow
def test_the_cache_grows_with_the_text(tmp_path):
    generator = mpc_approx.Generator(PlainModel(save(tmp_path, "LlamaForCausalLM", eos_token_id=None)))
    model, prompt = generator.model, "w1 w2 w3 " * 15
    wanted, _ = exact(model, prompt, 8)
    assert generator.generate(prompt, 8).token_ids == wanted
    assert generator.shared.programs == 3

    generation = mpc_approx.prepare_generation(model, 45, 8)
    shared, step = generation.derive(model.weights), jax.jit(generation.step)
    states = [jax.jit(generation.first)(shared, model.encode(prompt)[None])]
    for place in generation.places:
        states.append(step(shared, states[-1], place))
    models_for_tests.assert_same_tokens([int(each["token"][0]) for each in states], *exact(model, prompt, 8))


def test_few_slots_are_empty(folder):
    model = mpc_approx.load(folder)
    assert {Decoder(model, Job(1, 7, 10)).slots(made) for made in range(1, 10)} == {16}
    decoder = Decoder(model, Job(1, 7, 500))
    assert sum(decoder.slots(made) for made in range(1, 500)) < 1.1 * sum(range(8, 507))


def watch_reveals(shared, monkeypatch):
    """Collects what is revealed, which with a draft is one array for each pass."""
    revealed, reveal = [], shared.session.reveal
    monkeypatch.setattr(shared.session, "reveal", lambda *args: revealed.append(reveal(*args)) or revealed[-1])
    return revealed


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 3}], ids=["greedy", "sampled"])
def test_guesses_change_no_token(tmp_path, monkeypatch, sampling):
    """A sampled token depends only on its own noise and the text before it, so the distribution is unchanged too."""
    save(tmp_path / "model", eos_token_id=None)
    models_for_tests.edit_json(tmp_path / "model" / "generation_config.json", repetition_penalty=1.3)
    generator, prompt = mpc_approx.Generator(PlainModel(tmp_path / "model")), "w1 w2 w3 w1 w2"
    if sampling:
        wanted = generator.generate(prompt, 10, **sampling).token_ids
    else:
        wanted, _ = exact(generator.model, prompt, 10, penalty=1.3)
    revealed = watch_reveals(generator, monkeypatch)
    for draft in "prompt", generator.model:
        revealed.clear()
        assert generator.generate(prompt, 10, draft=draft, guesses=3, **sampling).token_ids == wanted
        assert [token for each in revealed for token in each if token >= 0] == wanted
    assert len(revealed) == 4  # The model guesses its own tokens: 1 + 4 + 4 + 1.


@pytest.mark.slow
def test_poor_guesses_with_a_prefix_padding_and_little_room(tmp_path):
    model = save(tmp_path / "model", "LlamaForCausalLM", eos_token_id=None, max_position_embeddings=160)
    generator, prefix = mpc_approx.Generator(PlainModel(model)), "w10 w11 w12 " * 40
    made = generator.generate("w1", 20, prefix=prefix, pad_to=4, draft=save(tmp_path / "other", seed=1)).token_ids
    assert made == exact(generator.model, prefix + "w1", 20)[0]


def test_a_pass_reveals_nothing_after_a_wrong_guess_or_the_end(folder):
    model, prompt = mpc_approx.load(folder), "w1 w2"
    model.generation_config["repetition_penalty"] = 9.0
    text, _ = exact(model, prompt, 5, penalty=9.0)
    assert len(set(text)) == 5
    model.generation_config["eos_token_id"] = text[3]
    checker = GuessChecker(model, Job(1, 2, 9), guesses=3)
    state, check = jax.jit(checker.first)(model.weights, model.encode(prompt)[None], None, None), jax.jit(checker.check)
    for guesses, wanted in (text[1:4], [*text[1:4], -1]), ([text[1], text[1], text[3]], [*text[1:3], -1, -1]):
        given = Pass.of(np.ones(2, np.int32), text[:1], guesses, width=4, slots=64)
        assert check(model.weights, past_of(state), given, None)[0].tolist() == wanted


def test_guesses_from_the_prompt():
    assert drafts.from_prompt([5, 1, 2, 3, 9, 2, 7, 1, 2], [None] * 3) == [3, 9, 2]
    assert drafts.from_prompt([4, 6, 4, 6], [None] * 4) == [4, 6, 4, 6]
    assert drafts.from_prompt([1, 2, 3], [None] * 4) == []


def test_drafts_that_do_not_suit_are_refused(folder, tmp_path):
    generator = mpc_approx.Generator(shared := PlainModel(folder))
    for prompt, options, message in [
        (["w1", "w2"], {"draft": "prompt"}, "one prompt at a time"),
        ("w1", {"guesses": 2}, "without a draft"),
        ("w1", {"draft": "prompt", "guesses": 0}, "from 1 to"),
        ("w1", {"draft": save(tmp_path, vocab_size=70)}, "same tokenizer"),
    ]:
        with pytest.raises(UsageError, match=message):
            generator.generate(prompt, **options)
    assert not shared.jobs


@pytest.mark.slow
def test_a_pytorch_model_chats_and_checks_guesses(tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 2, "max_position_embeddings": 160, "initializer_range": 0.3}
    transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**models_for_tests.ENCODER | sizes)).save_pretrained(
        tmp_path
    )
    models_for_tests.save_tokenizer(tmp_path)
    models_for_tests.edit_json(tmp_path / "tokenizer_config.json", chat_template=TEMPLATE)
    generator = mpc_approx.Generator(PlainModel(tmp_path))
    converse(generator, generator.chat(prefix="w20 w21", tokens=3), 3, texts=MESSAGES[:2])
    assert generator.generate("w1 w2 w1", 5, draft="prompt").token_ids == exact(generator.model, "w1 w2 w1", 5)[0]


def test_lines_join_into_messages():
    lines = ["one", "", "two \\", "lines", '"""', "a\\", "", " b", '"""', "open \\"]
    assert list(chat_command.messages(lines)) == ["one", "two \nlines", "a\\\n\n b", "open "]


def test_the_command_streams_each_reply(cli, folder, monkeypatch):
    generator = mpc_approx.Generator(shared := PlainModel(folder))
    monkeypatch.setattr(chat_command, "_generator", lambda *_: generator)
    monkeypatch.setattr("sys.stdin", io.StringIO("w1 w2\n"))
    status, out, err = cli("chat", "--tokens", 3)
    wanted, _ = exact(generator.model, [{"role": "user", "content": "w1 w2"}], 3)
    assert (status, out) == (0, generator.model.decode(wanted) + "\n")
    assert shared.jobs[-1]["job"]["job"]["streamed"]
    assert "messages" in err


def test_the_command_on_spu(cli, folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("w1 w2\\\nw3\n" + "w1 " * 160 + "\nw7\n"))
    status, out, err = cli("chat", "--model", folder, "--prefix", "w20 w21", "--tokens", 3, "--json")
    first, refused, second = map(json.loads, out.splitlines())
    assert (status, list(refused)) == (2, ["error"])
    assert "too long" in err
    model, messages = mpc_approx.load(folder), [{"role": "system", "content": "w20 w21"}]
    for text, reply in zip(MESSAGES, (first, second), strict=False):
        messages.append({"role": "user", "content": text})
        models_for_tests.assert_same_tokens(reply["token_ids"], *exact(model, messages, 3))
        messages.append({"role": "assistant", "content": reply["text"]})
    assert second["bytes"] == pytest.approx(first["bytes"], rel=0.01)


@pytest.mark.slow
def test_three_hosts_with_the_owners_system_prompt_and_a_prefix(cluster, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "chat", ignore=shutil.ignore_patterns("*.msgpack"))
    path, system = cluster(tls=False, model="chat", silence_seconds=120), "w20 w21 w22 w23"

    def serve(role, weights="", system=None):
        with party.join(path, role, weights=weights) as generator:
            return generator.serve(system=system)

    reference = types.SimpleNamespace(model=mpc_approx.load(folder))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        others = [pool.submit(serve, "owner", str(folder), system), pool.submit(serve, "helper")]
        with party.join(path, "client") as generator:
            with pytest.raises(UsageError, match="its own system prompt"):
                generator.chat("w1")
            with generator.chat(tokens=3, stop_early=True) as chat:
                converse(reference, chat, 3, [{"role": "system", "content": system}], on_spu=True, texts=MESSAGES[:2])
            prefix = "w10 w11 w12 " * 15  # The cache then grows on the way.
            made = generator.generate("w1", 5, prefix=prefix).token_ids
            models_for_tests.assert_same_tokens(made, *exact(reference.model, prefix + "w1", 5))
        assert [each.result() for each in others] == [7, 7]


@pytest.mark.slow
def test_three_hosts_check_guesses(cluster, folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path / "chat", ignore=shutil.ignore_patterns("*.msgpack"))
    path, model = cluster(tls=False, model="chat", silence_seconds=120), mpc_approx.load(folder)

    def serve(role, weights=""):
        with party.join(path, role, weights=weights) as generator:
            return generator.serve()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        others = [pool.submit(serve, "owner", str(folder)), pool.submit(serve, "helper")]
        with party.join(path, "client") as generator:
            revealed = watch_reveals(generator, monkeypatch)
            made = generator.generate("w1 w2", 7, draft=model, guesses=3).token_ids
        assert [each.result() for each in others] == [1, 1]
    models_for_tests.assert_same_tokens(made, *exact(model, "w1 w2", 7))
    assert [token for each in revealed for token in each if token >= 0] == made
    assert len(revealed) < len(made)
