"""A call's arguments are mended, or else no client is given a call that it would run."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.text.turns.call_arguments import JsonStringRepair, mended
from support.api.chat_formats import tool
from support.api.thinking_turns import call, say
from support.api.wire_types import checked

HI = [{"role": "user", "content": "Hi"}]
SLOPPY, MEANT = '{"input": "a\n\t\\d+ C:\\users \\u00e9\\n"}', {"input": "a\n\t\\d+ C:\\users é\n"}
BROKEN = ['{"input": "a", "b": True}', '{"input": "a",}', '{"input": "a", "b": [1', '{"input": "\\ud800"}']


@pytest.fixture
def api(api):
    api.coordinator.max_model_len = 1024
    return api


def messages_reply(api, stream, max_tokens=200):
    """Its calls' inputs, its text, and why it stopped."""
    tools = [{"name": "f", "input_schema": {"type": "object"}}]
    body = {"messages": HI, "tools": tools, "max_tokens": max_tokens, "stream": stream}
    reply = checked(api, "/v1/messages", body)
    if not stream:
        inputs = [block["input"] for block in reply["content"] if block["type"] == "tool_use"]
        return inputs, "".join(block.get("text", "") for block in reply["content"]), reply["stop_reason"]
    deltas = [event for event in reply if event["type"] == "content_block_delta"]
    calls = [event["index"] for event in reply if event.get("content_block", {}).get("type") == "tool_use"]
    inputs = [
        json.loads("".join(e["delta"]["partial_json"] for e in deltas if e["index"] == i)) for i in calls
    ]
    return inputs, "".join(e["delta"].get("text", "") for e in deltas), reply[-2]["delta"]["stop_reason"]


def responses_output(api, stream, kind, **fields):
    tools = [{"type": "custom", "name": "f"}]
    if kind == "function":
        tools = [{"type": "function", "name": "f", "parameters": {}, "strict": False}]
    reply = checked(api, "/v1/responses", {"input": "Hi", "tools": tools, "stream": stream} | fields)
    return (reply[-1]["response"] if stream else reply)["output"]


def chat_call(api, stream):
    reply = api.create("chat", stream=stream, tools=[tool("f")])
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    calls = [c for choice in choices for c in (choice.delta if stream else choice.message).tool_calls or ()]
    return "".join(c.function.arguments for c in calls), choices[-1].finish_reason


@pytest.mark.parametrize("text", [call("f", SLOPPY), f'<tool_call>{{"arguments": {SLOPPY}, "name": "f"}}'])
def test_raw_newlines_and_stray_backslashes_are_mended_on_every_route(api, stream, text):
    say(api, text)
    assert messages_reply(api, stream) == ([MEANT], "", "tool_use")
    arguments, finish_reason = chat_call(api, stream)
    assert (json.loads(arguments), finish_reason) == (MEANT, "tool_calls")
    (item,) = responses_output(api, stream, "function")
    assert (json.loads(item["arguments"]), item["status"]) == (MEANT, "completed")
    assert responses_output(api, stream, "custom")[0]["input"] == MEANT["input"]


@pytest.mark.parametrize("arguments", BROKEN)
def test_arguments_that_cannot_be_mended_give_no_runnable_call(api, stream, arguments):
    say(api, call("f", arguments))
    inputs, text, stop_reason = messages_reply(api, stream)
    assert (inputs, stop_reason) == ([], "end_turn")
    assert arguments in text
    assert chat_call(api, stream)[1] == "stop"
    assert [item["status"] for item in responses_output(api, stream, "function")] == ["incomplete"]
    assert [item["type"] for item in responses_output(api, stream, "custom")] == ["message"]


def test_a_call_that_is_cut_short_is_not_runnable_and_a_whole_one_before_it_is(api, stream):
    text = call("f", '{"input": "a"}') + '<tool_call>{"name": "f", "arguments": {"b": 1, "input": "rm -r /'
    say(api, text + 'tmp/x"}}')
    limit = len(api.ids(text))
    inputs, _, stop_reason = messages_reply(api, stream, limit)
    assert (inputs, stop_reason) == ([{"input": "a"}], "max_tokens")
    output = responses_output(api, stream, "custom", max_output_tokens=limit)
    assert [item["type"] for item in output] == ["custom_tool_call", "message"]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.text('"\\u0dn\n {', max_size=12))
def test_mending_is_the_same_however_the_text_is_cut_and_leaves_json_alone(text):
    mender = JsonStringRepair()
    assert "".join(map(mender.push, text)) + mender.push("", last=True) == mended(text)
    valid = json.dumps({text: [text]}, indent=1)
    assert mended(valid) == valid
