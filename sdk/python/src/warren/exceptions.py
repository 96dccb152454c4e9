"""The errors that are written by hand. `errors` has these, and one for each of the API's codes."""

from typing import ClassVar

from .types import Problem


class WarrenError(Exception):
    """The base of all that this package raises."""


class Unreachable(WarrenError):
    """No server was found, or it did not answer in the time for retries."""


class CommandFailed(WarrenError):
    """From `Result.check`."""

    def __init__(self, message: str, exit_code: int, stdout: str, stderr: str) -> None:
        super().__init__(message)
        self.exit_code, self.stdout, self.stderr = exit_code, stdout, stderr


class ApiError(WarrenError):
    """A refusal, or a failed operation. A code that is newer than this package has no subclass."""

    _by_code: ClassVar[dict[str, type["ApiError"]]] = {}

    def __init_subclass__(cls, code: str) -> None:
        ApiError._by_code[code] = cls

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.code = problem["code"]
        self.detail = problem["detail"]
        self.status = problem["status"]
        self.retryable = problem["retryable"]

    def __str__(self) -> str:
        return self.detail

    @staticmethod
    def of(problem: Problem) -> "ApiError":
        return ApiError._by_code.get(problem["code"], ApiError)(problem)
