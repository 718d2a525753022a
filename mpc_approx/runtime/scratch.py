"""The temporary folder, which holds programs while they compile, SPU's log and its sockets."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator

from mpc_approx.errors import RunError
from mpc_approx.support.files import PathLike

_REMEDY = "Free some space, or set TMPDIR to a folder on another disk."
_ALMOST_NOTHING = 2**20


@contextlib.contextmanager
def explained_failures() -> Iterator[None]:
    """Gives a plain message for a failure to write temporary files."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write temporary files: {error.strerror}. {_REMEDY}") from None


def full_disk(folder: PathLike) -> RunError | None:
    """The error to give if the disk is full. A process that fails for that reason may be unable to say so."""
    if shutil.disk_usage(folder).free < _ALMOST_NOTHING:
        return RunError(f"The disk that holds {folder} is full. {_REMEDY}")
    return None
