"""What the routes that are translated to a chat request have in common."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from pydantic import Field

from splitserve.api.chat.turn import ChatRequest
from splitserve.api.errors import unsupported
from splitserve.api.fields.body import json_object
from splitserve.api.fields.refused_fields import Refused, refuse
from splitserve.api.openai.request import CommonSamplingFields, StructuredOutputFields
from splitserve.text.errors import RequestError, validated
from splitserve.text.served_model import ServedModel, Side

_TEXTS = ("content", "reasoning_content")
_QUOTED_FIELD = re.compile(r"'([a-z_]+)(?:\.[^' ]*?(name|arguments)?)?'")


class TranslatedRequest(CommonSamplingFields):
    """A body that stands for a chat request. These fields pass to it as they are, and it checks them."""

    refused: ClassVar[Refused]
    own_names: ClassVar[Mapping[str, str]]
    """What this dialect calls the chat request's fields."""

    model: str | None = None
    stream: bool = False
    priority: int = 0
    logit_bias: dict[str, Any] | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: int | None = Field(None, ge=-1)
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def parse(cls, body: bytes, model: ServedModel) -> Self:
        fields = json_object(body, model)
        cls.refuse_unsupported(fields)
        return validated(cls, fields)

    @classmethod
    def refuse_unsupported(cls, fields: dict[str, Any]) -> None:
        refuse(fields, cls.refused, cls)
        # Ignoring one of these would give free text to a client that counts on a format.
        for name in StructuredOutputFields.model_fields:
            if fields.get(name) and fields[name] != {"type": "text"}:
                instead = f"which takes a schema in '{cls.own_names['response_format']}'"
                raise unsupported(f"'{name}' is not supported on this route, {instead}.", name)

    def chat_field_names(self) -> Mapping[str, str]:
        return self.own_names

    def chat_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TranslatedRequest.model_fields}

    @contextlib.contextmanager
    def as_chat(self) -> Iterator[ChatRequest]:
        """Within the block, a refusal of the chat request names the fields that the client sent.

        Of a path into a field, only a last step that every API shares is kept: translating moves things.
        """
        fields, names = self.chat_fields(), self.chat_field_names()

        def rename(quoted: re.Match[str]) -> str:
            field, step = quoted.groups()
            if field not in names:
                return quoted[0]
            return f"'{step}' in '{names[field]}'" if step else f"'{names[field]}'"

        try:
            yield validated(ChatRequest, fields)
        except RequestError as error:
            param = error.param and names.get(error.param, error.param)
            raise RequestError(_QUOTED_FIELD.sub(rename, str(error)), param=param, code=error.code) from None


class History:
    """Builds a chat's messages. Neighbours of one role are joined: templates want turns to alternate."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []

    def say(self, role: str, text: str) -> None:
        if role == "system" and self._messages and self._messages[-1]["role"] != "system":
            role = "user"  # Agents send these in mid-conversation, where many templates refuse them.
        self._turn(role)["content"].append(text)

    def think(self, text: str) -> None:
        self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def forget_thoughts(self, *, kept_turns: int) -> None:
        """A turn is all that the assistant does between two of the user's messages."""
        turns, counted = 0, False
        for message in reversed(self._messages):
            counted = counted and message["role"] != "user"
            if "reasoning_content" in message:
                turns, counted = turns + (not counted), True
                if turns > kept_turns:
                    del message["reasoning_content"]

    def call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, text: str) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": [text]})

    def chat_fields(self, *, prefill: bool) -> dict[str, Any]:
        """With `prefill`, the model goes on from an assistant's text at the end."""
        messages = [
            message | {name: "\n".join(filter(None, message[name])) for name in _TEXTS if name in message}
            for message in self._messages
        ]
        prefill = prefill and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if prefill and not messages[-1]["content"]:
            return {"messages": messages[:-1]}
        return {"messages": messages, "continue_final_message": prefill}

    def _turn(self, role: str) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]
