"""A client's connection to the other parties, which is made anew when one of them is lost."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

from mpc_approx.errors import RunError
from mpc_approx.inference.shared import SharedModel

T = TypeVar("T")
Connect = Callable[[], contextlib.AbstractContextManager[SharedModel]]


class Connection:
    """For one thread. A new connection shares the weights again, as the lost party's shares went with it.

    Args:
      connect: joins the other parties, for the length of a `with` block.
      report: hears why a party was lost.
    """

    def __init__(self, connect: Connect, report: Callable[[str], None]) -> None:
        self._connect, self._report = connect, report
        self._stack = contextlib.ExitStack()
        self._shared: SharedModel | None = None

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self.abort()
        self._close()

    @property
    def is_up(self) -> bool:
        shared = self._shared
        return shared is not None and shared.session.is_alive

    def open(self) -> SharedModel:
        """The model in a live session. Raises `RunError` if the others do not come."""
        if self._shared is not None and not self.is_up:
            if self._shared.session.abort.alive:  # It was lost while nothing ran, so nobody has heard why.
                self._report(str(self._shared.session.failure()))
            self._close()
        if self._shared is None:
            self._shared = self._stack.enter_context(self._connect())
        return self._shared

    def call(self, work: Callable[[SharedModel], T], *, may_repeat: Callable[[], bool] = lambda: True) -> T:
        """Does the work, and if a party is lost does it once more. Only once, as the work may be what ended it."""
        shared = self.open()
        try:
            return work(shared)
        except RunError as error:
            self.abort()
            if not may_repeat():
                raise
            self._report(str(error))
        return work(self.open())

    def abort(self) -> None:
        """Ends the session at once, even in mid-run. Any thread may call this."""
        if (shared := self._shared) is not None:
            shared.session.abort()

    def _close(self) -> None:
        self._shared = None
        with contextlib.suppress(RunError):  # With a party lost, there is nobody to take leave of.
            self._stack.close()
