"""The versioned JSON of fits and policies.

Version 2 adds a few fields and one scheme. A file is written as version 1 unless it needs them, so that release 0.1.0
can read it too.
"""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from mpc_approx.fits.curve import Curve
from mpc_approx.support import files

Fit = TypeVar("Fit", bound=Curve)
Version = Literal[1, 2]
# These are left out unless they are set.
_FIELDS_OF_VERSION_2 = ("domain", "formula", "wide")


@dataclass(frozen=True)
class _FitFile(Generic[Fit]):
    kind: Literal["mpc-approx fit"]
    version: Version
    fit: Fit


def to_json(kind: str, content: object) -> str:
    """A file with the fields of a dictionary or dataclass, in the lowest version that can express them."""
    version = 1

    def as_fields(record: object) -> dict[str, object]:
        nonlocal version
        assert dataclasses.is_dataclass(record)
        fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
        for name in _FIELDS_OF_VERSION_2:
            if fields.get(name):
                version = 2
            else:
                fields.pop(name, None)
        if fields.get("scheme") == "factored":
            version = 2
        return fields

    plain = json.loads(json.dumps(content, default=as_fields))
    return json.dumps({"kind": kind, "version": version, **plain}, indent=1) + "\n"


def load_fit(kind: type[Fit], path: files.PathLike) -> Fit:
    layout = _FitFile[kind]  # type: ignore[valid-type]
    return files.validate(layout, files.read_text(path), f"{path} is not a fit that this release reads").fit
