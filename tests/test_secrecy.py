"""What the parties send each other, as SPU's own trace of its links shows it, does not depend on the secrets."""

import collections
import contextlib
import os
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpc_approx
from mpc_approx import layers

# Python runs this in the process that holds the parties, and so the product needs no way to record shares.
TURN_ON_THE_TRACE = """
import os
from spu import libspu

set_up = libspu.logging.setup_logging

def set_up_with_trace(options):
    options.trace_log_path, options.trace_content_length = os.environ["LINK_TRACE"], 2**30
    set_up(options)

libspu.logging.setup_logging = set_up_with_trace
"""
SENT = re.compile(r"key=\S*P2P-\d+:(\d)->(\d), tag=(.*), value=(\w+)\n")
# In truncation, equality and the conversion of bits, a public coin deals out the roles anew at each call.
DEALT_BY_COIN = {
    *("x_plus_a", "y_plus_b", "adjusted_c1", "2to3"),
    *("r_arith", "r_bool", "c_s", "flag_split"),
    *("m0", "m1", "mc", "c2"),
}
OPENED_TO_ALL = {"a2p", "b2p"}
FLUSH_WORDS = 1031


class Message(NamedTuple):
    sender: int
    receiver: int
    tag: str
    content: bytes


class Watched:
    """A session whose messages can be read."""

    def __init__(self, folder, **options):
        (folder / "sitecustomize.py").write_text(TURN_ON_THE_TRACE)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
            patch.setenv("LINK_TRACE", str(folder / "trace"))
            self.session = mpc_approx.Session(**options)
        self._words = self.session.share(np.zeros(FLUSH_WORDS, np.int32))
        self._flush = self.session.compile(jnp.square, self._words)
        self.session.wait()
        self._trace = open(folder / "trace")  # noqa: SIM115

    def close(self):
        self.session.close()
        self._trace.close()

    def messages(self):
        """All that were sent since the last call. The trace is buffered, so three long messages push them out."""
        self.session.run(self._flush, self._words)
        found = SENT.findall(self._trace.read())
        messages = [Message(int(sender), int(to), tag, bytes.fromhex(value)) for sender, to, tag, value in found]
        return [message for message in messages if len(message.content) != 8 * FLUSH_WORDS]

    def runs(self, function, weights, secrets, count):
        """For each secret, the messages of `count` runs. The secrets take turns in a random order."""
        session, runs = self.session, [[] for _ in secrets]
        weights = session.share(weights, "owner")
        program = session.compile(function, weights, session.share(secrets[0]))
        self.messages()
        for which in np.random.default_rng(0).permutation(len(secrets) * count) % len(secrets):
            session.run(program, weights, session.share(secrets[which]))
            runs[which].append(self.messages())
        return runs


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with contextlib.closing(Watched(tmp_path_factory.mktemp("watched"))) as watched:
        yield watched


def traffic(messages):
    """The kinds and sizes of each party's messages, in order. Those that a coin deals out are counted by direction."""
    in_order, dealt = collections.defaultdict(list), collections.Counter()
    for sender, receiver, tag, content in messages:
        if tag in DEALT_BY_COIN:
            dealt[(receiver - sender) % 3, tag, len(content)] += 1
        else:
            in_order[sender, receiver].append((tag, len(content)))
    assert in_order
    return in_order, dealt


def opened_bits(messages):
    """Two bits of each word that is opened, to all three parties or between two that swap their shares of it.

    Shares are added or XORed. Either way, the lowest bit of a word is the XOR of the lowest bits of its shares.
    """
    turns, shares = collections.Counter(), collections.defaultdict(list)
    for sender, receiver, tag, content in messages:
        turns[sender, receiver, tag] += 1
        among = (0, 1, 2) if tag in OPENED_TO_ALL else (min(sender, receiver), max(sender, receiver))
        shares[among, tag, turns[sender, receiver, tag]].append(content)
    return {
        (among, tag, turn, byte): sum(part[byte] for part in parts) % 2
        for (among, tag, turn), parts in shares.items()
        if len(parts) == len(among)
        for byte in range(min(2, *map(len, parts)))
    }


RUNS, EXCEPTIONS, MAX_BITS = 128, 44, 2000


