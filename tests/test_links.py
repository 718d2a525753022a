"""The links between hosts, with the three parties on loopback."""

import base64
import concurrent.futures
import contextlib
import http.client
import json

import pytest
from spu import libspu

from mpc_approx import Session
from mpc_approx.runtime import links
from mpc_approx.runtime.cluster import ROLES, Cluster


@contextlib.contextmanager
def connected(cluster, folder):
    def connect(role):
        (folder / role).mkdir(exist_ok=True)
        return links.between_hosts(cluster, role, str(folder / f"{role}.key"), folder / role, pytest.fail)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        ends = list(pool.map(connect, ROLES))
        try:
            yield ends
        finally:
            list(pool.map(lambda end: links.hang_up(end, 30), ends))
            ends.clear()


def send_without_a_certificate(cluster, link_id):
    """Offers the owner a first message from the client, on the link of this name."""
    message = {"sender_rank": 1, "key": f"{link_id}:P2P-1:1->0\x01\x020", "value": base64.b64encode(b"stray").decode()}
    with contextlib.closing(http.client.HTTPConnection(*cluster.owner.endpoint)) as connection:
        path, headers = "/org.interconnection.link.ReceiverService/Push", {"Content-Type": "application/json"}
        connection.request("POST", path, json.dumps(message), headers)
        connection.getresponse().read()


def test_only_who_knows_this_runs_link_is_heard(cluster, tmp_path):
    cluster = Cluster.load(cluster())
    with connected(cluster, tmp_path) as ends:
        earlier = ends[0].id()
        send_without_a_certificate(cluster, earlier)
        assert ends[0].recv(1) == b"stray"  # So the messages below are well formed.
    with connected(cluster, tmp_path) as ends:
        for guess in libspu.link.Desc().id, earlier:
            send_without_a_certificate(cluster, guess)
        ends[1].send(0, "real")
        assert ends[0].recv(1) == b"real"


def test_losing_a_party_when_all_are_done_is_no_failure(cluster):
    cluster = Cluster.load(cluster(tls=False))
    owner, client, helper = sessions = [Session(cluster=cluster, role=role) for role in ROLES]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        try:
            list(pool.map(lambda session: session._call("finish"), sessions))
            client.abort()
            list(pool.map(Session.close, (owner, helper), timeout=60))
            assert all(session.process.poll() is not None for session in sessions)
        finally:
            for session in sessions:
                session.process.kill()
