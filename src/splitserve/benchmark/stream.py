"""Reads one reply's server-sent events, and decides which held tokens and whether the reply is whole."""

from typing import Any

from pydantic_core import from_json

from splitserve.benchmark.records import Failure, Reply, Request
from splitserve.client.sse import DONE, EventReader

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls", "refusal")


def error_text(body: Any) -> str:
    """The message in an error, in any of the shapes that servers give it."""
    for key in ("error", "detail", "message"):
        if isinstance(body, dict) and body.get(key):
            body = body[key]
    return str(body)


class StreamReader:
    def __init__(self) -> None:
        self.failure: Failure | None = None
        self._events = EventReader()
        self._with_text: list[float] = []
        self._blank: list[float] = []
        self._blank_finish: float | None = None
        self._finish_reason: str | None = None
        self._done = False
        self._usage: dict[str, Any] = {}

    def feed(self, data: bytes, now: float) -> None:
        for event in self._events.feed(data):
            self._event(event, now)

    def finish(self, reply: Reply, request: Request, *, may_stop: bool) -> None:
        """Fill in the reply once the stream has ended."""
        for event in self._events.finish():
            self._event(event, reply.ended)
        counted = _count(self._usage, "completion_tokens")
        reply.arrivals = self._arrivals(request.output_tokens if counted is None else counted)
        reply.output_tokens = len(reply.arrivals) if counted is None else counted
        reply.prompt_tokens = _count(self._usage, "prompt_tokens") or request.prompt_tokens
        reply.cached_tokens = _count(self._usage.get("prompt_tokens_details"), "cached_tokens") or 0
        stopped = may_stop and self._finish_reason in ("stop", "tool_calls")
        got = f"{reply.output_tokens} of {request.output_tokens} tokens"
        if not self._done and self._finish_reason is None:
            self.fail("cut off", f"the stream ended after {got}")
        elif self._finish_reason in ("error", "abort"):
            self.fail("error event", f"the finish reason was {self._finish_reason}")
        elif not reply.arrivals:
            self.fail("short reply", "no chunk held a token")
        elif reply.output_tokens < request.output_tokens and not stopped:
            basis = ", counting one a chunk as the server sent no usage" if counted is None else ""
            self.fail("short reply", got + basis)
        reply.failure = self.failure

    def fail(self, reason: str, detail: str) -> None:
        """The first failure is the one that counts."""
        self.failure = self.failure or Failure(reason, detail)

    def _arrivals(self, tokens: int) -> list[float]:
        """A chunk with no text may be a special token, part of a character, or nothing. The count tells."""
        arrivals = self._with_text
        if len(arrivals) + len(self._blank) <= tokens:
            arrivals = sorted(arrivals + self._blank)
        # An empty last chunk may hold the tokens that are unaccounted for, so the wait for it counts. After a
        # reply in one piece it is only a goodbye, whose gap would pass for a very short time per token.
        unaccounted = len(arrivals) < max(tokens, 1)
        one_piece = len(arrivals) == 1 and tokens > 2
        if self._blank_finish is not None and self._usage and unaccounted and not one_piece:
            arrivals = [*arrivals, self._blank_finish]
        return arrivals

    def _event(self, data: bytes, now: float) -> None:
        if data == DONE:
            self._done = True
            return
        try:
            event = from_json(data)
            if event.get("error") or event.get("object") == "error":
                self.fail("error event", error_text(event))
                return
            self._usage = event.get("usage") or self._usage
            if choices := event.get("choices"):
                self._choice(choices[0], now)
        except (ValueError, AttributeError, LookupError, TypeError):
            self.fail("bad event", data.decode(errors="replace"))

    def _choice(self, choice: dict[str, Any], now: float) -> None:
        delta = choice.get("delta") or {}
        finish_reason = choice.get("finish_reason")
        self._finish_reason = finish_reason or self._finish_reason
        if choice.get("text") or any(map(delta.get, _TEXT_FIELDS)):
            self._with_text.append(now)
        elif finish_reason:
            self._blank_finish = now
        elif not delta.get("role") and "" in (choice.get("text"), delta.get("content")):
            self._blank.append(now)


def _count(fields: Any, name: str) -> int | None:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if isinstance(value, int) else None
