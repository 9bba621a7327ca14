"""The route of OpenAI's Responses API."""

from splitserve.api.chat.translation import own_field_names
from splitserve.api.chat.turn import ChatRequest, prepare_turn
from splitserve.api.fields.body import json_object, validated
from splitserve.api.openai_responses.reply import ResponsesReply
from splitserve.api.openai_responses.request import CHAT_FIELD_NAMES, ResponsesRequest, refuse_hosted_features
from splitserve.api.openapi.reply_schemas import named
from splitserve.api.pipeline.prepared import PreparedRequest
from splitserve.api.routing import Routes, generation
from splitserve.text.served_model import ServedModel

routes = Routes()


@routes.add(
    "POST /v1/responses",
    "createResponse",
    "Answer a chat, as OpenAI's Responses API does, storing nothing",
    generation,
    reply=named("Response"),
    bodies=(ResponsesRequest,),
    event=named("ResponseEvent"),
)
def prepare_response(body: bytes, model: ServedModel, max_model_len: int) -> PreparedRequest:
    fields = json_object(body, model)
    refuse_hosted_features(fields)
    request = validated(ResponsesRequest, fields)
    chat = request.chat_fields()
    with own_field_names(CHAT_FIELD_NAMES):
        turn = prepare_turn(validated(ChatRequest, chat), model, max_model_len)
    return PreparedRequest(
        [turn.prompt], request.stream, ResponsesReply(turn, request, model.name), request.priority
    )
