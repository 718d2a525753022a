"""The cluster file that all parties share."""

from __future__ import annotations

import dataclasses
import ipaddress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tomli

from mpc_approx.circuit.cost import as_network
from mpc_approx.errors import UsageError
from mpc_approx.support import files

# In the order of their ranks.
ROLES = ("owner", "client", "helper")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Party:
    address: str
    certificate: str = ""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    def __post_init__(self) -> None:
        host, _, port = self.address.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise UsageError(f"The address {self.address!r} must be host:port, such as 127.0.0.1:9301")

    @property
    def endpoint(self) -> tuple[str, int]:
        host, _, port = self.address.rpartition(":")
        return host.strip("[]"), int(port)

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.endpoint[0])


@dataclass(frozen=True)
class Cluster:
    """Paths in the file are relative to its folder."""

    # A hub name or a folder, for the model's configuration and tokenizer. Only the owner needs weights. A cluster
    # that runs a function of its own names none.
    model: str
    owner: Party
    client: Party
    helper: Party
    # A preset's name or a saved policy.
    policy: str = "default"
    allow_plaintext: bool = False
    # How long to wait for the others to start, and how long one may be silent.
    connect_seconds: float = 120
    silence_seconds: float = 30
    # The model's branch, tag or commit on the hub.
    revision: str = ""
    # What to compile for. Without it, the parties measure their links.
    network: str = ""
    # Whether to use wide circuits. With "if needed", the owner tells the others whether its weights need them.
    wide: bool | Literal["if needed"] = False

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012

    def __post_init__(self) -> None:
        if len({party.endpoint for party in self.parties}) < len(ROLES):
            raise UsageError("Each party needs an address of its own")
        if len({bool(party.certificate) for party in self.parties}) > 1:
            raise UsageError("Give a certificate for every party, or for none")
        if not (self.uses_tls or self.allow_plaintext or all(party.is_loopback for party in self.parties)):
            raise UsageError(
                "Links between hosts need TLS, or anyone who sees them can rebuild the secrets. Give each party a "
                "certificate (see `mpc-approx certificate`), or set allow_plaintext = true on a network that you trust"
            )
        if not (1 <= self.connect_seconds <= 86400 and 3 <= self.silence_seconds <= 86400):
            raise UsageError("connect_seconds must be from 1, and silence_seconds from 3, up to 86400")
        if self.network:
            as_network(self.network)

    @property
    def parties(self) -> list[Party]:
        return [self.owner, self.client, self.helper]

    def party(self, role: str) -> Party:
        return self.parties[ROLES.index(role)]

    @property
    def uses_tls(self) -> bool:
        return bool(self.owner.certificate)

    @staticmethod
    def load(path: files.PathLike) -> Cluster:
        try:
            data = tomli.loads(files.read_text(path))
        except (tomli.TOMLDecodeError, RecursionError) as error:
            raise UsageError(f"{path} is not valid TOML: {error}. Correct that line.") from None
        cluster, folder = files.validate(Cluster, {"model": "", **data}, str(path)), Path(path).resolve().parent

        def beside(name: str) -> str:
            return str(folder / name) if name and (folder / name).exists() else name

        parties = {
            role: Party(party.address, beside(party.certificate))
            for role, party in zip(ROLES, cluster.parties, strict=True)
        }
        return dataclasses.replace(cluster, model=beside(cluster.model), policy=beside(cluster.policy), **parties)  # type: ignore[arg-type]
