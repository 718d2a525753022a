"""Reading users' files within a size limit, and writing files atomically."""

import os
import tempfile
from pathlib import Path
from typing import TypeVar

import pydantic

from mpc_approx.errors import UsageError

T = TypeVar("T")
PathLike = str | os.PathLike[str]
MAX_BYTES = 64 * 2**20


def read_text(path: PathLike) -> str:
    """The UTF-8 text of a file, with its line ends as `\\n`."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB. Use a smaller file.")
    if "\0" in text:
        raise UsageError(f"{path} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return text


def write_text(path: PathLike, text: str, *, private: bool = False) -> None:
    """Replaces the file in one step, so that a failure leaves the old one whole."""
    target = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            draft.write_text(text, encoding="utf-8")
            if private:
                draft.chmod(0o600)
            draft.replace(target)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def validate(kind: type[T], data: object, what: str) -> T:
    """Builds the dataclass `kind` from JSON text or parsed data, or names the first field that is wrong."""
    adapter = pydantic.TypeAdapter(kind)
    try:
        return adapter.validate_json(data) if isinstance(data, str) else adapter.validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        reason = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise UsageError(f"{what}: {field + ': ' if field else ''}{reason}. Correct or replace the file.") from None
