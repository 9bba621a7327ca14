"""Priorities, limits in headers, and refusals, on every generation route."""

import json

import openai
import pytest

from splitserve.coordinator.errors import OverloadedError
from splitserve.core.slo import Slo

MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
}
each_path = pytest.mark.parametrize("path", BODIES)


def post(api, path, headers=None, **fields):
    answer = api.request("POST", path, BODIES[path] | fields, headers)
    return answer, answer.body.decode()


@each_path
def test_terms_reach_the_back_end(api, path):
    post(
        api,
        path,
        {"X-LLM-D-SLO-TTFT-MS": "1500", "x-llm-d-slo-tpot-ms": "0", "x-llm-d-slo-itl-ms": "2.5"},
        priority=-3,
    )
    asked = api.coordinator.request
    assert (asked.priority, asked.slo, asked.bulk) == (-3, Slo(1.5, None, 0.0025), False)
    post(api, path, priority=None)
    assert (api.coordinator.request.priority, api.coordinator.request.slo) == (0, Slo())


def test_a_list_of_prompts_is_bulk(api):
    post(api, "/v1/completions", prompt=["a", "b"])
    assert api.coordinator.request.bulk


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf", "1e-30", "200ms"])
def test_a_bad_limit_is_refused_by_name(api, value):
    response, text = post(api, "/v1/completions", {"x-llm-d-slo-tpot-ms": value})
    assert (response.status, json.loads(text)["error"]["param"]) == (400, "x-llm-d-slo-tpot-ms")


@each_path
def test_a_bad_priority_is_refused_by_name(api, path):
    response, text = post(api, path, priority="high")
    assert (response.status, "'priority'" in text) == (400, True)


@each_path
@pytest.mark.parametrize("streamed", [False, True])
def test_a_refusal_says_when_to_return(api, path, streamed):
    api.coordinator.refusal = OverloadedError("Busy.", 7)
    response, text = post(api, path, stream=streamed)
    assert (response.status, response.headers.get("Retry-After"), "rate_limit_error" in text) == (
        429,
        "7",
        True,
    )


def test_the_openai_client_does_not_wait_to_repeat_what_can_never_pass(api):
    api.coordinator.refusal = OverloadedError("Never.", 1, worth_retrying=False)
    with pytest.raises(openai.RateLimitError) as refusal:
        api.client.with_options(max_retries=2).completions.create(model="m", prompt="Hi")
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"
