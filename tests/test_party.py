"""`mpc-approx party` in three processes, all on loopback."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import models_for_tests
import psutil
import pytest

import mpc_approx
from mpc_approx.runtime import certificates
from mpc_approx.runtime.cluster import ROLES


@pytest.fixture
def start(tmp_path, tiny_gpt2):
    with contextlib.ExitStack() as stack:
        # A shell's background job ignores SIGINT, and the parties would inherit that.
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))

        def start(role, file, *options, once=True):
            command = [sys.executable, "-m", "mpc_approx", "party", role, "--cluster", file]
            command += ["--key", tmp_path / f"{role}.key", *options, *(["--once"] if once else [])]
            if role == "owner":
                command += ["--weights", tiny_gpt2]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), text=True, **pipes))
            stack.callback(process.kill)
            return process

        yield start


def wait_for(process, word):
    assert any(word in line for line in process.stderr)


def failures(*processes):
    """What each process said as it failed, with no output and no traceback."""
    assert [process.wait(90) for process in processes] == [3] * len(processes)
    assert not any(process.stdout.read() for process in processes)
    errors = [process.stderr.read() for process in processes]
    assert not any("Traceback" in error for error in errors)
    return errors


@pytest.mark.slow
def test_prompts_over_tls_with_a_pause_and_a_refusal_between(cluster, start, tiny_gpt2):
    file, model = cluster(), mpc_approx.load(tiny_gpt2)
    owner, client, helper = start("owner", file), start("client", file, "--tokens", 2, "--json"), start("helper", file)

    def ask(line):
        print(line, file=client.stdin, flush=True)
        return json.loads(client.stdout.readline())

    models_for_tests.assert_same_but_for_near_ties(model, "w1 w2", ask("\ufeffw1 w2")["token_ids"], 2)
    assert "tokens" in ask("w1 " * 5000)["error"]
    with pytest.raises(subprocess.TimeoutExpired):  # Longer than silence_seconds.
        owner.wait(6)
    models_for_tests.assert_same_but_for_near_ties(model, "w7 w8", ask("w7 w8")["token_ids"], 2)
    assert "error" in ask("w1 " * 5000)
    client.stdin.close()
    assert [process.wait(60) for process in (owner, client, helper)] == [0, 2, 0]
    assert owner.stdout.read() == helper.stdout.read() == ""
    assert owner.stderr.read().count("Tracing") == 2  # The first token and the next, for the first prompt alone.


@pytest.mark.parametrize(
    ("victim", "how", "seconds"),
    [
        # By its own defaults, SPU would give up on a closed port in 9 s.
        ("worker", signal.SIGKILL, 12),
        pytest.param("worker", signal.SIGSTOP, 5, marks=pytest.mark.slow),
        ("main", signal.SIGSTOP, 5),
    ],
    ids=["killed", "cut off", "stopped"],
)
@pytest.mark.slow
def test_a_lost_party_ends_the_others(cluster, start, victim, how, seconds):
    file = cluster(tls=False, silence_seconds=seconds)
    prompts = ["w1"] if how == signal.SIGKILL else []
    owner, client, helper = start("owner", file), start("client", file, *prompts), start("helper", file)
    wait_for(helper, "Connected")
    main = psutil.Process(helper.pid)
    worker = min(main.children(), key=psutil.Process.create_time)  # A later one is a compiler.
    (main if victim == "main" else worker).send_signal(how)
    try:
        assert all("helper" in error and f"silent for {seconds} s" in error for error in failures(owner, client))
    finally:
        with contextlib.suppress(psutil.Error):
            worker.kill()


@pytest.mark.slow
def test_the_service_outlives_a_killed_party_and_a_clients_ctrl_c(cluster, start, tiny_gpt2):
    file, model = cluster(silence_seconds=3600), mpc_approx.load(tiny_gpt2)
    owner, client, helper = (start(role, file, "--tokens", 1, "--json", once=False) for role in ROLES)

    def assert_answers(prompt):
        print(prompt, file=client.stdin, flush=True)
        made = json.loads(client.stdout.readline())["token_ids"]
        models_for_tests.assert_same_but_for_near_ties(model, prompt, made, 1)

    assert_answers("w1 w2")
    helper.kill()
    helper = start("helper", file, once=False)
    assert_answers("w3 w4")
    with pytest.raises(subprocess.TimeoutExpired):
        client.wait(3)
    client.send_signal(signal.SIGINT)
    assert client.wait(60) == 130
    with mpc_approx.party.join(file, "client", key=str(file.with_name("client.key"))) as generator:
        models_for_tests.assert_same_but_for_near_ties(model, "w5 w6", generator.generate("w5 w6", 1).token_ids, 1)
    assert owner.poll() is helper.poll() is None


@pytest.mark.slow
def test_a_wrong_certificate_is_refused(cluster, start, tmp_path):
    (tmp_path / "forged").mkdir()
    forged, key = certificates.create("helper", tmp_path / "forged")
    file = cluster(connect_seconds=12)
    impostor = start(
        "helper", cluster("forged.toml", connect_seconds=12, **{"helper.certificate": str(forged)}), "--key", key
    )
    errors = failures(start("owner", file), start("client", file, "w1"), impostor)
    assert all("Could not connect" in error and "certificate" in error for error in errors)


@pytest.mark.slow
def test_differences_are_named(cluster, start, tmp_path):
    config = json.loads((tmp_path / "public/config.json").read_text())
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.json").write_text(json.dumps(config | {"n_layer": 2}))
    file, other = cluster(), cluster("other.toml", model="other", policy="precise")
    for error in failures(start("owner", file), start("client", file, "w1"), start("helper", other)):
        assert "the model's n_layer (owner: 1, client: 1, helper: 2)" in error
        assert "the policy" in error


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"tls": False, "helper.address": "host.invalid:9303"}, [], "need TLS"),
        ({"helper.address": "127.0.0.1"}, [], "host:port"),
        ({"network": "quick"}, [], "Unknown network"),
        ({"model": ""}, [], "names no model"),
        ({"modle": "x"}, [], "modle"),
        ({"owner.certificate": ""}, [], "every party"),
        ({}, [], "needs its private key"),
        ({}, ["--key", "owner.key"], "does not belong"),
        ({}, ["w1"], "Only the client"),
        ({}, ["--system", "x"], "Only the owner takes"),
        ({}, ["--weights", "x"], "Only the owner"),
    ],
)
def test_bad_settings(cli, cluster, monkeypatch, tmp_path, settings, options, message):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("party", "helper", *options, "--cluster", cluster(**settings))
    assert status == 2
    assert message in err


def test_a_system_prompt_that_the_model_cannot_take_is_refused_at_the_start(cli, cluster, tiny_gpt2, tmp_path):
    (tmp_path / "system").write_text("w1 w2")
    options = "--weights", tiny_gpt2, "--system", tmp_path / "system", "--once"
    status, _, err = cli("party", "owner", "--cluster", cluster(tls=False, connect_seconds=1), *options)
    assert status == 2
    assert "chat template" in err


def test_a_busy_port_and_a_missing_party(cli, cluster):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        file = cluster(tls=False, connect_seconds=1, **{"helper.address": f"127.0.0.1:{busy.getsockname()[1]}"})
        assert "cannot listen" in cli("party", "helper", "--cluster", file)[2]
    status, _, err = cli("party", "helper", "--cluster", file, "--once")
    assert status == 3
    assert "Check that all three parties run" in err


@pytest.mark.slow
def test_one_command_on_loopback(cli, tiny_gpt2):
    status, out, _ = cli("party", "local", "w1 w2", "--model", tiny_gpt2, "--tokens", 1, "--json")
    assert status == 0
    models_for_tests.assert_same_but_for_near_ties(mpc_approx.load(tiny_gpt2), "w1 w2", json.loads(out)["token_ids"], 1)


def test_secrets_stay_with_their_parties(cluster, tiny_gpt2, tmp_path):
    sandbox = ["unshare", "--map-root-user", "--net", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*sandbox, "true"], check=False).returncode:
        pytest.skip("needs Linux namespaces")
    script = Path(__file__).with_name("watch_parties.py")
    found = json.loads(
        subprocess.check_output(
            [*sandbox, sys.executable, script, cluster(tls=False, silence_seconds=30), tiny_gpt2], timeout=300
        )
    )
    assert found == {
        "can read weights": ["owner"],
        "can read prompt": ["client"],
        "on the wire": ["control"],
        "in logs": ["control"],
        "printed": ["client"],
    }
