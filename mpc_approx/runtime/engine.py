"""How SPU is configured, and compiling for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mpc_approx import versions
from mpc_approx.errors import require_choice
from mpc_approx.fixed_point import Format

PARTIES = {"aby3": 3, "semi2k": 3, "cheetah": 2}


@dataclass(frozen=True)
class Engine:
    protocol: str = "aby3"
    format: Format = field(default_factory=Format)
    # Only stock functions depend on the last two, and published recipes set them.
    exp_squarings: int = 8
    invert_before_broadcast: bool = False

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

    def compile(
        self, function: Callable[..., Any], arguments: Sequence[Any], public: Sequence[bool]
    ) -> tuple[bytes, Any]:
        """SPU's program text, and the shapes of the results. `public` has an entry for each leaf of `arguments`."""
        from spu import libspu
        from spu.utils import frontend

        def program(*given: Any) -> Any:  # A new function each time, so that JAX's cache cannot hide a changed policy.
            return function(*given)

        options = libspu.CompilerOptions(enable_optimize_denominator_with_broadcast=self.invert_before_broadcast)
        visibility = [libspu.Visibility.VIS_PUBLIC if flag else libspu.Visibility.VIS_SECRET for flag in public]
        executable, result = frontend.compile(
            frontend.Kind.JAX, program, arguments, {}, [], visibility, lambda _: [], copts=options
        )
        return executable.code, result
