"""The adapter for `POST /v1/messages`, and the answer of `POST /v1/messages/count_tokens`."""

from typing import Any

from splitserve.api.chat_translation import own_field_names
from splitserve.api.chat_turn import ChatRequest, encode_turn, prepare_turn
from splitserve.api.fields.body import json_object, validated
from splitserve.api.job import Job
from splitserve.api.messages.reply import MessagesReply
from splitserve.api.messages.request import CountTokensRequest, MessagesRequest, refuse_hosted_features
from splitserve.text.served_model import ServedModel


def prepare_message(body: bytes, model: ServedModel, max_model_len: int) -> Job:
    fields = json_object(body, model)
    refuse_hosted_features(fields)
    request = validated(MessagesRequest, fields)
    chat = request.chat_fields()
    with own_field_names(request.chat_field_names()):
        turn = prepare_turn(validated(ChatRequest, chat), model, max_model_len)
    reply = MessagesReply(turn, model.name, stream=request.stream, omits_thinking=request.omits_thinking)
    return Job([turn.prompt], request.stream, reply, request.priority)


def count_tokens(body: bytes, model: ServedModel, max_model_len: int) -> dict[str, Any]:
    fields = json_object(body, model)
    refuse_hosted_features(fields)
    request = validated(CountTokensRequest, fields)
    chat = request.chat_fields()
    with own_field_names(request.chat_field_names()):
        return {"input_tokens": len(encode_turn(validated(ChatRequest, chat), model))}
