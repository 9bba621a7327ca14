"""Draining a node over HTTP, and closing the server to new requests."""

import pytest

from splitserve.coordinator.errors import LastNodeError, UnknownNodeError
from support.api.scripted_coordinator import WAIT_S, Gate
from support.waiting import eventually


def drain(api, path="node-1/drain", **headers):
    return api.post(f"/cluster/nodes/{path}", **headers)


def test_a_drain_is_accepted(api):
    assert drain(api) == (202, {"id": "node-1", "pid": 4242, "state": "draining"})
    assert drain(api, "rack%2F1/drain?force=true", Origin=api.url)[0] == 202
    assert api.coordinator.drains == [("node-1", False), ("rack/1", True)]


@pytest.mark.parametrize(
    ("refusal", "status", "code"),
    [(UnknownNodeError("Why."), 404, "node_not_found"), (LastNodeError("Why."), 409, "last_node")],
)
def test_a_refusal_is_an_error_object(api, refusal, status, code):
    api.coordinator.refusal = refusal
    answered, body = drain(api)
    assert (answered, body["error"]["code"]) == (status, code)
    assert body["error"]["message"].startswith("Why.")


def test_no_web_page_can_drain(api):
    for origin in ("https://site.example", "null", "http://127.0.0.1:1", "http://[", ""):
        assert drain(api, Origin=origin)[0] == 403
    assert drain(api, Origin="http://site.example", Host="site.example")[0] == 403
    assert drain(api, "node-1/drain?force=perhaps")[1]["error"]["param"] == "force"
    assert api.raw("GET", "/cluster/nodes/node-1/drain")[0] == 405
    assert api.coordinator.drains == []


def test_a_closing_server_finishes_what_it_has_and_then_ends(serve, smollm):
    api, gate = serve(smollm), Gate()
    api.coordinator.play(100, gate, 101)
    live = api.create("chat", stream=True, max_tokens=2)
    assert gate.reached.wait(WAIT_S)
    api.refuse_new_requests()
    eventually(lambda: api.raw("GET", "/health")[0] == 503)
    assert api.refusal("chat", 503)["message"] == "The server is shutting down."
    assert api.raw("GET", "/cluster")[0] == 200
    gate.open()
    assert [chunk.choices[0].finish_reason for chunk in live] == [None, "length"]
    eventually(lambda: not api.running)
