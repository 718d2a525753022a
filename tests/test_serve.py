"""`mpc-approx serve` on loopback, called with the real `openai` package."""

import asyncio
import base64
import contextlib
import http.client
import io
import json
import ssl
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import hypothesis
import models_for_tests
import numpy as np
import pytest
import transformers
from hypothesis import strategies as st
from PIL import Image

import mpc_approx
from mpc_approx.inference.endpoint import bodies, completions, tasks
from mpc_approx.inference.endpoint.engine import Engine, Ticket
from mpc_approx.inference.endpoint.problems import Problem
from mpc_approx.inference.shared import SharedWeights
from mpc_approx.runtime import certificates

KEY = "a-key-that-is-long-enough"
TEMPLATE = (
    "{% for message in messages %}{{ 'w9' if message.role == 'system' else 'w8' }} {{ message.content }} {% endfor %}"
)


@contextlib.contextmanager
def serving(*options):
    """The server's address, and its process."""
    pytest.importorskip("starlette")
    pytest.importorskip("uvicorn")
    command = [sys.executable, "-m", "mpc_approx", "serve", "--port", "0", "--name", "tiny", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            assert "all three parties run on this machine" in process.stdout.readline()
            yield process.stdout.readline().split()[-1], process
        finally:
            process.kill()


def send(address, method, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(address).netloc, timeout=120)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"} | headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


@pytest.mark.slow
def test_text_through_openais_package(tmp_path):
    openai = pytest.importorskip("openai")
    folder = models_for_tests.save(tmp_path, num_hidden_layers=1)
    models_for_tests.edit_json(Path(folder, "tokenizer_config.json"), chat_template=TEMPLATE)
    model = mpc_approx.load(folder)

    def clear_case(prompt):
        """A prompt whose three greedy tokens are distinct and far from a tie, and their words."""
        for word in models_for_tests.WORDS[2:]:
            ids, margins = models_for_tests.exact_greedy(model, prompt(word), 3)
            if min(margins) > 0.1 and min(ids) > 11 and len(set(ids)) > 1:
                return prompt(word), model.continuation(prompt(word), ids)
        raise AssertionError("No prompt is clear.")

    prompt, text = clear_case(lambda word: f"w1 w2 {word}")
    messages, reply = clear_case(lambda word: [{"role": "system", "content": "w3"}, {"role": "user", "content": word}])
    greedy = {"model": "tiny", "max_tokens": 3, "temperature": 0}
    with serving("--model", folder, "--max-bytes", 2000) as (address, process):
        client = openai.OpenAI(base_url=address, api_key="unused", max_retries=0, timeout=240)
        assert [each.id for each in client.models.list()] == ["tiny"]
        whole = client.completions.create(prompt=prompt, presence_penalty=0, **greedy)
        assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text, "length")
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 3)

        stop = text.split()[-1]
        chunks = list(client.completions.create(prompt=prompt, stream=True, stop=stop, **greedy))
        assert "".join(chunk.choices[0].text for chunk in chunks) == text.partition(stop)[0]
        assert chunks[-1].choices[0].finish_reason == "stop"

        assert client.chat.completions.create(messages=messages, **greedy).choices[0].message.content == reply
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(messages=messages, **options, **greedy)
        assert len(chunks) >= 3
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == reply
        assert (chunks[0].choices[0].delta.role, last.usage.completion_tokens) == ("assistant", 3)

        # By default it samples. With so small a top_p, only the greedy token can be drawn.
        sampled = client.completions.create(model="tiny", prompt=prompt, max_tokens=1, n=2, top_p=0.001, seed=-1)
        assert [choice.text.split() for choice in sampled.choices] == [text.split()[:1]] * 2

        for bad, message in [({"logprobs": 2}, "logprobs"), ({"prompt": "w1 " * 99, "stream": True}, "tokens")]:
            with pytest.raises(openai.BadRequestError, match=message):
                client.completions.create(**{"prompt": prompt} | greedy | bad)
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="other", prompt=prompt)
        assert send(address, "POST", "/v1/completions", " " * 2001)[0] == 413
        assert send(address, "POST", "/v1/completions", "{}", **{"Content-Type": "text/plain"})[0] == 415
        assert send(address, "GET", "/v1/models", Host="site.invalid")[0] == 403
        assert send(address, "GET", "/health") == (200, {"status": "ready", "running": 0, "waiting": 0})
        process.terminate()
        assert process.stdout.read() == ""


