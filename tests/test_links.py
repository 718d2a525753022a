"""Sessions that form a cluster, with all three parties on loopback."""

import concurrent.futures
import contextlib
import dataclasses
import os
import socket
import ssl
import stat
import threading
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

from mpc_approx import RunError, Session, UsageError, party
from mpc_approx.circuit.cost import LOCAL, NETWORKS, Network
from mpc_approx.runtime import certificates, peers, probe, streams
from mpc_approx.runtime.cluster import ROLES, Cluster, Party

X = np.arange(4, dtype=np.float32)


def new_cluster(folder, tls=True):
    folder.mkdir(exist_ok=True)
    listed = [str(certificates.create(role, folder)[0]) if tls else "" for role in ROLES]
    return Cluster("no model", *map(Party, party.loopback_addresses(), listed))


def key_of(certificate):
    return certificate and str(Path(certificate).with_suffix(".key"))


class Parties:
    """Calling it calls a function with each party's session and role, all at once."""

    def __init__(self, cluster):
        self.cluster, self.pool = cluster, concurrent.futures.ThreadPoolExecutor(3)
        self.sessions = [
            Session(cluster=cluster, role=role, key=key_of(cluster.party(role).certificate)) for role in ROLES
        ]

    def start(self, function):
        return [self.pool.submit(function, *each) for each in zip(self.sessions, ROLES, strict=True)]

    def __call__(self, function):
        return [future.result(120) for future in self.start(function)]

    def errors(self, function):
        return [future.exception(120) for future in self.start(function)]

    def close(self):
        for session in self.sessions:
            session.abort()


@pytest.fixture(scope="module")
def started():
    clusters = []
    yield clusters
    for parties in clusters:
        parties.close()


@pytest.fixture
def parties(started, tmp_path):
    """A cluster with TLS, which serves one test after another until one ends it."""
    if not (started and all(session.abort.alive for session in started[-1].sessions)):
        started.append(Parties(new_cluster(tmp_path / "keys")))
        started[-1](lambda session, _: session.wait())
    return started[-1]


def square(session, role):
    return session(lambda x: x * x)(X if role == "client" else jax.ShapeDtypeStruct(X.shape, X.dtype))


def assert_squares(parties):
    owner, client, helper = parties(square)
    assert owner is helper is None
    np.testing.assert_allclose(client, X * X, atol=1e-4)


def answer(endpoint, message, certificate=None):
    """What a port answers to a message, over TLS if there is a certificate ("" for TLS without one)."""
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.create_connection(endpoint, timeout=60))
        try:
            if certificate is not None:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                if certificate:
                    context.load_cert_chain(certificate, key_of(certificate))
                connection = stack.enter_context(context.wrap_socket(connection))
            connection.sendall(message)
            return connection.recv(100)
        except (ssl.SSLError, ConnectionError):
            return b""


def test_only_a_peer_with_its_own_certificate_is_answered(parties, tmp_path):
    cluster, greeting = parties.cluster, peers._greeting("client", "owner", "spu")
    port, unlisted = cluster.owner.endpoint, str(certificates.create("client", tmp_path)[0])
    assert answer(port, greeting, cluster.client.certificate) == b"+"  # So the greeting is well formed.

    stop, results = threading.Event(), []

    def keep_running(session, role):
        while not session.exchange(stop.is_set() and bool(results))["client"]:
            if (result := square(session, role)) is not None:
                results.append(result)

    running = parties.start(keep_running)
    try:
        for certificate in "", unlisted, cluster.helper.certificate, cluster.owner.certificate:
            assert answer(port, greeting, certificate) == b""
        for message in greeting, b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n":
            assert answer(port, message)[:1] in (b"", b"\x15")  # At most an alert of TLS.
        with contextlib.ExitStack() as stack:
            for _ in range(100):
                stack.enter_context(socket.create_connection(port))
            assert answer(port, greeting, cluster.client.certificate) == b"+"
    finally:
        stop.set()
    assert [future.exception(120) for future in running] == [None] * 3
    np.testing.assert_allclose(results, [X * X] * len(results), atol=1e-4)


def test_spus_server_is_off_the_network(parties):
    for session, listed in zip(parties.sessions, parties.cluster.parties, strict=True):
        worker = psutil.Process(session.process.pid)
        assert [tuple(each.laddr) for each in worker.net_connections() if each.status == "LISTEN"] == [listed.endpoint]
        assert stat.S_ISSOCK(os.stat(Path(worker.cwd(), "own.socket")).st_mode)
        assert os.stat(worker.cwd()).st_mode & 0o077 == 0


