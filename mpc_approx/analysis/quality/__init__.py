"""Whether a model's output on SPU is right, and if not, where it went wrong."""

from mpc_approx.analysis.quality.checking import Check, check

__all__ = ["Check", "check"]