@pytest.mark.slow
def test_embeddings_and_a_task_with_a_key_over_tls(tmp_path):
    openai = pytest.importorskip("openai")
    settings = models_for_tests.ENCODER | {"num_hidden_layers": 1, "max_position_embeddings": 48}
    encoder = transformers.FlaxBertModel(transformers.BertConfig(**settings, initializer_range=0.2))
    encoder.save_pretrained(tmp_path)
    folder = models_for_tests.save_tokenizer(tmp_path)
    certificate, tls_key = certificates.create("localhost", tmp_path)
    (tmp_path / "key").write_text(KEY + "\n")
    options = "--api-key-file", tmp_path / "key", "--tls-certificate", certificate, "--tls-key", tls_key
    texts, model = ["w1 w2 w3", "w4"], mpc_approx.load(folder)
    with serving("--model", folder, *options) as (address, _):
        trust = ssl.create_default_context(cafile=certificate)
        trust.check_hostname = False  # A party's certificate names no host.
        client = openai.OpenAI(
            base_url=address, api_key=KEY, max_retries=0, http_client=openai.DefaultHttpxClient(verify=trust)
        )
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        vectors = [each.embedding for each in client.embeddings.create(model="tiny", input=texts).data]
        as_task = client.post("/tasks/sentence-embeddings", body={"inputs": texts}, cast_to=object)["results"]
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            client.embeddings.create(model="tiny", input=texts, dimensions=4)
        with pytest.raises(openai.BadRequestError, match="does not generate"):
            client.completions.create(model="tiny", prompt="w1")
    expected = [np.asarray(encoder(model.encode(text)[None]).last_hidden_state[0]).mean(0) for text in texts]
    np.testing.assert_allclose([vectors, as_task], [expected, expected], atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "host.invalid"], "Give an API key"),
        (["--host", "host.invalid", "--api-key-file", "long"], "--tls-certificate"),
        (["--api-key-file", "short"], "at least 16"),
        (["--tls-key", "long"], "both"),
        (["--tls-key", "long", "--tls-certificate", "long"], "TLS cannot use"),
        (["--cluster", "long", "--model", "x"], "names the model"),
    ],
)
def test_bad_options(cli, monkeypatch, tmp_path, options, message):
    monkeypatch.chdir(tmp_path)
    Path("long").write_text(KEY)
    Path("short").write_text("key")
    status, _, err = cli("serve", *options)
    assert status == 2
    assert message in err


@pytest.mark.slow
def test_a_wrong_party_key_ends_the_server(cli, cluster, tmp_path):
    pytest.importorskip("uvicorn")
    status, _, err = cli("serve", "--port", 0, "--cluster", cluster(), "--key", tmp_path / "owner.key")
    assert status == 2
    assert "does not belong" in err


@pytest.mark.parametrize(
    ("fields", "parameter"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, None),
    ],
)
def test_parameters_are_refused_by_name(fields, parameter):
    good = {"messages": [{"role": "assistant", "content": "a", "tool_calls": None}], "tools": [], "seed": None}
    assert bodies.parse(bodies.ChatCompletion, json.dumps(good).encode()).messages[0].content == "a"
    with pytest.raises(Problem) as raised:
        bodies.parse(bodies.ChatCompletion, json.dumps(good | fields).encode())
    assert (raised.value.status, raised.value.parameter) == (400, parameter)


def test_images_come_only_as_bytes_of_common_formats_and_sizes(tmp_path):
    def encoded(format, size=4):
        Image.new("1", (size, size)).save(file := io.BytesIO(), format)
        return base64.b64encode(file.getvalue()).decode()

    png = encoded("PNG")
    assert tasks.decode_images([png, f"data:image/png;base64,{png}"]) == [base64.b64decode(png)] * 2
    (tmp_path / "image.png").write_bytes(base64.b64decode(png))
    for bad in [str(tmp_path / "image.png")], [[png]], [encoded("TIFF")], [encoded("PNG", 1000)] * 101:
        with pytest.raises(Problem, match="image"):
            tasks.decode_images(bad)


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.text("ab", max_size=8), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_a_stream_never_takes_text_back(text, stops):
    final = completions.before_stop(text, stops)
    assert not any(stop in final for stop in stops)
    assert all(final.startswith(completions.settled(text[:size], stops)) for size in range(len(text) + 1))


def test_the_queue_is_bounded_and_a_failure_harms_no_other_request(spu):
    shared, reports = SharedWeights({}, dict, session=spu.session), []
    started, release = threading.Event(), threading.Event()

    def fail(*_):
        started.set()
        release.wait()
        raise KeyError("the caller's text")

    async def scenario(engine):
        failing, dropped, last = Ticket(fail), Ticket(lambda *_: reports.append("ran")), Ticket(lambda *_: 7)
        engine.submit(failing)
        assert started.wait(60)
        engine.submit(dropped)
        with pytest.raises(Problem, match="queue is full"):
            engine.submit(last)
        engine.withdraw(dropped)
        engine.submit(last)
        release.set()
        return (await failing.events.get()).status, (await last.events.get()).result

    with Engine(lambda: contextlib.nullcontext(shared), 1, reports.append) as engine:
        assert asyncio.run(asyncio.wait_for(scenario(engine), 60)) == (500, 7)
    assert reports == ["The request failed with an unexpected KeyError."]
