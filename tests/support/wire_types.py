"""Replies and events, checked against the SDKs' own types and against the server's OpenAPI document."""

import functools
import json

import jsonschema
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from splitserve.api.app import ROUTES
from splitserve.api.openapi.document import openapi_document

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
    events = []
    for frame in body.decode().split("\n\n"):
        lines = dict(line.split(": ", 1) for line in frame.split("\n") if line and not line.startswith(":"))
        if lines and lines["data"] != "[DONE]":
            events.append(json.loads(lines["data"]))
            assert lines.get("event") == events[-1].get("type")
            _documented(path, True).validate(events[-1])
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
