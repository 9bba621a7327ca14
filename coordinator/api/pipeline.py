"""The one path that every generation route takes: prepare, admit, read tokens, answer.

A route is only an `Adapter`. It turns its body into a `Job`, whose `Reply` writes that route's wire format.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from coordinator.api.errors import ApiError, internal_failure, serving_failure, shutting_down
from coordinator.api.served_model import ServedModel
from coordinator.api.text_stream import Delta, TextStream
from coordinator.backend import Backend, Generation, ServingError
from paged_engine.core.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_LONG_ANSWER_TOKENS = 256
"""Formatting the log-probabilities of more tokens than this on the event loop would stall every stream."""

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold tokens back.
)


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Reply(Protocol):
    """One request's answer in a route's wire format."""

    def whole(self, deltas: list[Delta], usage: Usage) -> bytes:
        """The JSON body of an answer that is not streamed."""

    def event(self, delta: Delta) -> bytes:
        """The server-sent event for one token. This is the hot path."""

    def last_events(self, usage: Usage) -> bytes:
        """What follows the last token's event."""

    def error_events(self, error: ApiError) -> bytes:
        """What ends a stream that failed after its headers were sent."""


class Job(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    stream: bool
    reply: Reply


Adapter = Callable[[bytes, ServedModel, int], Job]
"""Takes the body, the model and the context limit, or raises `ApiError`. It runs off the event loop."""


@dataclass(frozen=True)
class Pipeline:
    model: ServedModel
    backend: Backend
    stop: asyncio.Event
    """Set when live requests must end."""
    closing: asyncio.Event
    """Set when new requests are refused."""


def error_response(error: ApiError) -> Response:
    return Response(to_json(error.body()), error.status, media_type="application/json")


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
            await error_response(error)(scope, receive, send)
        else:
            await send({"type": "http.response.body", "body": self._open_stream.error_events(error)})

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> ApiError | None:
        """Send the answer, or return the error to send in its place."""
        model, backend = self._pipeline.model, self._pipeline.backend
        try:
            job = await asyncio.to_thread(self._adapter, self._request_body, model, backend.max_model_len)
            generation = await backend.submit(job.prompt, job.params)
            try:
                reader = _Reader(job, generation, TextStream(model, job.params))
                if job.stream:
                    await self._stream(job.reply, reader, send)
                else:
                    body = await _collect(job.reply, reader)
                    await Response(body, media_type="application/json")(scope, receive, send)
            finally:
                generation.close()
        except ApiError as error:
            return error
        except ServingError as error:
            return serving_failure(error)
        except Exception:
            logger.exception("A request failed")
            return internal_failure()
        return None

    async def _stream(self, reply: Reply, reader: "_Reader", send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._open_stream = reply
        while not reader.finished:
            events = b"".join(map(reply.event, await reader.read()))
            if reader.finished:
                events += reply.last_events(reader.usage())
            await send({"type": "http.response.body", "body": events, "more_body": not reader.finished})


class _Reader:
    """A generation's tokens as deltas, up to the one that ends the answer."""

    def __init__(self, job: Job, generation: Generation, text: TextStream) -> None:
        self._prompt_tokens = len(job.prompt)
        self._generation = generation
        self._text = text
        self._cached_tokens = 0
        self.finished = False

    async def read(self) -> list[Delta]:
        deltas = []
        for token in await self._generation.read():
            delta = self._text.push(token)
            deltas.append(delta)
            if delta.finish_reason is not None:
                self._cached_tokens = self._generation.cached_tokens
                # Nodes know nothing of stop strings, and must not keep working while a slow client reads.
                self._generation.close()
                self.finished = True
                break
        return deltas

    def usage(self) -> Usage:
        return Usage(self._prompt_tokens, self._cached_tokens, self._text.token_count)


async def _collect(reply: Reply, reader: _Reader) -> bytes:
    deltas: list[Delta] = []
    while not reader.finished:
        deltas += await reader.read()
    if len(deltas) < _LONG_ANSWER_TOKENS:
        return reply.whole(deltas, reader.usage())
    return await asyncio.to_thread(reply.whole, deltas, reader.usage())


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
