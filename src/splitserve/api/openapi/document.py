"""The OpenAPI document. The routes read their own bodies, so FastAPI cannot work it out."""

from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from splitserve.api.admin.cluster_routes import ROLE_CHOICES, changes_cluster
from splitserve.api.chat_turn import ChatRequest
from splitserve.api.http.body_reader import MAX_BODY_BYTES
from splitserve.api.http.json_body import MAX_NESTING
from splitserve.api.messages.request import CountTokensRequest, MessagesRequest
from splitserve.api.openai.completions import CompletionRequest
from splitserve.api.openai.token_routes import DetokenizeRequest, TokenizeChatRequest, TokenizePromptRequest
from splitserve.api.openapi.reply_schemas import (
    BOOLEAN,
    OBJECT,
    STRING,
    Schema,
    either,
    named,
    reply_schemas,
    word,
)
from splitserve.api.responses.request import ResponsesRequest

_ADMIN_KEY = "A key from --admin-key. It is needed once the server has any key, or requires certificates."


class Operation(NamedTuple):
    method: str
    path: str
    name: str
    summary: str
    reply: Schema | None = None
    bodies: tuple[type[BaseModel], ...] = ()
    """The request is one of these."""
    event: Schema | None = None
    """The data of each server-sent event, if it can stream."""
    parameters: tuple[Schema, ...] = ()
    status: int = 200
    media_type: str = "application/json"


def _in_path(name: str) -> Schema:
    return {"name": name, "in": "path", "required": True, "schema": STRING}


OPERATIONS = (
    Operation(
        "post",
        "/v1/chat/completions",
        "createChatCompletion",
        "Answer a chat, as OpenAI's Chat Completions API does",
        named("ChatCompletion"),
        (ChatRequest,),
        either(named("ChatCompletionChunk"), named("Error")),
    ),
    Operation(
        "post",
        "/v1/completions",
        "createCompletion",
        "Continue or score prompts",
        named("Completion"),
        (CompletionRequest,),
        either(named("CompletionChunk"), named("Error")),
    ),
    Operation(
        "post",
        "/v1/responses",
        "createResponse",
        "Answer a chat, as OpenAI's Responses API does, storing nothing",
        named("Response"),
        (ResponsesRequest,),
        named("ResponseEvent"),
    ),
    Operation(
        "post",
        "/v1/messages",
        "createMessage",
        "Answer a chat, as Anthropic's Messages API does",
        named("AnthropicMessage"),
        (MessagesRequest,),
        named("AnthropicEvent"),
    ),
    Operation(
        "post",
        "/v1/messages/count_tokens",
        "countMessageTokens",
        "Count the prompt of a Messages request",
        named("TokenCount"),
        (CountTokensRequest,),
    ),
    Operation(
        "post",
        "/tokenize",
        "tokenize",
        "Turn a prompt or a chat into token ids",
        named("Tokens"),
        (TokenizePromptRequest, TokenizeChatRequest),
    ),
    Operation(
        "post", "/detokenize", "detokenize", "Turn ids into text", named("DecodedText"), (DetokenizeRequest,)
    ),
    Operation("get", "/tokenizer_info", "showTokenizer", "Describe the tokenizer", named("TokenizerInfo")),
    Operation(
        "get", "/v1/models", "listModels", "List the model under each of its names", named("ModelList")
    ),
    Operation(
        "get",
        "/v1/models/{name}",
        "showModel",
        "Show a model",
        named("Model"),
        parameters=(_in_path("name"),),
    ),
    Operation("get", "/health", "checkHealth", "Succeed if requests can be served"),
    Operation("head", "/health", "probeHealth", "Succeed if requests can be served"),
    Operation("get", "/version", "showVersion", "Show the server's version", named("Version")),
    Operation("get", "/openapi.json", "showOpenApi", "Show this document", OBJECT),
    Operation("get", "/cluster", "showCluster", "Show the nodes and their links", named("Cluster")),
    Operation(
        "post",
        "/cluster/nodes/{node_id}/drain",
        "drainNode",
        "Move a node's requests to others, and stop it",
        named("DrainingNode"),
        parameters=(_in_path("node_id"), {"name": "force", "in": "query", "schema": BOOLEAN}),
        status=202,
    ),
    Operation(
        "post",
        "/cluster/nodes/{node_id}/role",
        "setNodeRole",
        "Pin a node to a role, or with auto unpin it",
        named("NodeRole"),
        parameters=(
            _in_path("node_id"),
            {"name": "role", "in": "query", "required": True, "schema": word(*ROLE_CHOICES)},
        ),
    ),
    Operation(
        "post",
        "/cluster/traffic",
        "splitTraffic",
        "Split new requests between revisions, as in default:95,v2:5, or with auto by their ready nodes",
        named("Traffic"),
        parameters=(
            {"name": "weights", "in": "query", "required": True, "schema": STRING, "example": "auto"},
        ),
    ),
    Operation(
        "get", "/metrics", "showMetrics", "Show the metrics, for Prometheus", STRING, media_type="text/plain"
    ),
    Operation(
        "get", "/", "showPage", "Show the live page, which needs no key", STRING, media_type="text/html"
    ),
    Operation("post", "/reset_prefix_cache", "resetPrefixCache", "Empty every node's prefix cache"),
)


