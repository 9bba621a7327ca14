"""Sends timed requests to an OpenAI-compatible server."""

import asyncio
import json
import os
import re
import ssl
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

import aiohttp
from pydantic_core import to_json
from yarl import URL

from splitserve.benchmark.options import BenchOptions, SamplingOptions
from splitserve.benchmark.records import Reply, Request
from splitserve.benchmark.stream import StreamReader, error_text
from splitserve.client import session
from splitserve.client.terminal import printable
from splitserve.errors import SetupError
from splitserve.launch.options.api_key import client_key
from splitserve.launch.options.tls import client_context

_RETRY_S = 0.25
_SLACK = 0.01
"""The share by which a timeout may be late, so that its timer need not be set again for every token."""
_LONGEST_DETAIL = 300
_SHORTEST_SECRET = 6
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Client:
    """For the length of an `async with` block. `model` is the name that requests carry."""

    def __init__(self, options: BenchOptions) -> None:
        self._options = options
        self._base = _base_url(options)
        self.base_url = str(self._base.with_user(None)).rstrip("/")
        default = "/v1/chat/completions" if options.chat else "/v1/completions"
        self.endpoint = "/" + (options.endpoint or default).lstrip("/")
        self._prefix = self.base_url.removesuffix("/v1")
        self._url = (self._prefix if self.endpoint.startswith("/v1/") else self.base_url) + self.endpoint
        self.model = options.served_model_name or options.model
        self._headers = _headers(options, self._base)
        self._tls = _tls(options) if self._base.scheme == "https" else None
        self._fields = _fixed_fields(options)
        self._ready_by = time.monotonic() + options.ready_check_timeout_sec

    async def __aenter__(self) -> Self:
        # A server may close an idle connection just as it is reused, which would count against it. So
        # connections are kept, briefly, only where a new one would add a TLS handshake to TTFT.
        reuse: dict[str, Any] = {"keepalive_timeout": 2} if self._tls else {"force_close": True}
        endless = aiohttp.ClientTimeout(total=None)
        self._session = session.open_session(
            self._base, self._headers, self._tls, endless, netrc=True, **reuse
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def models(self) -> list[dict[str, Any]]:
        """What the server lists, which is nothing if it lacks the route."""
        while True:
            try:
                return await self._list_models()
            except (*session.NETWORK_ERRORS, ValueError) as error:
                if time.monotonic() >= self._ready_by:
                    if advice := session.tls_advice(error, secure=self._tls is not None):
                        raise SetupError(f"Cannot talk to {self.base_url}: {advice}") from None
                    raise SetupError(
                        f"No server is ready at {self.base_url} ({self._safe(session.describe(error))}). "
                        "Start one with `splitserve serve`, or name another with --base-url."
                    ) from None
            await asyncio.sleep(_RETRY_S)

    async def wait_until_serving(self) -> None:
        """A server may list its models while it still loads them, and answer 503 until then."""
        while wait_s := self._options.ready_check_timeout_sec:
            failure = (await self.send(Request("Hi", 1, 1))).failure
            if failure is None or failure.reason != "HTTP 503":
                return
            if time.monotonic() >= self._ready_by:
                raise SetupError(f"After {wait_s:g} s, {self.base_url} still answers {failure}")
            await asyncio.sleep(_RETRY_S)

    async def _list_models(self) -> list[dict[str, Any]]:
        timeout = aiohttp.ClientTimeout(total=session.QUERY_TIMEOUT_S)
        url = f"{self._prefix}/v1/models"
        async with self._session.get(url, timeout=timeout, allow_redirects=False) as response:
            if response.status == 401:
                raise SetupError(f"{url} answered 401. Give a valid key in --api-key or $OPENAI_API_KEY.")
            if response.status == 503:
                raise ConnectionError("it answered 503")
            body = await response.read()
        try:
            return [card for card in json.loads(body)["data"] if isinstance(card["id"], str)]
        except (ValueError, LookupError, TypeError):
            return []

    async def send_all(
        self,
        requests: Iterable[Request],
        max_concurrency: int | None = None,
        on_reply: Callable[[Reply], None] | None = None,
    ) -> list[Reply]:
        """Sends each request when it is due, whatever has become of those before it.

        `requests` are in order of arrival. If all are due at once, `max_concurrency` makes a closed loop.
        """
        slots = asyncio.Semaphore(max_concurrency or sys.maxsize)

        async def send(request: Request, due: float) -> Reply:
            reply = await self.send(request)
            slots.release()
            reply.queued = max(reply.sent - due, 0.0)
            if on_reply:
                on_reply(reply)
            return reply

        start, tasks = time.perf_counter(), []
        async with asyncio.TaskGroup() as group:
            for request in requests:
                due = start + request.arrival
                await asyncio.sleep(max(due - time.perf_counter(), 0))
                await slots.acquire()
                tasks.append(group.create_task(send(request, due)))
        return [task.result() for task in tasks]

    async def send(self, request: Request) -> Reply:
        """A failure is recorded in the reply, never raised."""
        body, reader, silence_s = self._body(request), StreamReader(), self._options.request_timeout_sec
        reply = Reply(sent=time.perf_counter())
        try:
            async with (
                asyncio.timeout(silence_s * (1 + _SLACK)) as timeout,
                self._session.post(self._url, data=body, allow_redirects=False) as response,
            ):
                await _read(response, reader, timeout, silence_s)
        except TimeoutError:
            reader.fail("timeout", f"nothing came for {silence_s:g} s")
        except session.NETWORK_ERRORS as error:
            reason = "no connection" if isinstance(error, aiohttp.ClientConnectorError) else "cut off"
            reader.fail(reason, session.describe(error))
        reply.ended = time.perf_counter()
        reader.finish(reply, request, may_stop=not self._options.ignore_eos)
        if reply.failure:
            reply.failure = reply.failure._replace(detail=self._safe(reply.failure.detail))
        return reply

    def _body(self, request: Request) -> bytes:
        own: dict[str, Any] = {"model": self.model, "max_tokens": request.output_tokens}
        if self._options.chat:
            own["messages"] = [{"role": "user", "content": request.prompt}]
        else:
            own["prompt"] = request.prompt
        return to_json(own | self._fields)

    def _safe(self, text: str) -> str:
        """A server's words, fit for a terminal and a saved file. Some quote the key that they refuse."""
        for value in self._headers.values():
            secret = value.rpartition(" ")[2]
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return " ".join(printable(text[:_LONGEST_DETAIL]).split())


async def _read(
    response: aiohttp.ClientResponse, reader: StreamReader, timeout: asyncio.Timeout, silence_s: float
) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        try:
            text = error_text(json.loads(text))
        except ValueError:
            text = text or str(response.reason)
        reader.fail(f"HTTP {response.status}", text)
    elif response.content_type in ("application/json", "text/html"):
        reader.fail("not streamed", f"the answer was {response.content_type}")
    else:
        renew_at = 0.0
        while not reader.failure and (data := await response.content.readany()):
            now = time.perf_counter()
            reader.feed(data, now)
            if now > renew_at:
                renew_at = now + silence_s * _SLACK
                timeout.reschedule(asyncio.get_running_loop().time() + silence_s * (1 + _SLACK))


def _tls(options: BenchOptions) -> ssl.SSLContext:
    context = client_context(options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs)
    if options.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _base_url(options: BenchOptions) -> URL:
    host = f"[{options.host}]" if ":" in options.host and "[" not in options.host else options.host
    if url := session.parse_address(options.base_url or f"{host}:{options.port}"):
        return url
    flag = "--base-url" if options.base_url else "--host"
    raise SetupError(f"{flag} does not give a server's address, such as http://127.0.0.1:8000.")


def _headers(options: BenchOptions, url: URL) -> dict[str, str]:
    headers = {}
    if url.user:
        headers["authorization"] = aiohttp.encode_basic_auth(url.user, url.password or "")
    elif key := (options.api_key or os.environ.get("OPENAI_API_KEY", "")).strip() or client_key(None):
        headers["authorization"] = f"Bearer {key}"
    headers |= {name.lower(): value for name, value in options.header.items()}
    if not all(_HEADER_NAME.fullmatch(name) and value.isprintable() for name, value in headers.items()):
        raise SetupError("--header or the API key holds a character that HTTP does not allow.")
    return headers


def _fixed_fields(options: BenchOptions) -> dict[str, Any]:
    fields = options.model_dump(include=set(SamplingOptions.model_fields), exclude_none=True)
    if options.chat and options.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": options.logprobs}
    if options.ignore_eos:
        fields["ignore_eos"] = True
    return fields | {"stream": True, "stream_options": {"include_usage": True}} | options.extra_body
