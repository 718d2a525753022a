"""Compiled programs on disk, so that a repeated job compiles nothing.

A program holds no input and no weight, but it does hold every constant of its function. So each file is encrypted under
a hash of its own source: only a process that has the source already can read it, and a damaged file is noticed.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import zlib
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from mpc_approx.errors import UsageError
from mpc_approx.support import files

MAX_BYTES = 256 * 2**20
_SUFFIX = ".program"
_NONCE_BYTES = 12


def folder() -> Path | None:
    """Where programs are kept. An empty MPC_APPROX_CACHE keeps none."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mpc-approx")
    chosen = os.environ.get("MPC_APPROX_CACHE", default)
    return Path(os.path.expanduser(chosen), "programs") if chosen else None


class Entry:
    """The place for the program that `source` compiles to. The source must hold all that shapes the program."""

    def __init__(self, source: bytes) -> None:
        digest, parent = hashlib.sha512(source).digest(), folder()
        self._path = parent / f"{digest[:32].hex()}{_SUFFIX}" if parent else None
        self._cipher = AESGCM(digest[32:])

    def read(self) -> str | None:
        if self._path is None:
            return None
        try:
            content = self._path.read_bytes()
            packed = self._cipher.decrypt(content[:_NONCE_BYTES], content[_NONCE_BYTES:], None)
        except (OSError, InvalidTag, ValueError):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)  # The programs that were used longest ago go first.
        return zlib.decompress(packed).decode()

    def write(self, text: str) -> None:
        """Keeps the program if it can. A full or read-only disk only costs the next job its compilation."""
        if self._path is None:
            return
        nonce = os.urandom(_NONCE_BYTES)
        content = nonce + self._cipher.encrypt(nonce, zlib.compress(text.encode(), 1), None)
        if len(content) > MAX_BYTES:
            return
        with contextlib.suppress(OSError, UsageError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _shrink(self._path.parent, MAX_BYTES - len(content))
            files.write_bytes(self._path, content, private=True)


def _shrink(parent: Path, limit: int) -> None:
    """Keeps the most recently used programs that fit in `limit` bytes."""
    found = {}
    for path in parent.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be shrinking the folder too.
            found[path] = path.stat()
    total = 0
    for path in sorted(found, key=lambda path: found[path].st_mtime_ns, reverse=True):
        total += found[path].st_size
        if total > limit:
            path.unlink(missing_ok=True)