def test_a_party_sends_nothing_to_a_peer_at_anothers_address(tmp_path):
    cluster = new_cluster(tmp_path)
    posing = dataclasses.replace(cluster, helper=Party(cluster.helper.address, cluster.client.certificate))
    peers.Peers(posing, "helper", key_of(cluster.client.certificate)).serve({"spu": lambda *_: None})
    owner = peers.Peers(cluster, "owner", key_of(cluster.owner.certificate))
    with pytest.raises(ConnectionError, match="certificate is not the helper's"), owner.call("helper", "spu"):
        pass


def test_a_tls_stream_carries_both_directions_at_once(tmp_path, random):
    cluster = new_cluster(tmp_path)
    owner, client = (peers.Peers(cluster, role, key_of(cluster.party(role).certificate)) for role in ROLES[:2])
    owner.serve({"echo": lambda _, stream: [stream.send(data) for data in iter(stream.receive, None)]})
    messages = [random.bytes(size) for size in (1, 2**14, 2**14 + 1, 2**24, 7)]
    with client.call("owner", "echo") as stream, concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert isinstance(stream, streams.TlsStream)
        pool.map(stream.send, messages)
        echoed = bytearray()
        while len(echoed) < sum(map(len, messages)):
            echoed += stream.receive()
    assert echoed == b"".join(messages)


def test_an_array_that_is_shared_in_parts_comes_back(parties, random):
    table = random.integers(-1000, 1000, 2**22 + 5, np.int32)
    results = parties(lambda session, _: session.reveal(session.share(table, "owner"), "helper"))
    np.testing.assert_array_equal(results[2], table)


def test_a_refused_array_leaves_the_cluster_in_step(parties):
    errors = parties.errors(lambda session, role: session.share([X, np.float32("nan" if role == "client" else 0)]))
    assert all(isinstance(error, UsageError) for error in errors)
    assert ["NaN" in str(error) for error in errors] == [False, True, False]
    assert_squares(parties)


def test_the_parties_agree_on_their_network(parties):
    owner, client, helper = parties(lambda session, _: session.measure_network())
    assert owner == client == helper
    assert owner == LOCAL or owner.round_trip_seconds in probe.ROUND_TRIPS
    assert_squares(parties)


@pytest.mark.parametrize(
    ("worst", "on_loopback", "expected"),
    [
        (Network(2e9, 1e-4), True, LOCAL),
        (Network(3e9, 2e-4), False, NETWORKS["lan"]),
        (Network(250e6, 0.025), False, NETWORKS["wan"]),
        (Network(900e6, 0.150), True, NETWORKS["wan"]),
        (Network(10e6, 0.003), False, Network(40e6, 0.004)),
    ],
)
def test_the_worst_link_decides_the_class(worst, on_loopback, expected):
    assert probe.classify([Network(1e10, 1e-5), worst], on_loopback=on_loopback) == expected


def test_a_restarted_party_is_noticed_at_once_and_joins_only_a_new_cluster(tmp_path):
    cluster = dataclasses.replace(new_cluster(tmp_path, tls=False), silence_seconds=3600)
    with contextlib.closing(Parties(cluster)) as parties:
        parties(lambda session, _: session.wait())
        parties.sessions[2].abort()
        parties.sessions[2] = Session(cluster=cluster, role="helper")

        def start_anew_when_told(session, role):
            if role != "helper":
                with pytest.raises(RunError, match="has started anew"):
                    square(session, role)
                parties.sessions[ROLES.index(role)] = Session(cluster=cluster, role=role)

        parties(start_anew_when_told)
        assert_squares(parties)


def test_programs_and_public_values_are_compared(parties):
    def scale(session, role):
        x, factor = session.share(X), session.share(np.int32(role == "owner"), public=True)
        session.run(
            session.compile(lambda x, factor: x * factor * (3 if role == "helper" else 2), x, factor), x, factor
        )

    for error in parties.errors(scale):
        assert isinstance(error, RunError)
        assert "disagree on the program (owner: " in str(error)
        assert "the values of public ones" in str(error)


def test_a_party_that_is_far_behind_is_not_lost_and_one_that_leaves_is_named(tmp_path):
    cluster = dataclasses.replace(new_cluster(tmp_path, tls=False), silence_seconds=3)
    with contextlib.closing(Parties(cluster)) as parties:

        def reveal_to_a_late_helper(session, role):
            shared = session.share([X] * 30, "owner")
            session.wait()
            threading.Event().wait(5 if role == "helper" else 0)
            return session.reveal(shared, "helper")

        np.testing.assert_array_equal(parties(reveal_to_a_late_helper)[2], [X] * 30)

        errors = parties.errors(lambda session, role: session.close() if role == "client" else session.exchange(1))
        assert errors[1] is None
        assert all("client has closed its session" in str(error) for error in errors[::2])
