"""The shipped approximations. `mpc_approx.derivation` derives them."""

from __future__ import annotations

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from mpc_approx.circuit.format import Format
from mpc_approx.fits.piecewise import Line, Piece, Piecewise

PATH = Path(__file__).with_name("coefficients.json")
PRESETS = ("fast", "default", "precise")
# A longer row sums more errors and more clipped entries, so it gets a more accurate exponential.
SOFTMAX_ROWS = (16, 128, 2048, 65536)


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
    fit = entry(f"{name}/{preset}")
    return dataclasses.replace(fit, gradient=fit if name == "exp" else entry(f"{name}/gradient"))


def half_exp(preset: str, row: int) -> Piecewise:
    """exp(x/2) for x ≤ 0, for softmax over rows of this length."""
    return entry(f"softmax/{preset}/{next((n for n in SOFTMAX_ROWS if n >= row), SOFTMAX_ROWS[-1])}")
