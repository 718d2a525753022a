"""The shipped approximations. `mpc_approx.derivation` derives them."""

from __future__ import annotations

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from mpc_approx.circuit.format import Format
from mpc_approx.fits import curve
from mpc_approx.fits.curve import Line, Piece
from mpc_approx.fits.piecewise import Piecewise

PATH = Path(__file__).with_name("coefficients.json")
PRESETS = ("fast", "default", "precise")
# A longer row sums more errors and more clipped entries, so it gets a more accurate exponential.
SOFTMAX_ROWS = (16, 128, 256, 2048, 65536)


@functools.cache
def _entries() -> dict[str, Any]:
    return json.loads(PATH.read_text(encoding="utf-8"))


@functools.cache
def entry(key: str) -> Piecewise:
    fields = dict(_entries()[key])
    fields["breaks"] = tuple(fields["breaks"])
    fields["pieces"] = tuple(Piece(p["centre"], p["gain"], tuple(p["coefficients"])) for p in fields["pieces"])
    fields["left"], fields["right"] = (fields[side] and Line(**fields[side]) for side in ("left", "right"))
    fields["format"] = Format(**fields["format"])
    return Piecewise(**fields)


@functools.cache
def activation(name: str, preset: str) -> Piecewise:
    return dataclasses.replace(entry(f"{name}/{preset}"), gradient=entry(f"{name}/gradient"))


@functools.lru_cache(maxsize=256)
def exponential_unit(preset: str, depth: float, width: float, slope: float) -> Piecewise:
    """depth·(exp(x/width) − 1) below 0, and slope·x above. The whole ELU family scales one fit, and so its error."""
    unit = entry(f"elu/{preset}")
    scaled = curve.stretched(unit, 1 / width, depth)
    return dataclasses.replace(scaled, right=Line(0.0, slope), max_error=unit.max_error * max(depth, 1))


def half_exp(preset: str, row: int) -> Piecewise:
    """exp(x/2) for x ≤ 0.5, for softmax over rows of this length."""
    return entry(f"softmax/{preset}/{next((n for n in SOFTMAX_ROWS if n >= row), SOFTMAX_ROWS[-1])}")
