"""An HTTP error in OpenAI's form."""

from __future__ import annotations

from typing import Any

from mpc_approx.errors import RunError, UsageError


class Problem(Exception):
    """Its message goes only to the caller, as it may quote the request."""

    def __init__(self, status: int, message: str, *, parameter: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.parameter, self.code = status, parameter, code

    @staticmethod
    def of(error: Exception) -> Problem:
        if isinstance(error, Problem):
            return error
        if isinstance(error, UsageError):
            return Problem(400, str(error))
        if isinstance(error, RunError):
            return Problem(503, str(error))
        return Problem(500, f"The request failed with an unexpected {type(error).__name__}.")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}}
