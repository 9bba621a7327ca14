"""The routes."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from coordinator.api.chat_completions import prepare_chat
from coordinator.api.completions import prepare_completion
from coordinator.api.errors import ApiError
from coordinator.api.openai_request import unknown_model
from coordinator.api.pipeline import Exchange, Pipeline, error_response

MAX_BODY_BYTES = 8 * 2**20


def build_app(pipeline: Pipeline) -> FastAPI:
    model, backend = pipeline.model, pipeline.backend
    release = version("splitserve")
    app = FastAPI(title="Splitserve", version=release, openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _as_error_object)

    def model_card() -> dict[str, Any]:
        return {
            "id": model.name,
            "object": "model",
            "created": model.created,
            "owned_by": "splitserve",
            "root": model.root,
            "max_model_len": backend.max_model_len,
        }

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return Exchange(pipeline, prepare_chat, await _read_body(request))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return Exchange(pipeline, prepare_completion, await _read_body(request))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if not name:
            return await list_models()
        if name != model.name:
            raise unknown_model(name, model)
        return JSONResponse(model_card())

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not backend.ready:
            raise ApiError("No node is ready.", status=503, code="unavailable")
        return Response()

    @app.get("/version")
    async def show_version() -> Response:
        return JSONResponse({"version": release})

    @app.get("/cluster")
    async def cluster() -> Response:
        return JSONResponse(backend.describe())

    return app


async def _read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            _check_size(len(body))
    except ClientDisconnect:
        raise ApiError("The request's body was cut short.") from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The request's body is larger than the limit of {MAX_BODY_BYTES} bytes."
        raise ApiError(message, status=413, code="request_too_large")


async def _as_error_object(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        response = error_response(ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    return error_response(ApiError("The server failed on this request. Its log has the cause.", status=500))
