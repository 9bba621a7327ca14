"""Rewrites the messages of a tool loop, so that a template which is picky, or knows no tools, takes them."""

import itertools
from typing import Any

from splitserve.text.turns.tool_formats import END_RESULT, RESULT, ToolFormat, as_json

Fields = dict[str, Any]
"""A message or a tool, as templates take it."""


def with_acceptable_ids(messages: list[Fields], tool_format: ToolFormat) -> list[Fields]:
    fit, result = tool_format.acceptable_id, []
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [c | {"id": fit(c["id"])} for c in message["tool_calls"]]}
        if message["role"] == "tool":
            message = message | {"tool_call_id": fit(message.get("tool_call_id", ""))}
        result.append(message)
    return result


def with_single_calls(messages: list[Fields]) -> list[Fields]:
    """Calls that were made together become one turn each, followed by its result."""
    result: list[Fields] = []
    unshown: dict[str, list[Fields]] = {}
    for message in messages:
        if message["role"] != "tool":
            result += itertools.chain.from_iterable(unshown.values())
            unshown = {}
        calls = message.get("tool_calls", ())
        if len(calls) > 1:
            for call in calls[1:]:
                turn = {"role": "assistant", "content": "", "tool_calls": [call]}
                unshown.setdefault(call["id"], []).append(turn)
            message = message | {"tool_calls": calls[:1]}
        result += [*unshown.pop(message.get("tool_call_id", ""), ()), message]
    return [*result, *itertools.chain.from_iterable(unshown.values())]


def with_calls_as_text(messages: list[Fields], tool_format: ToolFormat) -> list[Fields]:
    """Results become the user's words. They join the user's next ones, so that the roles still alternate."""
    turns: list[tuple[Fields, list[str]]] = []
    after_result = False
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            message, text = {"role": "user"}, f"{RESULT}\n{text}\n{END_RESULT}"
        elif "tool_calls" in message:
            calls = [(c["function"]["name"], c["function"]["arguments"]) for c in message["tool_calls"]]
            text = "\n".join(filter(None, (text, tool_format.write(calls))))
            message = {name: value for name, value in message.items() if name != "tool_calls"}
        if after_result and message["role"] == "user":
            turns[-1][1].append(text)
        else:
            turns.append((message, [text]))
        after_result = role == "tool"
    return [message | {"content": "\n".join(texts)} for message, texts in turns]


def describe_tools(tools: list[Fields], tool_format: ToolFormat) -> str:
    listed = "\n".join(map(as_json, tools))
    example = tool_format.write([("function_name", {"argument_name": "value"})])
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write its name and its arguments in this form:\n{example}"
    )
