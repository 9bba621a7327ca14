"""Sends a batch's requests. Only what a request itself has caused becomes its result."""

import asyncio
import io
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import aiohttp

from splitserve.batch.input_file import BatchError, BatchRequest
from splitserve.batch.output_file import Outcome
from splitserve.batch.provenance import UNKNOWN, Revision, changes, ready_revisions
from splitserve.client.connection import Connection
from splitserve.client.session import NETWORK_ERRORS, describe
from splitserve.client.terminal import printable
from splitserve.errors import SetupError

_FIRST_WAIT_S = 0.1
_LONGEST_WAIT_S = 5.0
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)
_TRIES_ON_500 = 3
_AWAY = (408, 502, 503, 504)
"""A 408 says that the way to the server was slow, and nothing of the request."""
_REVISION_HEADER = "x-splitserve-revision"


class _Response(NamedTuple):
    """As a result holds it."""

    status_code: int
    request_id: str
    body: Any


class _Backoff:
    """Waits longer before each try, and gives up on a server that stays away."""

    def __init__(self, limit_s: float, problem: str) -> None:
        self._limit_s, self._problem = limit_s, problem
        self._wait_s = _FIRST_WAIT_S
        self._away_since: float | None = None

    async def wait(self, away: str | None) -> None:
        self._away_since = None if away is None else self._away_since or time.monotonic()
        if self._away_since and time.monotonic() - self._away_since >= self._limit_s:
            raise SetupError(f"{self._problem} for {self._limit_s:g} s: {printable(away or '')[:300]}")
        await asyncio.sleep(self._wait_s * random.uniform(0.5, 1))
        self._wait_s = min(2 * self._wait_s, _LONGEST_WAIT_S)


class Sender:
    """Its methods raise `SetupError` if the server stays away, refuses the key or comes back changed."""

    def __init__(self, connection: Connection, timeout_s: float) -> None:
        self._connection, self._url = connection, connection.url
        self._timeout_s = timeout_s
        self._revision = UNKNOWN
        self._outages = 0
        self._outages_checked = 0
        self._checking = asyncio.Lock()

    async def ready_revisions(self) -> list[Revision]:
        backoff = _Backoff(self._timeout_s, f"{self._url} has not been ready")
        async with self._connection.session(_TIMEOUT) as session:
            while isinstance(ready := await self._ask_for_revisions(session), str):
                await backoff.wait(ready)
        return ready

    async def send_all(
        self,
        requests: Iterator[tuple[str, BatchRequest]],
        revision: Revision,
        concurrency: int,
        deliver: Callable[[str, BatchRequest, Outcome], None],
    ) -> None:
        async def work() -> None:
            for key, request in requests:
                deliver(key, request, await self._send(session, request))

        self._revision = revision
        async with self._connection.session(_TIMEOUT) as session:
            if revision.name:
                session.headers[_REVISION_HEADER] = revision.name
            workers = [asyncio.create_task(work()) for _ in range(concurrency)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)

    async def _send(self, session: aiohttp.ClientSession, request: BatchRequest) -> Outcome:
        backoff = _Backoff(self._timeout_s, f"{self._url} has not served line {request.line}")
        tries = itertools.count(1)
        while True:
            answer = await self._request(session, "POST", request.url, request.body)
            if isinstance(answer, str):
                self._outages += 1
                await backoff.wait(answer)
            elif answer.status_code == 401:
                raise SetupError(f"{self._url}{request.url} answered 401: give a valid key in --api-key.")
            elif answer.status_code == 429 or (answer.status_code == 500 and next(tries) < _TRIES_ON_500):
                await backoff.wait(None)
            elif away := await self._check_after_outage(session):
                await backoff.wait(away)
            else:
                succeeded = answer.status_code == 200 and isinstance(answer.body, dict)
                error = None if succeeded else _error_of(answer)
                return Outcome(answer._asdict(), error, self._revision.provenance)

    async def _check_after_outage(self, session: aiohttp.ClientSession) -> str | None:
        """A server that was away may have come back with another model. Returns why that cannot be told."""
        async with self._checking:
            outages, (name, before) = self._outages, self._revision
            if name is None or outages == self._outages_checked:
                return None
            if isinstance(ready := await self._ask_for_revisions(session), str):
                return ready
            if (now := dict(ready).get(name)) is None:
                return f"/cluster shows no traffic to the revision {name}."
            if changed := changes(before, now):
                raise SetupError(f"What answers at {self._url} has changed: {printable(changed)}.")
            self._outages_checked = outages
            return None

    async def _ask_for_revisions(self, session: aiohttp.ClientSession) -> list[Revision] | str:
        """Those that are ready, or why the server is away. A gateway may pass on /v1 alone."""
        answer = await self._request(session, "GET", "/cluster")
        if isinstance(answer, str):
            return answer
        if answer.status_code in (429, 500):
            return _error_of(answer).message
        return ready_revisions(answer.body) or "No node is ready."

    async def _request(
        self, session: aiohttp.ClientSession, method: str, path: str, body: bytes | None = None
    ) -> _Response | str:
        """The answer, or why the server is away."""
        url = self._url + path
        # As a file, since aiohttp warns of large bodies that are bytes.
        payload = None if body is None else aiohttp.BytesIOPayload(io.BytesIO(body))
        try:
            async with session.request(method, url, data=payload, allow_redirects=False) as response:
                data = await response.read()
        except NETWORK_ERRORS as error:
            return describe(error)
        try:
            parsed = json.loads(data)
        except (ValueError, RecursionError):
            parsed = data[:1000].decode(errors="replace")
        answer = _Response(response.status, response.headers.get("x-request-id", ""), parsed)
        return _error_of(answer).message if answer.status_code in _AWAY else answer


def _error_of(answer: _Response) -> BatchError:
    error = answer.body.get("error") if isinstance(answer.body, dict) else None
    if isinstance(error, dict):
        return BatchError(str(error.get("code") or error.get("type")), str(error.get("message")))
    reason = f"the server answered {answer.status_code}, but not as an API does."
    return BatchError("unexpected_response", reason)