def telling_openings(runs):
    """The tags of opened bits that are fixed, alone or XORed with another, under one secret and not under the other.

    If the openings do not depend on the secret, a given XOR has 44 exceptions under one secret and none under the other
    with a chance below 2^-48, whatever its distribution. For two million XORs, that makes less than 1e-8.
    """
    bits = [[opened_bits(run) for run in each] for each in runs]
    names = sorted(set.intersection(*(set(run) for each in bits for run in each)))
    assert len(names) < MAX_BITS
    signs = [np.array([[1, *(1 - 2 * run[name] for name in names)] for run in each], np.float32) for each in bits]
    one, other = (each.T @ each for each in signs)  # For each two bits: the runs in which they agree, less the rest.
    is_fixed = np.maximum(abs(one), abs(other)) == RUNS
    involved = np.any(is_fixed & (abs(one - other) >= 2 * EXCEPTIONS), axis=0)
    return {name[1] for name, is_involved in zip(names, involved[1:], strict=True) if is_involved}


def assert_hides(watched, function, weights, secrets):
    one, other = watched.runs(function, weights, secrets, 2)
    for run in one[1:] + other:
        assert traffic(run) == traffic(one[0])
    if any(map(opened_bits, one + other)):
        assert not telling_openings(watched.runs(function, weights, secrets, RUNS))


TABLE = np.arange(32, dtype=np.float32).reshape(4, 8)
INDICES = np.int32(0), np.int32(7)
TIED_AND_DISTINCT = np.zeros(6, np.float32), np.arange(6, dtype=np.float32)


@pytest.mark.parametrize(
    ("function", "secrets"),
    [
        pytest.param(lambda x, i: x[1, i], INDICES, id="read"),
        pytest.param(lambda x, i: jax.lax.dynamic_update_slice(x, x[:1, :1], (0, i)), INDICES, id="write"),
        pytest.param(lambda x, i: x.at[:, i].add(1), INDICES, id="scatter"),
        pytest.param(lambda _, x: jax.lax.top_k(x, 2), TIED_AND_DISTINCT, id="top_k"),
        pytest.param(lambda _, x: x.argmax(), TIED_AND_DISTINCT, id="argmax"),
    ],
)
def test_indices_and_ranks_are_hidden(watched, function, secrets):
    assert_hides(watched, mpc_approx.approximate()(function), TABLE, secrets)


@pytest.mark.slow
def test_the_shuffled_permutations_that_a_sort_opens_tell_nothing(watched):
    assert_hides(watched, lambda _, x: jnp.sort(x)[2], TABLE, TIED_AND_DISTINCT)


def test_nothing_is_opened_for_a_table_so_large_that_spus_own_read_would_be_cheaper(watched):
    table, tokens = np.ones((2**20, 1), np.float32), (np.int32([0]), np.int32([2**20 - 1]))
    (one,), (other,) = watched.runs(layers.embed, table, tokens, 1)
    assert traffic(one) == traffic(other)
    assert {tag for _, tag, _, _ in opened_bits(one)} == set()


@pytest.mark.slow
def test_a_generation_sends_the_same_for_any_prompt_and_opens_nothing_to_all(watched, tiny_gpt2):
    generator, runs = mpc_approx.Generator(tiny_gpt2, session=watched.session), []
    watched.messages()
    for seed, prompt in enumerate(["w1", "w50 w50 w9"]):
        generator.generate(prompt, 2, pad_to=3, temperature=0.5 + seed, top_k=3, seed=seed)
        runs.append(watched.messages())
    assert traffic(runs[0]) == traffic(runs[1])
    assert not {message.tag for message in runs[0]} & {*OPENED_TO_ALL, "open_cw"}


def test_these_tests_see_the_leaks_of_stock_spu(tmp_path):
    from mpc_approx.circuit.settings import SpuSettings

    with contextlib.closing(Watched(tmp_path, settings=SpuSettings(baseline=True))) as stock:
        # At each level of its tree, an XOR is fixed by the index's bit, and is a fair coin under the opposite bit.
        # Ten levels that all come out with fewer than 44 exceptions in 128 have a chance below 1e-30.
        runs = stock.runs(lambda x, i: x[i], np.ones(2**10, np.float32), (np.int32(0), np.int32(2**10 - 1)), RUNS)
        assert {"open_cw", "open_cwt"} <= telling_openings(runs)
        # Among equal values, each round of quickselect sheds just one. Distinct ones would need 25 unlucky pivots.
        tied, distinct = np.zeros(50, np.float32), np.arange(50, dtype=np.float32)
        runs = stock.runs(lambda _, x: jax.lax.top_k(x, 25), TABLE, (tied, distinct), 1)
        assert traffic(runs[0][0]) != traffic(runs[1][0])
