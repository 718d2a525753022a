"""The library's errors and warnings, and what helps to word them."""

import re
from collections.abc import Collection


class UsageError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class UnsupportedError(UsageError):
    """An operation that would leak, fail or come out wrong on SPU."""

    def __init__(self, operation: str, layer: str, problem: str, remedy: str) -> None:
        super().__init__(operation, layer, problem, remedy)
        self.operation, self.layer, self.problem, self.remedy = operation, layer, problem, remedy

    def __str__(self) -> str:
        place = f"in {self.layer!r}" if self.layer else "at the top level"
        return f"The operation {self.operation} {place} {self.problem}. {self.remedy}"


class RunError(RuntimeError):
    """A secure run could not start or finish."""


class ApproximationWarning(UserWarning):
    """`approximate()` did not do what the caller probably expects."""


def require_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise UsageError(f"Unknown {what} {value!r}. Choose from: {', '.join(map(str, choices))}.")


def spu_reason(message: str) -> str:
    """One of SPU's errors on one line, without its stack trace."""
    return " ".join(re.sub(r"^what:\s*|\s*[Ss]tacktrace:.*", "", message, flags=re.DOTALL).split())
