"""Counting what the parties send, which SPU tells only in its log."""

from __future__ import annotations

import re
from pathlib import Path

from spu import libspu

from mpc_approx.circuit.cost import Cost
from mpc_approx.errors import RunError
from mpc_approx.runtime import scratch

_SUMMARY = re.compile(rb"Link details: total send bytes (\d+), recv bytes \d+, send actions (\d+)")
_MAX_BYTES = 2**18


class TrafficLog:
    """Sends SPU's log, for this whole process, to a file that stays small."""

    def __init__(self, path: Path) -> None:
        options = libspu.logging.LogOptions()
        options.enable_console_logger, options.system_log_path = False, str(path)
        options.max_log_file_size = 2**62  # If SPU moved on to a new file, we would still be reading the old one.
        libspu.logging.setup_logging(options)
        self._folder = path.parent
        self._file = open(path, "rb+", buffering=0)  # noqa: SIM115

    def of_last_run(self, parties: int) -> Cost:
        """The bytes of these parties together, and the messages of the busiest. Call it after every run."""
        costs = [Cost(int(sent), int(messages)) for sent, messages in _SUMMARY.findall(self._file.read())]
        if self._file.tell() > _MAX_BYTES:
            self._file.seek(0)
            self._file.truncate()  # SPU appends, so it starts again from here too.
        if len(costs) != parties:
            raise scratch.full_disk(self._folder) or RunError(
                "SPU did not log its traffic. Use a version of SPU that is supported."
            )
        return Cost(sum(cost.bytes for cost in costs), max(cost.messages for cost in costs))
