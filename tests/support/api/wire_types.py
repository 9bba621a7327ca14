"""Replies and events, checked against the SDKs' own types and against the server's OpenAPI document."""

import functools
import json
import re

import jsonschema
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from splitserve.api.app import ROUTES
from splitserve.api.openapi.document import openapi_document
from splitserve.client.sse import json_events

_SDK_TYPES = {
    "/v1/messages": (Message, RawMessageStreamEvent),
    "/v1/responses": (Response, ResponseStreamEvent),
}

_adapter = functools.cache(TypeAdapter)


def strictly(kind, fields):
    """No coercion, no missing field, and no field that the SDK does not know."""
    _adapter(kind).validate_json(json.dumps(fields), strict=True, extra="forbid")
    return fields


@functools.cache
def _documented(path, stream):
    document = openapi_document(ROUTES, "t", "0", "m")
    content = document["paths"][path]["post"]["responses"]["200"]["content"]
    schema = content["text/event-stream"]["x-event-data"] if stream else content["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]})


def events_of(path, body):
    """Each must be a frame of its own, named after its `type` if it has one."""
    events = json_events(body)
    names = re.findall(r"^(?:event: (.*)\n)?data: \{.*\n\n", body.decode(), re.MULTILINE)
    assert names == [event.get("type", "") for event in events]
    for event in events:
        _documented(path, True).validate(event)
    return events


def checked(api, path, fields):
    """The reply, or with `stream` its events."""
    status, body = api.raw("POST", path, fields)
    assert status == 200, body
    path = path.partition("?")[0]
    whole, event = _SDK_TYPES[path]
    if fields.get("stream"):
        return [strictly(event, each) for each in events_of(path, body)]
    _documented(path, False).validate(json.loads(body))
    return strictly(whole, json.loads(body))
