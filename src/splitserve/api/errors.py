"""Refusals and failures, in the shape of OpenAI's error object, or of Anthropic's on its routes."""

import re
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json
from starlette.responses import Response

from splitserve.coordinator.backend import OverloadedError, ServingError, TooLongError, UnavailableError

_UNION_MEMBER = re.compile(r"[\w-]+\[.*\]|str|bool|(?:[A-Z][a-z]+){2,}")
"""How pydantic names, in an error's path, the member of a union that it tried."""

_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ApiError(Exception):
    """An answer other than 200. `param` names the field at fault, and `code` is for programs to match."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers: dict[str, str] = {}

    def body(self) -> dict[str, Any]:
        if self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        # Claude Code shortens its conversation when it reads these words.
        lead = "The prompt is too long. " * (self.code == "context_length_exceeded")
        return {"type": "error", "error": {"type": kind, "message": lead + str(self)}}


class RequestError(ApiError, ValueError):
    """A request that can never be served as it stands. Callers of `LLM` know it as a `ValueError`."""


def error_response(error: ApiError, path: str) -> Response:
    body = error.anthropic_body() if path.startswith("/v1/messages") else error.body()
    return Response(to_json(body), error.status, error.headers, media_type="application/json")


def invalid_field(error: ValidationError) -> RequestError:
    """Name the first field that failed validation. Its value is left out, since it may be huge."""
    errors = error.errors(include_url=False, include_input=False)
    first, place = errors[0], errors[0]["loc"]
    if (steps := _steps(place)) != list(place):
        # Each member of a union reports. The one that got furthest is the one that was meant.
        rivals = (each for each in errors if _steps(each["loc"])[: len(steps)] == steps)
        first = max(rivals, key=lambda each: len(_steps(each["loc"])))
    reason = first["msg"].removeprefix("Value error, ")
    if not place:
        return RequestError(f"{reason}.")
    path = ".".join(str(step)[:64] for step in _steps(first["loc"]))
    return RequestError(f"Invalid '{path}': {reason}.", param=str(place[0]))


def _steps(place: tuple[int | str, ...]) -> list[int | str]:
    return [*place[:1], *(step for step in place[1:] if not _UNION_MEMBER.fullmatch(str(step)))]


def unsupported(field: str, what: str | None = None) -> RequestError:
    message = f"{what or repr(field)} is not supported by this server."
    return RequestError(message, param=field, code="unsupported_parameter")


def serving_failure(error: ServingError) -> ApiError:
    if isinstance(error, OverloadedError):
        refusal = ApiError(str(error), status=429, code="overloaded")
        refusal.headers["retry-after"] = str(error.retry_after_s)
        if not error.worth_retrying:  # or OpenAI's and Anthropic's clients would wait in silence, twice
            refusal.headers["x-should-retry"] = "false"
        return refusal
    if isinstance(error, UnavailableError):
        return ApiError(str(error), status=503, code="unavailable")
    if isinstance(error, TooLongError):
        return RequestError(str(error), code="context_length_exceeded")
    return ApiError(str(error), status=500)


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", status=503, code="unavailable")


def internal_failure() -> ApiError:
    return ApiError("The server failed on this request. Its log has the cause.", status=500)
