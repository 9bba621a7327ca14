"""The adapter for `POST /v1/completions`."""

from typing import Any

from pydantic import StrictInt, field_validator

from coordinator.api.openai_reply import OpenAIReply, finite
from coordinator.api.openai_request import OpenAIRequest
from coordinator.api.pipeline import Job
from coordinator.api.served_model import COMPLETION_MAX_TOKENS, ServedModel
from coordinator.api.text_stream import Delta
from paged_engine.core.sequence import Token


class CompletionRequest(OpenAIRequest):
    prompt: str | list[int]
    logprobs: StrictInt | None = None
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _chat_style_logprobs(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return 0 if value else None
        return value

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and all(isinstance(item, str | list) for item in prompt):
            if len(prompt) > 1:
                raise ValueError("several prompts in one request are not supported by this server")
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
            return prompt
        raise ValueError("expected a string or a list of token ids")


def prepare_completion(body: bytes, model: ServedModel, max_model_len: int) -> Job:
    request = CompletionRequest.parse(body, model)
    prompt = model.encode_prompt(request.prompt, max_model_len, add_special_tokens=request.add_special_tokens)
    params = model.complete_params(
        request.chosen_sampling() | {"logprobs": request.logprobs},
        room=max_model_len - len(prompt),
        default_max_tokens=COMPLETION_MAX_TOKENS,
    )
    return Job(prompt, params, request.stream, CompletionReply(request, model, prompt, params))


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _chunk_text(self, text: str, *, first: bool) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, deltas: list[Delta]) -> dict[str, Any]:
        return {
            "tokens": [self._tokenizer.label(delta.token.id) for delta in deltas],
            "token_logprobs": [finite(delta.token.logprob) for delta in deltas],
            "top_logprobs": [self._likeliest(delta.token) for delta in deltas],
            "text_offset": [delta.offset for delta in deltas],
        }

    def _likeliest(self, token: Token) -> dict[str, float]:
        """The likeliest tokens and the sampled one. Of tokens that print alike, the likelier is kept."""
        by_label: dict[str, float] = {}
        for token_id, logprob in (*token.top_logprobs, (token.id, token.logprob)):
            by_label.setdefault(self._tokenizer.label(token_id), finite(logprob))
        return by_label

    def _add_prompt_ids(self, envelope: dict[str, Any]) -> None:
        envelope["choices"][0]["prompt_token_ids"] = self._prompt
