"""The limit on nesting in a request's body."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.api.errors import RequestError
from coordinator.api.openapi import OPERATIONS
from coordinator.api.request_body import MAX_NESTING, check_nesting


def nested(levels, innermost=0):
    for level in range(levels):
        innermost = [innermost] if level % 2 else {"a": innermost}
    return innermost


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.lists(st.text('[]{}"\\é', max_size=8), max_size=6))
def test_only_brackets_outside_strings_count(texts):
    def body(levels):
        return json.dumps([*texts, "[" * 200, nested(levels - 2, texts), *texts, [], {}]).encode()

    check_nesting(body(MAX_NESTING))
    with pytest.raises(RequestError, match=f"limit of {MAX_NESTING}"):
        check_nesting(body(MAX_NESTING + 1))


@pytest.mark.parametrize("path", [operation.path for operation in OPERATIONS if operation.bodies])
def test_every_route_refuses_a_deep_body(api, path):
    for body in ({"unknown": nested(MAX_NESTING)}, b"[" * 2**20):
        status, answer = api.raw("POST", path, body)
        assert status == 400
        assert f"limit of {MAX_NESTING} levels" in json.loads(answer)["error"]["message"]


def test_a_body_at_the_limit_is_served(api):
    api.backend.max_model_len = 4096
    used = {"type": "tool_use", "id": "1", "name": "f", "input": nested(MAX_NESTING - 5)}
    messages = [{"role": "assistant", "content": [used]}, {"role": "user", "content": "Hi"}]
    assert api.raw("POST", "/v1/messages", {"max_tokens": 1, "messages": messages})[0] == 200
