"""The one thread that talks to the parties, and the bounded queue of requests before it."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpc_approx.errors import RunError, UsageError
from mpc_approx.inference.connection import Connect, Connection
from mpc_approx.inference.endpoint.problems import Problem
from mpc_approx.inference.shared import SharedModel

_WATCH_SECONDS = 0.25
# Parties that disagree part at once, and would otherwise meet again without a pause.
_PAUSE_SECONDS = 3


@dataclass(frozen=True)
class Finished:
    result: Any


class Ticket:
    """A request on its way. It is made in the event loop, to which the engine's thread sends its events.

    Attributes:
      events: the parts of a stream, if any, and then `Finished` or a `Problem`.
    """

    def __init__(self, work: Callable[[SharedModel, Ticket], Any]) -> None:
        self.work = work
        self.events: asyncio.Queue[Any] = asyncio.Queue()
        self.has_sent = self.is_abandoned = False
        self._loop = asyncio.get_running_loop()

    def send(self, event: Any) -> None:
        self.has_sent = True
        with contextlib.suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)


class Engine:
    """Runs requests in order, and connects again whenever a party is lost.

    Args:
      connect: joins the other parties.
      capacity: how many requests may wait.
      report: hears of lost parties and unexpected failures, and never any of a request's text.

    Attributes:
      on_fault: called if this party's own set-up is wrong, as with a bad key. Leaving the block then raises that.
    """

    def __init__(self, connect: Connect, capacity: int, report: Callable[[str], None]) -> None:
        self._connection, self._capacity, self._report = Connection(connect, report), capacity, report
        self._waiting: collections.deque[Ticket] = collections.deque()
        self._changed, self._stopping = threading.Condition(), threading.Event()
        self._is_busy, self._last_obstacle = False, ""
        self.on_fault: Callable[[], None] = lambda: None
        self._fault: UsageError | None = None
        self._has_tried = False
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> Engine:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        if self._is_busy:
            self._connection.abort()
        self._thread.join(_PAUSE_SECONDS)  # If idle, it takes leave of the others in good order.
        if self._fault:
            raise self._fault

    @property
    def health(self) -> dict[str, Any]:
        status = "ready" if self._connection.is_up else "connecting"
        return {"status": status, "running": int(self._is_busy), "waiting": len(self._waiting)}

    def submit(self, ticket: Ticket) -> None:
        with self._changed:
            if len(self._waiting) >= self._capacity:
                raise Problem(429, f"The queue is full, with {self._capacity} requests. Try later.", code="queue_full")
            self._waiting.append(ticket)
            self._changed.notify()

    def withdraw(self, ticket: Ticket) -> None:
        """Its caller has gone, or has its answer."""
        with self._changed:
            ticket.is_abandoned = True
            if ticket in self._waiting:
                self._waiting.remove(ticket)

    def _work(self) -> None:
        with self._connection:
            while not self._stopping.is_set():
                if self._connect() and (ticket := self._next()):
                    outcome = self._outcome(ticket)
                    self._is_busy = False
                    ticket.send(outcome)

    def _connect(self) -> bool:
        try:
            self._connection.open()
        except Exception as error:
            if isinstance(error, UsageError) and not self._has_tried:
                self._fault = error
                self._stopping.set()
                self.on_fault()
                return False
            self._note_obstacle(error)
            with self._changed:
                while self._waiting:
                    self._waiting.popleft().send(Problem(503, self._last_obstacle))
            self._stopping.wait(_PAUSE_SECONDS)
            return False
        finally:
            self._has_tried = True
        self._last_obstacle = ""
        return True

    def _note_obstacle(self, error: Exception) -> None:
        obstacle = str(error) if isinstance(error, RunError | UsageError) else f"{type(error).__name__}: {error}"
        if obstacle != self._last_obstacle:
            self._report(obstacle)
        self._last_obstacle = obstacle

    def _next(self) -> Ticket | None:
        with self._changed:
            self._is_busy = bool(self._changed.wait_for(lambda: self._waiting, _WATCH_SECONDS))
            return self._waiting.popleft() if self._is_busy else None

    def _outcome(self, ticket: Ticket) -> Finished | Problem:
        def may_repeat() -> bool:
            return not (ticket.has_sent or ticket.is_abandoned or self._stopping.is_set())

        try:
            return Finished(self._connection.call(lambda shared: ticket.work(shared, ticket), may_repeat=may_repeat))
        except Exception as error:
            problem = Problem.of(error)
            if problem.status >= 500 and not self._stopping.is_set():
                self._report(str(problem))
            return problem
