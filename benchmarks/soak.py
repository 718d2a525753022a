"""Holds `mpc-approx serve` under mixed requests, with bad ones, dropped connections and a killed party among them.

    python -m benchmarks.soak --requests 1000

A tiny random GPT-2 runs on three processes over loopback. Each answer is compared with plain JAX. The exit status is 1
after a wrong answer, a hang, or memory that keeps growing.
"""

import argparse
import collections
import contextlib
import http.client
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import mpc_approx
from mpc_approx import party
from mpc_approx.runtime.cluster import ROLES
from tests import models_for_tests

# A request that takes longer has hung. The slowest honest ones set up their programs.
HANG_SECONDS = 300
MAX_GROWTH_MIB = 20
SHARES = {"completion": 0.25, "streamed": 0.15, "chat": 0.15, "bad": 0.35, "dropped": 0.1}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
BAD = [
    (b"{", 400),
    (b"[]", 400),
    (b" " * (2**20 + 1), 413),
    ({"prompt": "w1 " * 100}, 400),
    ({"prompt": ""}, 400),
    ({"prompt": "w1", "max_tokens": 200}, 400),
    ({"prompt": "w1", "logprobs": 3}, 400),
    ({"prompt": [1, 2]}, 400),
    ({"prompt": "w1", "model": "other"}, 404),
]


class Case(NamedTuple):
    prompt: str
    tokens: int
    text: str


def clear_cases(model, tokens, random):
    """Prompts of several lengths whose greedy tokens are far from a tie, so that only one answer is right."""
    cases = []
    for length in 1, 4, 9:
        for _ in range(4):
            prompt = " ".join(random.choice(models_for_tests.WORDS[2:], length))
            ids, margins = models_for_tests.exact_greedy(model, prompt, tokens)
            if min(margins) > 0.1 and model.config.eos_token_id not in ids:
                cases.append(Case(prompt, tokens, model.continuation(prompt, ids)))
    return cases


class Service:
    """The three parties' processes, with the endpoint as the client."""

    def __init__(self, folder, stack):
        self._stack, self._cluster, self.processes = stack, folder / "cluster.toml", {}
        self.address = party.loopback_addresses()[0]
        lines = [f'{role}.address = "{each}"' for role, each in zip(ROLES, party.loopback_addresses(), strict=True)]
        self._cluster.write_text("\n".join(['model = "."', 'network = "local"', *lines]))
        for role in ROLES:
            self.start(role)

    def start(self, role):
        command = ["serve", "--port", self.address.split(":")[1]] if role == "client" else ["party", role, "--quiet"]
        process = subprocess.Popen([sys.executable, "-m", "mpc_approx", *command, "--cluster", self._cluster])
        self.processes[role] = self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def wait_until_listening(self):
        deadline = time.monotonic() + HANG_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(ConnectionRefusedError), self.post(b"{}") as connection:
                return connection.getresponse().read()
            time.sleep(0.5)
        raise TimeoutError("The endpoint did not start.")

    @contextlib.contextmanager
    def post(self, body, path="/v1/completions"):
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=HANG_SECONDS)) as connection:
            content = body if isinstance(body, bytes) else json.dumps(body)
            connection.request("POST", path, content, {"Content-Type": "application/json"})
            yield connection

    def mebibytes(self):
        parents = [psutil.Process(process.pid) for process in self.processes.values()]
        return sum(each.memory_info().rss for parent in parents for each in (parent, *parent.children())) / 2**20


def is_right(service, kind, case, random, meanwhile=lambda: None):
    body = {"max_tokens": case.tokens, "temperature": 0}
    if kind == "bad":
        body, status = BAD[random.integers(len(BAD))]
        with service.post(body) as connection:
            response = connection.getresponse()
            return response.status == status and "error" in json.load(response)
    if kind == "chat":
        body |= {"messages": [{"role": "user", "content": case.prompt}]}
        with service.post(body, "/v1/chat/completions") as connection:
            return json.load(connection.getresponse())["choices"][0]["message"]["content"] == case.text
    with service.post(body | {"prompt": case.prompt, "stream": kind != "completion"}) as connection:
        meanwhile()
        if kind == "dropped":
            if random.random() < 0.5:  # Half go in mid-stream, and half before any answer.
                connection.getresponse().readline()
            return True
        response = connection.getresponse()
        if kind == "completion":
            return json.load(response)["choices"][0]["text"] == case.text
        *events, last = (line.removeprefix(b"data: ") for line in response.read().split(b"\n\n")[:-1])
        return last == b"[DONE]" and "".join(json.loads(each)["choices"][0]["text"] for each in events) == case.text


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=1, help="new tokens for each request")
    parser.add_argument("--victim", choices=("owner", "helper"), default="helper")
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(models_for_tests.save(Path(name), num_hidden_layers=1))
        models_for_tests.edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
        service = Service(folder, stack)
        cases = clear_cases(mpc_approx.load(folder), arguments.tokens, random)
        service.wait_until_listening()

        def kill_and_restart():
            service.processes[arguments.victim].kill()
            service.start(arguments.victim)

        counts, wrong, memory, began = collections.Counter(), 0, [], time.monotonic()
        for number in range(1, arguments.requests + 1):
            kind, case = random.choice(list(SHARES), p=list(SHARES.values())), cases[random.integers(len(cases))]
            if number == arguments.requests // 5:
                killed = time.monotonic()
                wrong += not is_right(service, kind := "completion", case, random, kill_and_restart)
                print(f"Answered {time.monotonic() - killed:.0f} s after the {arguments.victim} was killed", flush=True)
            else:
                wrong += not is_right(service, kind, case, random)
            counts[str(kind)] += 1
            if number % max(arguments.requests // 10, 1) == 0:
                memory.append(service.mebibytes())
                print(
                    f"{number} requests, {wrong} wrong, {memory[-1]:.0f} MiB, {time.monotonic() - began:.0f} s",
                    flush=True,
                )
    growth = memory[-1] - memory[len(memory) * 2 // 5]
    print(f"{dict(counts)}: {wrong} wrong, no hang, {growth:+.1f} MiB in all six processes over the second half")
    return int(wrong > 0 or growth > MAX_GROWTH_MIB)


if __name__ == "__main__":
    sys.exit(main())
