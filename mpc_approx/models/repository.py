"""A folder or a repository on the hub, and the errors of reading from one."""

from __future__ import annotations

import contextlib
import importlib.util
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpc_approx.errors import UsageError


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None

    def find(self, filename: str) -> str | None:
        """The file's local path, after a download if need be, or None if there is no such file."""
        from transformers.utils import cached_file

        with explained(self.name):
            return cached_file(self.name, filename, revision=self.revision, _raise_exceptions_for_missing_entries=False)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        try:
            fields = json.loads(Path(path).read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read {filename} of {self.name!r}: {error}. Restore that file.") from None
        if not isinstance(fields, dict):
            raise UsageError(f"{filename} of {self.name!r} is not a JSON object. Restore that file.")
        return fields


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Quiets transformers, and shortens its errors."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Its readers of weights and vocabularies raise many kinds, down to `Exception`.
        remedy = "Give a hub name such as openai-community/gpt2, or a folder that save_pretrained wrote."
        raise UsageError(f"Cannot load the model {name!r}: {first_line(error)} {remedy}") from None
    finally:
        logging.set_verbosity(verbosity)


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require_torch(reason: str) -> None:
    if not is_installed("torch"):
        raise UsageError(f"{reason}, so it needs PyTorch. Run: pip install 'mpc-approx[torch]'")
