"""Sends a batch's requests. Only what a request itself has caused becomes its result."""

import asyncio
import io
import json
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import aiohttp

from paged_engine.core.errors import SetupError
from splitserve.batch.input_file import Entry, Fault
from splitserve.batch.output_file import Outcome
from splitserve.client.connection import Connection, printable

_FIRST_WAIT_S = 0.1
_LONGEST_WAIT_S = 5.0
_CONNECT_S = 30.0
_TRIES_ON_500 = 3
_AWAY = (502, 503, 504)


class _Answer(NamedTuple):
    status: int
    request_id: str
    body: Any


class Sender:
    def __init__(self, connection: Connection, patience_s: float) -> None:
        self._connection = connection
        self._patience_s = patience_s

    async def send_all(
        self,
        entries: Iterator[tuple[str, Entry]],
        concurrency: int,
        deliver: Callable[[str, Entry, Outcome], None],
    ) -> None:
        """Raises `SetupError` if the server stays away or refuses the key."""

        async def work() -> None:
            for key, entry in entries:
                deliver(key, entry, await self._send(session, entry))

        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._connection.tls or True),
            headers={"Content-Type": "application/json", **self._connection.headers},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
            trust_env=not self._connection.local,
        ) as session:
            workers = [asyncio.create_task(work()) for _ in range(concurrency)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)

    async def _send(self, session: aiohttp.ClientSession, entry: Entry) -> Outcome:
        wait_s, failures = _FIRST_WAIT_S, 0
        away_since: float | None = None
        while True:
            answer = await self._post(session, entry)
            if isinstance(answer, str):
                away_since = away_since or time.monotonic()
                if time.monotonic() - away_since >= self._patience_s:
                    raise SetupError(
                        f"{self._connection.url} has not served line {entry.line} for "
                        f"{self._patience_s:g} s: {printable(answer)[:300]}"
                    )
            else:
                away_since = None
                failures += answer.status == 500
                if answer.status not in (429, 500) or failures == _TRIES_ON_500:
                    return _outcome(answer)
            await asyncio.sleep(wait_s * random.uniform(0.5, 1))
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)

    async def _post(self, session: aiohttp.ClientSession, entry: Entry) -> _Answer | str:
        """The answer, or why the server is away."""
        url = self._connection.url + entry.url
        try:
            async with session.post(url, data=_payload(entry), allow_redirects=False) as response:
                data = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            return str(error) or type(error).__name__
        if response.status == 401:
            raise SetupError(f"{url} answered 401: give a valid key in --api-key.")
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            body = data[:1000].decode(errors="replace")
        answer = _Answer(response.status, response.headers.get("x-request-id", ""), body)
        return _fault(answer).message if answer.status in _AWAY else answer


def _payload(entry: Entry) -> aiohttp.Payload:
    """As a file, since aiohttp warns of large bodies that are bytes."""
    return aiohttp.BytesIOPayload(io.BytesIO(entry.body))


def _outcome(answer: _Answer) -> Outcome:
    response = {"status_code": answer.status, "request_id": answer.request_id, "body": answer.body}
    return Outcome(
        response, None if answer.status == 200 and isinstance(answer.body, dict) else _fault(answer)
    )


def _fault(answer: _Answer) -> Fault:
    error = answer.body.get("error") if isinstance(answer.body, dict) else None
    if not isinstance(error, dict):
        return Fault("unexpected_response", f"the server answered {answer.status}, but not as an API does.")
    return Fault(str(error.get("code") or error.get("type")), str(error.get("message")))
