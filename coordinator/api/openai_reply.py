"""What the answers of OpenAI's two generation routes have in common."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from pydantic_core import to_json

from coordinator.api.errors import ApiError
from coordinator.api.openai_request import OpenAIRequest
from coordinator.api.pipeline import Usage
from coordinator.api.served_model import ServedModel
from coordinator.api.text_stream import Delta
from paged_engine.core.sampling_params import SamplingParams

_DONE = b"data: [DONE]\n\n"
_LEAST_LOGPROB = -9999.0


def finite(logprob: float | None) -> float:
    """JSON has no infinity. OpenAI writes -9999 for an impossible token."""
    return logprob if logprob is not None and logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


class OpenAIReply(ABC):
    """A `Reply`. Each route supplies the part of a choice that is its own."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, request: OpenAIRequest, model: ServedModel, prompt: list[int], params: SamplingParams
    ) -> None:
        self._tokenizer = model.tokenizer
        self._prompt = prompt
        self._with_logprobs = params.logprobs is not None
        self._with_ids = request.return_token_ids
        self._with_usage = request.stream_options.include_usage
        self._running_usage = self._with_usage and request.stream_options.continuous_usage_stats
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }
        self._streamed = 0
        self._plain = not (self._with_logprobs or self._with_ids or self._running_usage)
        # Most events differ only in their text, so the bytes on either side of it are made once.
        marker = uuid.uuid4().hex
        choice = {
            "index": 0,
            **self._chunk_text(marker, first=False),
            "logprobs": None,
            "finish_reason": None,
        }
        self._before_text, _, self._after_text = self._chunk(self._envelope(choice)).partition(
            to_json(marker)
        )

    @abstractmethod
    def _whole_text(self, text: str) -> dict[str, Any]:
        """The fields of a choice that hold the whole answer."""

    @abstractmethod
    def _chunk_text(self, text: str, *, first: bool) -> dict[str, Any]:
        """The fields of a choice that hold one token's text."""

    @abstractmethod
    def _logprobs(self, deltas: list[Delta]) -> dict[str, Any]: ...

    @abstractmethod
    def _add_prompt_ids(self, envelope: dict[str, Any]) -> None: ...

    def whole(self, deltas: list[Delta], usage: Usage) -> bytes:
        text = self._whole_text("".join(delta.text for delta in deltas))
        return to_json(self._describe(text, deltas, first=True) | {"usage": _usage_fields(usage)})

    def event(self, delta: Delta) -> bytes:
        self._streamed += 1
        first = self._streamed == 1
        if self._plain and not first and delta.finish_reason is None:
            return self._before_text + to_json(delta.text) + self._after_text
        envelope = self._describe(self._chunk_text(delta.text, first=first), [delta], first=first)
        if self._running_usage:
            envelope["usage"] = _counts(len(self._prompt), self._streamed)
        return self._chunk(envelope)

    def last_events(self, usage: Usage) -> bytes:
        if not self._with_usage:
            return _DONE
        return self._chunk(self._header | {"choices": [], "usage": _usage_fields(usage)}) + _DONE

    def error_events(self, error: ApiError) -> bytes:
        return b"data: %b\n\n%b" % (to_json(error.body()), _DONE)

    def _describe(self, text: dict[str, Any], deltas: list[Delta], *, first: bool) -> dict[str, Any]:
        last = deltas[-1]
        choice = {
            "index": 0,
            **text,
            "logprobs": self._logprobs(deltas) if self._with_logprobs else None,
            "finish_reason": last.finish_reason,
        }
        if last.finish_reason is not None:
            choice["stop_reason"] = last.stop_reason
        envelope = self._envelope(choice)
        if self._with_ids:
            choice["token_ids"] = [delta.token.id for delta in deltas]
            if first:
                self._add_prompt_ids(envelope)
        return envelope

    def _envelope(self, choice: dict[str, Any]) -> dict[str, Any]:
        return {**self._header, "choices": [choice]}

    def _chunk(self, envelope: dict[str, Any]) -> bytes:
        if self._with_usage:
            envelope.setdefault("usage", None)
        return b"data: %b\n\n" % to_json(envelope)


def _counts(prompt_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def _usage_fields(usage: Usage) -> dict[str, Any]:
    details = {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
    return _counts(usage.prompt_tokens, usage.completion_tokens) | details
