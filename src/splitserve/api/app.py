"""The routes."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from splitserve.api.admin.cluster_routes import add_cluster_routes
from splitserve.api.admin.watch_routes import add_watch_routes
from splitserve.api.errors import ApiError, error_response, internal_failure, serving_failure, shutting_down
from splitserve.api.http.body_reader import MAX_BODY_BYTES, read_body
from splitserve.api.job import Adapter
from splitserve.api.messages.routes import count_tokens, prepare_message
from splitserve.api.openai.chat_completions import prepare_chat
from splitserve.api.openai.completions import prepare_completion
from splitserve.api.openai.token_routes import detokenize, tokenize, tokenizer_info
from splitserve.api.openapi.document import openapi_document
from splitserve.api.pipeline import Exchange, Pipeline
from splitserve.api.responses.routes import prepare_response
from splitserve.coordinator.backend import ServingError
from splitserve.text.served_model import ServedModel
from splitserve.version import installed_version

TEXT_THREADS = 2
"""Of the routes that only handle text, so that a flood of them leaves threads to prepare generations."""

TextAnswer = Callable[[bytes, ServedModel, int], dict[str, Any]]
"""Takes what an `Adapter` takes."""


def build_app(pipeline: Pipeline) -> FastAPI:
    app = FastAPI(title="Splitserve", version=installed_version(), openapi_url=None)
    for kind in (ApiError, ServingError, HTTPException, Exception):
        app.add_exception_handler(kind, _as_error_object)
    _add_generation_route(app, pipeline, "/v1/chat/completions", prepare_chat)
    _add_generation_route(app, pipeline, "/v1/completions", prepare_completion)
    _add_generation_route(app, pipeline, "/v1/responses", prepare_response)
    _add_generation_route(app, pipeline, "/v1/messages", prepare_message)
    threads = asyncio.Semaphore(TEXT_THREADS)
    _add_text_route(app, pipeline, "/v1/messages/count_tokens", count_tokens, threads)
    _add_text_route(app, pipeline, "/tokenize", tokenize, threads)
    _add_text_route(app, pipeline, "/detokenize", detokenize, threads)
    _add_information_routes(app, pipeline)
    _add_description_routes(app, pipeline.model)
    add_cluster_routes(app, pipeline.coordinator)
    add_watch_routes(app, pipeline.coordinator, pipeline.model.name)
    return app


def _add_generation_route(app: FastAPI, pipeline: Pipeline, path: str, adapter: Adapter) -> None:
    @app.post(path)
    async def generate(request: Request) -> Response:
        body = await read_body(request)
        if pipeline.closing.is_set():
            raise shutting_down()
        return Exchange(pipeline, adapter, body)


def _add_text_route(
    app: FastAPI, pipeline: Pipeline, path: str, answer: TextAnswer, threads: asyncio.Semaphore
) -> None:
    def work(body: bytes, max_model_len: int) -> Response:
        return _json(to_json(answer(body, pipeline.model, max_model_len)))

    @app.post(path)
    async def handle(request: Request) -> Response:
        max_model_len = pipeline.coordinator.max_model_len
        # The context does not bound this work, and a megabyte takes about a second.
        body = await read_body(request, min(max(2 * 2**20, 16 * max_model_len), MAX_BODY_BYTES))
        async with threads:
            if await request.is_disconnected():
                raise ApiError("The client left while its request waited.")
            return await asyncio.to_thread(work, body, max_model_len)


def _add_information_routes(app: FastAPI, pipeline: Pipeline) -> None:
    model, coordinator = pipeline.model, pipeline.coordinator

    def model_card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": model.created,
            "owned_by": "splitserve",
            "root": model.root,
            "max_model_len": coordinator.max_model_len,
        }

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card(name) for name in model.names]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if not name:
            return await list_models()
        model.check_name(name)
        return JSONResponse(model_card(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if pipeline.closing.is_set():
            raise shutting_down()
        if not coordinator.ready:
            raise ApiError("No node is ready.", status=503, code="unavailable")
        return Response()


def _add_description_routes(app: FastAPI, model: ServedModel) -> None:
    @app.get("/version")
    async def show_version() -> Response:
        return JSONResponse({"version": app.version})

    @app.get("/tokenizer_info")
    async def show_tokenizer() -> Response:
        return _json(to_json(tokenizer_info(model)))

    @functools.cache
    def document() -> bytes:
        return to_json(openapi_document(app.title, app.version, model.names))

    @app.get("/openapi.json")
    async def show_openapi() -> Response:
        return _json(await asyncio.to_thread(document))


def _json(body: bytes) -> Response:
    return Response(body, media_type="application/json")


async def _as_error_object(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ApiError):
        return error_response(error, path)
    if isinstance(error, ServingError):
        return error_response(serving_failure(error), path)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path:.200}"
        response = error_response(ApiError(message, status=error.status_code), path)
        response.headers.update(error.headers or {})
        return response
    return error_response(internal_failure(), path)
