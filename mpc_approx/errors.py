"""The library's errors and warnings, and what helps to word them."""

import re
from collections.abc import Collection


class UsageError(ValueError):
    """Bad input. The message names the cause and the remedy."""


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
