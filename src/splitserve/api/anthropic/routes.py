"""The routes of Anthropic's Messages API."""

from typing import Any

from splitserve.api.anthropic.reply import MessagesReply
from splitserve.api.anthropic.request import CountTokensRequest, MessagesRequest, refuse_hosted_features
from splitserve.api.chat.translation import own_field_names
from splitserve.api.chat.turn import ChatRequest, encode_turn, prepare_turn
from splitserve.api.fields.body import json_object, validated
from splitserve.api.openapi.reply_schemas import named
from splitserve.api.pipeline.prepared import PreparedRequest
from splitserve.api.routing import Routes, generation, text_only
from splitserve.text.served_model import ServedModel

routes = Routes()


@routes.add(
    "POST /v1/messages",
    "createMessage",
    "Answer a chat, as Anthropic's Messages API does",
    generation,
    reply=named("AnthropicMessage"),
    bodies=(MessagesRequest,),
    event=named("AnthropicEvent"),
)
def prepare_message(body: bytes, model: ServedModel, max_model_len: int) -> PreparedRequest:
    fields = json_object(body, model)
    refuse_hosted_features(fields)
    request = validated(MessagesRequest, fields)
    chat = request.chat_fields()
    with own_field_names(request.chat_field_names()):
        turn = prepare_turn(validated(ChatRequest, chat), model, max_model_len)
    reply = MessagesReply(turn, model.name, stream=request.stream, omits_thinking=request.omits_thinking)
    return PreparedRequest([turn.prompt], request.stream, reply, request.priority)


@routes.add(
    "POST /v1/messages/count_tokens",
    "countMessageTokens",
    "Count the prompt of a Messages request",
    text_only,
    reply=named("TokenCount"),
    bodies=(CountTokensRequest,),
)
def count_tokens(body: bytes, model: ServedModel, max_model_len: int) -> dict[str, Any]:
    fields = json_object(body, model)
    refuse_hosted_features(fields)
    request = validated(CountTokensRequest, fields)
    chat = request.chat_fields()
    with own_field_names(request.chat_field_names()):
        return {"input_tokens": len(encode_turn(validated(ChatRequest, chat), model))}
