"""A conversation as the text of a prompt."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from jinja2 import TemplateSyntaxError
from pydantic import BaseModel, Field, field_validator, model_validator

from coordinator.api.errors import RequestError
from paged_engine.core.errors import SetupError

MAX_MESSAGES = 16384
MAX_TOOLS = 1024
"""Of a request, and calls of one message."""


class NullIsAbsent(BaseModel):
    """SDKs send null for fields that were never set. Unknown fields are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, BaseModel):
            fields = fields.model_dump()
        if isinstance(fields, Mapping):
            return {name: value for name, value in fields.items() if value is not None}
        return fields


class Function(NullIsAbsent):
    name: str = Field(max_length=256, pattern=r"^[A-Za-z0-9_.:/-]+$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(NullIsAbsent):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(NullIsAbsent):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(NullIsAbsent):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(NullIsAbsent):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    function_call: Any = Field(default=None, exclude=True)

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "\n".join(map(_text_of_part, content)) if isinstance(content, list) else content

    @field_validator("function_call")
    @classmethod
    def _no_calls(cls, calls: Any) -> Any:
        if calls:
            raise ValueError("it is not supported by this server: send 'tool_calls'")
        return calls

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs 'content'")
        return self


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "refusal"):
        raise ValueError(f"only text parts are supported, not a part of type {kind!r:.64}")
    text = part.get(kind)
    if not isinstance(text, str):
        raise ValueError(f"a {kind} part needs a string in '{kind}'")
    return text


class Conversation(NullIsAbsent):
    """Everything that decides a chat's prompt."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False
    """Off, because the template writes the special tokens: the tokenizer would add a second BOS."""

    @model_validator(mode="after")
    def _one_ending(self) -> Self:
        if self.continue_final_message:
            if self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set:
                raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
            self.add_generation_prompt = False
        return self


class ChatTemplate:
    """Renders with transformers, in its Jinja sandbox, so that prompts are the ones that it would make."""

    def __init__(self, pretrained: Any, override: str | None) -> None:
        """`override` is a template, or the path of one, to use in place of the tokenizer's own."""
        self._pretrained = pretrained
        own = pretrained.chat_template
        if override is not None:
            self._source: str | None = _read_template(override)
        else:
            self._source = own.get("default") if isinstance(own, dict) else own
        # A variable with one of these names would steer the renderer instead of reaching the template.
        arguments = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"}
        self._check_syntax()

    def render(self, conversation: Conversation) -> str:
        if self._source is None:
            raise RequestError(
                "This model has no chat template. Send it a plain prompt, or give it a template with "
                "--chat-template.",
                param="messages",
            )
        if reserved := self._reserved.intersection(conversation.chat_template_kwargs):
            raise RequestError(
                f"'chat_template_kwargs' cannot set '{min(reserved)}'.", param="chat_template_kwargs"
            )
        messages = [message.model_dump(exclude_none=True) for message in conversation.messages]
        if "'developer'" not in self._source and '"developer"' not in self._source:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            text: str = self._pretrained.apply_chat_template(
                messages,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **conversation.chat_template_kwargs,
            )
        except Exception as error:  # A template is a program: it can raise anything.
            raise RequestError(f"The chat template refused 'messages': {error}", param="messages") from error
        return text

    def _check_syntax(self) -> None:
        """Compile the template now. It may have its reasons to refuse this one conversation."""
        try:
            self.render(Conversation(messages=[Message(role="user", content="Hello")]))
        except RequestError as error:
            cause = error.__cause__
            if isinstance(cause, TemplateSyntaxError):
                raise SetupError(
                    f"The chat template is not valid Jinja, at line {cause.lineno}: {cause.message}"
                ) from cause


def _read_template(text_or_path: str) -> str:
    if "{{" in text_or_path or "{%" in text_or_path:
        return text_or_path
    try:
        return Path(os.path.expanduser(text_or_path)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(
            f"The chat template {text_or_path!r} is neither Jinja text nor a file that can be read: {error}"
        ) from error
