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
        return f"The operation {self.operation} {_place(self.layer)} {self.problem}. {self.remedy}"


class RangeError(UsageError):
    """The weights cannot be proven to keep a value within the range of a narrow circuit."""

    def __init__(self, what: str, layer: str) -> None:
        super().__init__(what, layer)
        self.what, self.layer = what, layer

    def __str__(self) -> str:
        return (
            f"These weights are too large to prove that {self.what} {_place(self.layer)} stays within the range of our "
            "narrow circuits. Use the wide ones, which are as accurate but send more: pass policy=Policy(wide=True), "
            "or in a cluster file set wide = true."
        )


class RunError(RuntimeError):
    """A secure run could not start or finish."""


class ApproximationWarning(UserWarning):
    """`approximate()` did not do what the caller probably expects."""


def _place(layer: str) -> str:
    return f"in {layer!r}" if layer else "at the top level"


def require_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise UsageError(f"Unknown {what} {value!r}. Choose from: {', '.join(map(str, choices))}.")


def spu_reason(message: str) -> str:
    """One of SPU's errors on one line, without its stack trace."""
    return " ".join(re.sub(r"^what:\s*|\s*[Ss]tacktrace:.*", "", message, flags=re.DOTALL).split())
