"""How SPU is configured."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from mpc_approx.circuit.format import Format
from mpc_approx.errors import require_choice
from mpc_approx.support import versions

PARTIES = {"aby3": 3, "semi2k": 3, "cheetah": 2}


@dataclass(frozen=True)
class SpuSettings:
    protocol: str = "aby3"
    format: Format = field(default_factory=Format)
    # Only stock functions depend on the next two, and published recipes set them.
    exp_squarings: int = 8
    invert_before_broadcast: bool = False
    # Whether programs only show how stock SPU behaves on test data, and so may hold operations that leak.
    baseline: bool = False

    def __post_init__(self) -> None:
        require_choice("protocol", self.protocol, PARTIES)
        versions.require("spu")

    @property
    def parties(self) -> int:
        return PARTIES[self.protocol]

    def runtime_config(self) -> Any:
        from spu import libspu

        config = libspu.RuntimeConfig(
            getattr(libspu.ProtocolKind, self.protocol.upper()),
            getattr(libspu.FieldType, f"FM{self.format.ring_bits}"),
            self.format.fraction_bits,
        )
        config.fxp_exp_iters = self.exp_squarings
        config.enable_pphlo_profile = True  # The only way to learn the traffic.
        return config
