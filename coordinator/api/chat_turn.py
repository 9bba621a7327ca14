"""One turn of a chat, for every route that has them: its prompt, and how to read the answer."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from coordinator.api.chat_template import Conversation, NullIsAbsent
from coordinator.api.errors import RequestError
from coordinator.api.job import Prompt
from coordinator.api.openai_request import OpenAIRequest
from coordinator.api.pieces import CallArguments, CallStart, Content, Piece, Reasoning
from coordinator.api.served_model import ServedModel
from coordinator.api.text_stream import Delta
from paged_engine.core.sampling_params import MAX_LOGPROBS

__all__ = [
    "CallArguments",
    "CallStart",
    "ChatRequest",
    "Content",
    "Piece",
    "Reasoning",
    "Turn",
    "TurnParser",
    "encode_turn",
    "prepare_turn",
]

MAX_COUNTED_TOKENS = 2**21


class ChosenFunction(NullIsAbsent):
    name: str


class NamedChoice(NullIsAbsent):
    type: Literal["function"] = "function"
    function: ChosenFunction


class ChatRequest(OpenAIRequest, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True


class TurnParser:
    def __init__(self) -> None:
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None

    def push(self, delta: Delta) -> list[Piece]:
        self.finish_reason = delta.finish_reason
        return [Content(delta.text)] if delta.text else []


@dataclass(frozen=True)
class Turn:
    prompt: Prompt

    def parser(self) -> TurnParser:
        """A new one, for one choice."""
        return TurnParser()


def prepare_turn(request: ChatRequest, model: ServedModel, max_model_len: int) -> Turn:
    chosen = request.chosen_sampling()
    if request.logprobs:
        chosen["logprobs"] = request.top_logprobs
    elif request.top_logprobs:
        raise RequestError("'top_logprobs' needs 'logprobs' to be true.", param="top_logprobs")
    _, ids = model.encode_chat(request, max_model_len, keep=request.truncate_prompt_tokens)
    params = model.complete_params(chosen, room=max_model_len - len(ids), default_max_tokens=None)
    return Turn(Prompt(ids, params))


def encode_turn(conversation: Conversation, model: ServedModel) -> list[int]:
    """The prompt's ids, for counting: they need not fit the model's context."""
    return model.encode_chat(conversation, MAX_COUNTED_TOKENS)[1]