def openapi_document(title: str, version: str, model_names: tuple[str, ...]) -> dict[str, Any]:
    bodies = [body for operation in OPERATIONS for body in operation.bodies]
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    requests = definitions["$defs"]
    for body in bodies:
        requests[body.__name__]["properties"]["model"] = word(*model_names)
    paths: dict[str, dict[str, Any]] = {}
    for operation in OPERATIONS:
        accepted = [references[body, "validation"] for body in operation.bodies]
        paths.setdefault(operation.path, {})[operation.method] = _describe(operation, accepted)
    description = (
        f"A body has at most {MAX_BODY_BYTES} bytes and {MAX_NESTING} levels of nesting. "
        "A field that is null counts as absent. A key is needed only if the server was given one."
    )
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    admin_keys = {f"{name}Admin": key | {"description": _ADMIN_KEY} for name, key in keys.items()}
    for operation in OPERATIONS:
        if changes_cluster(operation.method.upper(), operation.path):
            paths[operation.path][operation.method]["security"] = _any_of(admin_keys)
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": version, "description": description},
        "paths": paths,
        "security": _any_of(keys),
        "components": {"schemas": requests | reply_schemas(), "securitySchemes": keys | admin_keys},
    }


def _any_of(schemes: dict[str, Any]) -> list[Schema]:
    """Or none, on a server with no key."""
    return [{}, *({name: []} for name in schemes)]


def _describe(operation: Operation, accepted: list[Schema]) -> dict[str, Any]:
    answer: dict[str, Any] = {"description": "The answer."}
    if operation.reply is not None:
        answer["content"] = {operation.media_type: {"schema": operation.reply}}
    if operation.event is not None:
        answer["description"] = (
            "The answer. With `stream`, it is events, whose data `x-event-data` describes."
        )
        answer["content"]["text/event-stream"] = {"x-event-data": operation.event}
    error = _json(named("AnthropicError" if operation.path.startswith("/v1/messages") else "Error"))
    errors = {
        "4XX": {"description": "The request was refused, for the cause given.", "content": error},
        "5XX": {"description": "No node can serve, or the server is stopping or failed.", "content": error},
    }
    fields = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": operation.parameters,
        "responses": {str(operation.status): answer, **errors},
    }
    if accepted:
        body = accepted[0] if len(accepted) == 1 else {"oneOf": accepted}
        fields["requestBody"] = {"required": True, "content": _json(body)}
    return fields


def _json(schema: Schema) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
