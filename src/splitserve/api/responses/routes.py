"""The adapter for `POST /v1/responses`."""

from splitserve.api.chat_translation import own_field_names
from splitserve.api.chat_turn import ChatRequest, prepare_turn
from splitserve.api.fields.body import json_object, validated
from splitserve.api.job import Job
from splitserve.api.responses.reply import ResponsesReply
from splitserve.api.responses.request import CHAT_FIELD_NAMES, ResponsesRequest, refuse_hosted_features
from splitserve.text.served_model import ServedModel


def prepare_response(body: bytes, model: ServedModel, max_model_len: int) -> Job:
    fields = json_object(body, model)
    refuse_hosted_features(fields)
    request = validated(ResponsesRequest, fields)
    chat = request.chat_fields()
    with own_field_names(CHAT_FIELD_NAMES):
        turn = prepare_turn(validated(ChatRequest, chat), model, max_model_len)
    return Job([turn.prompt], request.stream, ResponsesReply(turn, request, model.name), request.priority)
