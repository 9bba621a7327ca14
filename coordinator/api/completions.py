"""The adapter for `POST /v1/completions`."""

import itertools
from typing import Annotated, Any

from pydantic import PlainValidator, StrictInt, field_validator

from coordinator.api.detokenizer import Detokenizer
from coordinator.api.errors import RequestError
from coordinator.api.job import Job, Prompt
from coordinator.api.openai_reply import OpenAIReply, check_listing, finite
from coordinator.api.openai_request import OpenAIRequest
from coordinator.api.served_model import COMPLETION_MAX_TOKENS, ServedModel
from coordinator.api.text_stream import Delta
from paged_engine.core.sequence import Token

MAX_SEQUENCES = 2048
"""Of one request: its prompts times `n`."""


def _prompts(value: Any) -> list[str | list[int]]:
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts = value if several else [value]
    if not all(isinstance(p, str) or (isinstance(p, list) and set(map(type, p)) <= {int}) for p in prompts):
        raise ValueError("expected a string, a list of token ids, or a list of either")
    return prompts


class CompletionRequest(OpenAIRequest):
    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
    ]
    echo: bool = False
    logprobs: StrictInt | None = None
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _chat_style_logprobs(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return 0 if value else None
        return value


def prepare_completion(body: bytes, model: ServedModel, max_model_len: int) -> Job:
    request = CompletionRequest.parse(body, model)
    chosen = request.chosen_sampling() | {"logprobs": request.logprobs}
    if request.echo and request.logprobs is not None:
        chosen["prompt_logprobs"] = max(request.logprobs, request.prompt_logprobs or 0)
    generates = not (chosen.get("max_tokens") == 0 and (request.echo or request.prompt_logprobs is not None))
    if not generates:
        chosen["max_tokens"] = 1
    params = model.complete_params(chosen, room=max_model_len, default_max_tokens=COMPLETION_MAX_TOKENS)
    if len(request.prompt) * params.n > MAX_SEQUENCES:
        raise RequestError(
            f"The prompts times 'n' are more than the limit of {MAX_SEQUENCES}.", param="prompt"
        )
    prompts = []
    for given in request.prompt:
        ids = model.encode_prompt(
            given,
            max_model_len,
            add_special_tokens=request.add_special_tokens,
            keep=request.truncate_prompt_tokens,
        )
        prompts.append(Prompt(ids, params.within(max_model_len - len(ids)), generates))
    check_listing(prompts, params.n, "prompt")
    return Job(prompts, request.stream, CompletionReply(request, model, prompts), request.priority)


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, model: ServedModel, prompts: list[Prompt]) -> None:
        super().__init__(request, model, prompts)
        self._top = request.logprobs
        self._echoes = [""] * len(prompts)
        self._offsets: list[list[int]] = []
        """With `echo`, where each token of each prompt begins in its text."""
        for number, (given, prompt) in enumerate(zip(request.prompt, prompts, strict=True)):
            if request.echo:
                self._add_echo(number, given if request.truncate_prompt_tokens is None else [], prompt.ids)

    def _add_echo(self, number: int, given: str | list[int], ids: list[int]) -> None:
        pieces = self._pieces(ids, skip_special_tokens=False)
        if isinstance(given, str) and "".join(pieces) != given:  # the tokenizer has added to it
            pieces = self._pieces(ids, skip_special_tokens=True)
        text = self._echoes[number] = given if isinstance(given, str) else "".join(pieces)
        added = max(sum(map(len, pieces)) - len(text), 0)  # as the space that SentencePiece puts first
        starts = itertools.accumulate(map(len, pieces[: len(ids) - 1]), initial=-added)
        self._offsets.append([min(max(start, 0), len(text)) for start in starts])

    def _pieces(self, ids: list[int], *, skip_special_tokens: bool) -> list[str]:
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=skip_special_tokens)
        return [*map(detokenizer.push, ids), detokenizer.flush()]

    def _whole_fields(self, choice: int, deltas: list[Delta]) -> dict[str, Any]:
        return {"text": self._echoes[choice // self._n] + "".join(delta.text for delta in deltas)}

    def _chunk_fields(self, choice: int, delta: Delta, *, first: bool) -> dict[str, Any]:
        return self._whole_fields(choice, [delta]) if first else {"text": delta.text}

    def _text_fields(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, choice: int, deltas: list[Delta], *, first: bool) -> dict[str, Any]:
        prompt = choice // self._n
        tokens = [delta.token for delta in deltas]
        offsets = [len(self._echoes[prompt]) + delta.offset for delta in deltas]
        unscored = []
        if first and self._offsets:
            unscored = self._prompts[prompt].ids[:1]
            tokens, offsets = self._scores[prompt] + tokens, self._offsets[prompt] + offsets
        blanks = [None] * len(unscored)
        return {
            "tokens": [*map(self._label, unscored), *(self._label(token.id) for token in tokens)],
            "token_logprobs": [*blanks, *(finite(token.logprob) for token in tokens)],
            "top_logprobs": [*blanks, *map(self._likeliest, tokens)],
            "text_offset": offsets,
        }

    def _likeliest(self, token: Token) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of tokens that print alike, the likelier is kept."""
        by_label: dict[str, float] = {}
        for token_id, logprob in (*token.top_logprobs[: self._top], (token.id, token.logprob)):
            by_label.setdefault(self._label(token_id), finite(logprob))
        return by_label

    def _prompt_holder(self, envelope: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
        return fields
