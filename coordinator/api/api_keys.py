"""Refuses every request that lacks a key, whatever its route, before its body is read."""

import hashlib
import hmac
from collections.abc import Iterable, Iterator

from starlette.types import ASGIApp, Receive, Scope, Send

from coordinator.api.errors import ApiError, error_response

_OPEN_PATHS = ("/health", "/")
"""The page at the root holds no data, and asks for a key before it fetches any."""


class ApiKeyGuard:
    def __init__(self, app: ASGIApp, keys: Iterable[str]) -> None:
        self._app = app
        # Digests are all of one length, so comparing them does not give away a key's.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = list(_offered_keys(scope))
        if scope["path"] in _OPEN_PATHS or any(map(self._is_known, offered)):
            await self._app(scope, receive, send)
            return
        problem = "The API key is not valid." if offered else "This server needs an API key."
        message = f"{problem} Send one as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
        response = error_response(ApiError(message, status=401, code="invalid_api_key"), scope["path"])
        response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _is_known(self, key: bytes) -> bool:
        digest = hashlib.sha256(key).digest()
        return sum(hmac.compare_digest(digest, known) for known in self._digests) > 0


def _offered_keys(scope: Scope) -> Iterator[bytes]:
    """At most one from each header, so that a request cannot carry a list of guesses."""
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield token.strip()
    if b"x-api-key" in headers:
        yield headers[b"x-api-key"].strip()
