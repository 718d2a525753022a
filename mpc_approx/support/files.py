"""Reading users' files within a size limit, and writing files atomically."""

import errno
import io
import os
import tempfile
from pathlib import Path
from typing import Any, TypeVar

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


def read_lines(path: PathLike) -> list[str]:
    """The lines that are not blank, without trailing spaces, which are invisible but would change the tokens."""
    lines = [line.rstrip() for line in read_text(path).split("\n") if line.strip()]
    if not lines:
        raise UsageError(f"{path} is empty. Put one entry on each line.")
    return lines


def read_numbers(path: PathLike) -> Any:
    """A .npy array, or text with one number on each line."""
    import numpy as np

    if Path(path).suffix.lower() == ".npy":
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise UsageError(f"Cannot read {path} as a .npy array: {error}. Save it again with numpy.save.") from None
        if getattr(array, "dtype", np.dtype(object)).kind not in "fiu" or array.nbytes > MAX_BYTES:
            raise UsageError(
                f"{path} must hold real numbers, at most {MAX_BYTES // 2**20} MiB of them. Save a sample of floats."
            )
        return array

    def parse(number: int, line: str) -> float:
        try:
            return float(line)
        except ValueError:
            remedy = "Put one number on each line, with a decimal point and no header."
            raise UsageError(f"{path}, line {number}: {line.strip()[:40]!r} is not a number. {remedy}") from None

    lines = enumerate(io.StringIO(read_text(path)), 1)
    return np.fromiter((parse(number, line) for number, line in lines if line.strip()), np.float64)


def require_writable(*paths: PathLike | None) -> None:
    """Refuses before long work what `write_bytes` would refuse after it."""
    for path in filter(None, paths):
        if Path(path).is_dir() or not os.access(Path(path).resolve().parent, os.W_OK):
            raise UsageError(
                f"Cannot write {path}: it is a folder, or its folder is missing or read-only. Choose another path."
            )


def write_text(path: PathLike, text: str, *, private: bool = False) -> None:
    write_bytes(path, text.encode(), private=private)


def write_bytes(path: PathLike, content: bytes, *, private: bool = False) -> None:
    """Replaces the file in one step, so that a failure leaves the old one whole."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise UsageError(f"Cannot write {path}: it is not a regular file. Choose another path.")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # Some file systems say that they are full only now.
            if private:
                draft.chmod(0o600)
            draft.replace(target)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space, or choose another disk." if is_full else "Choose another path."
        raise UsageError(f"Cannot write {path}: {error.strerror}. {remedy}") from None


def validate(kind: type[T], data: object, what: str) -> T:
    """Builds the dataclass `kind` from JSON text or parsed data, or names the first field that is wrong."""
    import pydantic  # It is slow to load, and the kernels' users need no file.

    adapter = pydantic.TypeAdapter(kind)
    try:
        return adapter.validate_json(data) if isinstance(data, str) else adapter.validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        reason = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise UsageError(f"{what}: {field + ': ' if field else ''}{reason}. Correct or replace the file.") from None
