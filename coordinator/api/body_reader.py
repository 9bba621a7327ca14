"""Takes a request's body off its connection."""

from starlette.requests import ClientDisconnect, Request

from coordinator.api.errors import ApiError

MAX_BODY_BYTES = 8 * 2**20


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            _check_size(len(body), limit)
    except ClientDisconnect:
        raise ApiError("The request's body was cut short.") from None
    return bytes(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The request's body is larger than the limit of {limit} bytes."
        raise ApiError(message, status=413, code="request_too_large")
