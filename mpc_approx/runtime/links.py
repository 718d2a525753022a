"""SPU's links: in memory between threads, or through tunnels between hosts.

SPU's server, brpc, parses whatever reaches it, in the process that holds the shares. So it listens only on a Unix
socket in a private folder, and takes each peer to be another such socket. Threads carry the bytes between the hosts:

    SPU → helper.socket → TLS → the helper's port → own.socket → the helper's SPU
"""

from __future__ import annotations

import functools
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from spu import libspu

from mpc_approx.circuit.cost import Network
from mpc_approx.errors import RunError
from mpc_approx.runtime import heartbeat, probe
from mpc_approx.runtime.cluster import ROLES, Cluster
from mpc_approx.runtime.peers import Peers, accept_forever
from mpc_approx.runtime.streams import Stream, splice

# A slow step is not a failure, so receiving never times out in practice. Heartbeats tell the two apart.
_FOREVER_MS = 20 * 24 * 3600 * 1000
_SERVICE = "spu"
_LEAVING = "leaving"  # No party can say this in an exchange, as it is not JSON.
_OWN_SOCKET = "own.socket"
# A sender of shares waits for a receipt after this many bytes, or a slow network would pile them up in its memory.
_RECEIPT_BYTES = 2**25


def in_memory(rank: int, parties: int) -> libspu.link.Context:
    description = libspu.link.Desc()
    description.recv_timeout_ms = _FOREVER_MS
    for each in range(parties):
        description.add_party(f"party{each}", f"thread{each}")
    return libspu.link.create_mem(description, rank)


class ClusterLink:
    """Connects one party to the other two. It moves this process into `folder`, which must be private.

    Attributes:
      context: the link for SPU's runtime.
    """

    def __init__(self, cluster: Cluster, role: str, key: str, folder: Path, fail: Callable[[str], None]) -> None:
        self._peers = peers = Peers(cluster, role, key)
        os.chdir(folder)  # A socket's path may have only about 100 bytes, which the folder's own could exceed.
        self._heartbeat = heartbeat.Heartbeat(peers, fail)
        peers.serve({_SERVICE: self._tunnel_in, heartbeat.SERVICE: self._heartbeat.listen, probe.SERVICE: probe.answer})
        for peer in peers.others:
            listener = socket.create_server(f"{peer}.socket", family=socket.AF_UNIX)
            accept_forever(listener, functools.partial(self._tunnel_out, peer))
        self._heartbeat.start()
        self.context = libspu.link.create_brpc(_description(role), ROLES.index(role))
        self._sent, self._received = [0] * len(ROLES), [0] * len(ROLES)

    def send_share(self, rank: int, share: libspu.Share) -> None:
        chunks = share.share_chunks
        for message in (str(len(chunks)), share.meta, *chunks):
            self.context.send_async(rank, message)
        self._sent[rank] += sum(map(len, chunks))
        if self._sent[rank] > _RECEIPT_BYTES:
            self.context.recv(rank)
            self._sent[rank] = 0

    def receive_share(self, rank: int) -> libspu.Share:
        count, share = int(self.context.recv(rank)), libspu.Share()
        share.meta = self.context.recv(rank)
        share.share_chunks = chunks = [self.context.recv(rank) for _ in range(count)]
        self._received[rank] += sum(map(len, chunks))
        if self._received[rank] > _RECEIPT_BYTES:
            self.context.send_async(rank, "received")
            self._received[rank] = 0
        return share

    def exchange(self, text: str) -> list[str]:
        """What each party says, in the order of their ranks."""
        said = self.context.all_gather(text)
        if _LEAVING in said:
            self._heartbeat.finish()
            raise RunError(
                f"The {ROLES[said.index(_LEAVING)]} has closed its session. All parties must make the same calls."
            )
        return said

    def finish(self) -> None:
        """Returns once no party needs another message, so that this process may end."""
        self.context.all_gather(_LEAVING)
        self._heartbeat.finish()

    def measure(self) -> Network:
        return probe.measure(self._peers)

    def _tunnel_out(self, peer: str, from_spu: socket.socket) -> None:
        with self._peers.call(peer, _SERVICE) as stream:
            stream.send(self._heartbeat.formed_roster())
            stream.receive_exactly(1)
            splice(Stream(from_spu), stream)

    def _tunnel_in(self, peer: str, stream: Stream) -> None:
        # A peer that has yet to hear of our restart still sends messages about shares that we never had.
        if stream.receive_exactly(heartbeat.ROSTER_BYTES) != self._heartbeat.formed_roster():
            return
        with socket.socket(socket.AF_UNIX) as to_spu:
            while to_spu.connect_ex(_OWN_SOCKET):  # Our server is about to start.
                time.sleep(0.02)
            stream.send(b"+")
            splice(stream, Stream(to_spu))


def _description(role: str) -> libspu.link.Desc:
    description = libspu.link.Desc()
    for name in ROLES:
        description.add_party(name, f"unix:{_OWN_SOCKET}" if name == role else f"unix:{name}.socket")
    description.recv_timeout_ms = description.http_timeout_ms = _FOREVER_MS
    # When SPU runs out of retries it ends the process without a word, so only our own deadlines may give up.
    description.connect_retry_times = description.retry_opts.max_retry = 10**6
    description.connect_retry_interval_ms = description.retry_opts.retry_interval_ms = 200
    description.retry_opts.retry_interval_incr_ms = 0
    description.http_max_payload_size = 8 * 2**20
    # Otherwise each message is acknowledged by a second request, which doubles the tunnels' work. A message that is
    # sent again after a broken connection does no harm, as each has a name of its own and is read once.
    description.disable_msg_seq_id = True
    return description
