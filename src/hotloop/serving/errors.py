"""Errors in the form that OpenAI's clients read."""

from typing import Any

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """`param` is the field of the request that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, _HEADERS.get(status)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def bad_field(param: str, problem: object) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param)


def failure() -> ApiError:
    return ApiError(500, "The server failed. Its log has the cause.")
