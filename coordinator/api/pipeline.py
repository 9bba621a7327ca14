"""The one path that every generation route takes: prepare, admit, read tokens, answer.

A route is only an `Adapter`. It turns its body into a `Job`, whose `Reply` writes that route's wire format.
"""

import asyncio
import logging
import time
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from coordinator.api.cache_scope import scoped
from coordinator.api.errors import ApiError, error_response, internal_failure, serving_failure, shutting_down
from coordinator.api.job import Adapter, Job, Reply
from coordinator.api.job_reader import JobReader, Read
from coordinator.api.revision_choice import revision_headers, revision_of
from coordinator.api.served_model import ServedModel
from coordinator.api.slo_headers import slo_of
from coordinator.api.text_stream import Delta
from coordinator.backend import Backend, ServingError
from coordinator.terms import Terms

logger = logging.getLogger(__name__)

KEEP_ALIVE_S = 2.0
"""A stream is never silent for twice this long, which is within the read timeouts of clients and proxies."""

_LONG_ANSWER_TOKENS = 256
"""Formatting the log-probabilities of more tokens than this on the event loop would stall every stream."""

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold tokens back.
)


@dataclass(frozen=True)
class Pipeline:
    model: ServedModel
    backend: Backend
    stop: asyncio.Event
    """Set when live requests must end."""
    closing: asyncio.Event
    """Set when new requests are refused."""


class Exchange(Response):
    """One request from its body to its last byte.

    All the work happens while the response is being sent, so one watcher notices a client that leaves at any
    stage: while tokenising, being admitted, queued or running.
    """

    def __init__(self, pipeline: Pipeline, adapter: Adapter, request_body: bytes) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._adapter = adapter
        self._request_body = request_body
        self._open_stream: Reply | None = None
        self._silent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._answer(scope, receive, send))
        client_left = asyncio.create_task(_disconnect(receive))
        stopping = asyncio.create_task(self._pipeline.stop.wait())
        tasks = (work, client_left, stopping)
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if work in done:
            error = work.result()
        elif client_left in done:
            return
        else:
            error = shutting_down()
        if error is None:
            return
        if self._open_stream is None:
            await error_response(error, scope["path"])(scope, receive, send)
        else:
            await send({"type": "http.response.body", "body": self._open_stream.error_events(error)})

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> ApiError | None:
        """Send the answer, or return the error to send in its place."""
        model, backend = self._pipeline.model, self._pipeline.backend
        try:
            began, headers = time.monotonic(), Headers(scope=scope)
            slo, revision = slo_of(headers), revision_of(headers)
            job = await asyncio.to_thread(self._adapter, self._request_body, model, backend.max_model_len)
            job = scoped(job, scope.get("tenant"))
            waited_s, longest = time.monotonic() - began, max(len(prompt.ids) for prompt in job.prompts)
            terms = Terms(job.priority, slo, len(job.prompts) > 1, waited_s, revision, longest)
            reader = JobReader(job, model, backend, terms)
            try:
                await reader.admit()
                if job.stream:
                    await self._stream(job, reader, send)
                else:
                    response = Response(await _collect(job, reader), media_type="application/json")
                    response.raw_headers += revision_headers(reader.revision)
                    await response(scope, receive, send)
            finally:
                reader.close()
        except ApiError as error:
            return error
        except ServingError as error:
            return serving_failure(error)
        except Exception:
            logger.exception("A request failed")
            return internal_failure()
        return None

    async def _stream(self, job: Job, reader: JobReader, send: Send) -> None:
        headers = [*_STREAM_HEADERS, *revision_headers(reader.revision)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        reply = self._open_stream = job.reply
        heavy = _lists_prompts(job)
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        try:
            while not reader.finished:
                reads = await reader.read()
                events = await asyncio.to_thread(_events, reply, reads) if heavy else _events(reply, reads)
                if events:
                    self._silent = False
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        finally:
            keeping_alive.cancel()
        usage = reader.usage()
        events = await asyncio.to_thread(reply.last_events, usage) if heavy else reply.last_events(usage)
        await send({"type": "http.response.body", "body": events})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._silent:
                await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})


def _events(reply: Reply, reads: list[Read]) -> bytes:
    return b"".join([reply.event(choice, delta) for choice, deltas in reads for delta in deltas])


async def _collect(job: Job, reader: JobReader) -> bytes:
    choices: list[list[Delta]] = [[] for _ in range(reader.choice_count)]
    while not reader.finished:
        for choice, deltas in await reader.read():
            choices[choice] += deltas
    usage = reader.usage()
    if usage.completion_tokens < _LONG_ANSWER_TOKENS and not _lists_prompts(job):
        return job.reply.whole(choices, usage)
    return await asyncio.to_thread(job.reply.whole, choices, usage)


def _lists_prompts(job: Job) -> bool:
    return any(prompt.params.prompt_logprobs is not None or not prompt.generates for prompt in job.prompts)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
