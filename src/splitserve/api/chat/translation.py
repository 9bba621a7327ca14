"""What the routes that are translated to a chat request have in common."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field

from splitserve.api.openai.request import CommonSamplingFields, GuideFields
from splitserve.text.errors import RequestError
from splitserve.text.served_model import Side


class SharedFields(CommonSamplingFields):
    """The fields that pass to the chat request as they are. It checks their ranges."""

    model: str | None = None
    stream: bool = False
    priority: int = 0
    logit_bias: dict[str, Any] | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: int | None = Field(None, ge=-1)
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def shared_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SharedFields.model_fields}


def refuse_chat_guides(fields: dict[str, Any], own_field: str) -> None:
    """Ignoring one would give free text to a client that counts on a format."""
    for name in GuideFields.model_fields:
        if fields.get(name) and fields[name] != {"type": "text"}:
            raise RequestError(
                f"'{name}' is not supported on this route, which takes a schema in '{own_field}'.",
                param=name,
                code="unsupported_parameter",
            )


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
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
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


_TEXTS = ("content", "reasoning_content")
_QUOTED_FIELD = re.compile(r"'([a-z_]+)(?:\.[^' ]*?(name|arguments)?)?'")


@contextlib.contextmanager
def own_field_names(names: Mapping[str, str]) -> Iterator[None]:
    """Make a refusal of the chat request name the fields that the client sent.

    Of a path into a field, only a last step that every API shares is kept: translating moves things about.
    """

    def rename(quoted: re.Match[str]) -> str:
        field, step = quoted.groups()
        if field not in names:
            return quoted[0]
        return f"'{step}' in '{names[field]}'" if step else f"'{names[field]}'"

    try:
        yield
    except RequestError as error:
        message = _QUOTED_FIELD.sub(rename, str(error))
        param = error.param and names.get(error.param, error.param)
        raise RequestError(message, param=param, code=error.code) from None
