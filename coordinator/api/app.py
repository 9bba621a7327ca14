"""The routes."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from coordinator.api.chat_completions import prepare_chat
from coordinator.api.cluster_routes import add_cluster_routes
from coordinator.api.completions import prepare_completion
from coordinator.api.errors import ApiError, error_response, internal_failure, shutting_down
from coordinator.api.job import Adapter
from coordinator.api.openai_request import unknown_model
from coordinator.api.pipeline import Exchange, Pipeline
from coordinator.api.version import installed_version

MAX_BODY_BYTES = 8 * 2**20


def build_app(pipeline: Pipeline) -> FastAPI:
    app = FastAPI(title="Splitserve", version=installed_version(), openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _as_error_object)
    _add_generation_route(app, pipeline, "/v1/chat/completions", prepare_chat)
    _add_generation_route(app, pipeline, "/v1/completions", prepare_completion)
    _add_information_routes(app, pipeline)
    add_cluster_routes(app, pipeline.backend)
    return app


def _add_generation_route(app: FastAPI, pipeline: Pipeline, path: str, adapter: Adapter) -> None:
    @app.post(path)
    async def generate(request: Request) -> Response:
        body = await _read_body(request)
        if pipeline.closing.is_set():
            raise shutting_down()
        return Exchange(pipeline, adapter, body)


def _add_information_routes(app: FastAPI, pipeline: Pipeline) -> None:
    model, backend = pipeline.model, pipeline.backend

    def model_card() -> dict[str, Any]:
        return {
            "id": model.name,
            "object": "model",
            "created": model.created,
            "owned_by": "splitserve",
            "root": model.root,
            "max_model_len": backend.max_model_len,
        }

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
        if pipeline.closing.is_set():
            raise shutting_down()
        if not backend.ready:
            raise ApiError("No node is ready.", status=503, code="unavailable")
        return Response()

    @app.get("/version")
    async def show_version() -> Response:
        return JSONResponse({"version": app.version})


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
    path = request.scope["path"]
    if isinstance(error, ApiError):
        return error_response(error, path)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path:.200}"
        response = error_response(ApiError(message, status=error.status_code), path)
        response.headers.update(error.headers or {})
        return response
    return error_response(internal_failure(), path)
