"""Refuses unsupported versions with a plain message, before they fail obscurely."""

import functools
import re
import sys

from mpc_approx.errors import UsageError

# The lowest supported version, and the first one above it that is not.
SUPPORTED = {
    "python": ("3.10", "3.12"),
    "jax": ("0.4.26", "0.4.35"),
    "spu": ("0.9.4", "0.10"),
    "flax": ("0.8.4", "0.10.5"),
    "transformers": ("4.57", "5"),
}


@functools.cache
def installed(package: str) -> str:
    from importlib import metadata

    try:
        return ".".join(map(str, sys.version_info[:3])) if package == "python" else metadata.version(package)
    except metadata.PackageNotFoundError:
        return "none"


def require(*packages: str) -> None:
    for package in packages:
        low, high = SUPPORTED[package]
        if not _numbers(low) <= _numbers(installed(package)) < _numbers(high):
            remedy = (
                "Use Python 3.10 or 3.11." if package == "python" else f"Run: pip install '{package}>={low},<{high}'"
            )
            raise UsageError(
                f"mpc-approx needs {package} from {low} to below {high}, and found {installed(package)}. {remedy}"
            )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
