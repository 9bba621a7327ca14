"""The adapter for `POST /v1/chat/completions`."""

from typing import Any

from coordinator.api.chat_turn import ChatRequest, prepare_turn
from coordinator.api.job import Job
from coordinator.api.openai_reply import OpenAIReply, finite
from coordinator.api.served_model import ServedModel
from coordinator.api.text_stream import Delta


def prepare_chat(body: bytes, model: ServedModel, max_model_len: int) -> Job:
    request = ChatRequest.parse(body, model)
    prompts = [prepare_turn(request, model, max_model_len).prompt]
    return Job(prompts, request.stream, ChatReply(request, model, prompts))


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_fields(self, choice: int, deltas: list[Delta]) -> dict[str, Any]:
        text = "".join(delta.text for delta in deltas)
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_fields(self, choice: int, delta: Delta, *, first: bool) -> dict[str, Any]:
        # The role rides on the first token: a chunk of its own would pass for a token in benchmarks.
        return {"delta": {"role": "assistant", "content": delta.text} if first else {"content": delta.text}}

    def _text_fields(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}}

    def _logprobs(self, choice: int, deltas: list[Delta], *, first: bool) -> dict[str, Any]:
        content = [
            self._entry(delta.token.id, delta.token.logprob)
            | {"top_logprobs": [self._entry(*rival) for rival in delta.token.top_logprobs]}
            for delta in deltas
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        return {
            "token": self._label(token_id),
            "logprob": finite(logprob),
            "bytes": list(self._tokenizer.piece(token_id)),
        }

    def _prompt_holder(self, envelope: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
        return envelope
