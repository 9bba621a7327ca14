"""The routes for watching a server: the metrics, and the live page."""

from fastapi import FastAPI, Response

from splitserve.api.admin.page import page_response
from splitserve.api.coordinator_client.client import CoordinatorClient
from splitserve.coordinator.remote.messages import (
    Scrape,
)

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def add_watch_routes(app: FastAPI, coordinator: CoordinatorClient, model_name: str) -> None:
    page = page_response()

    @app.get("/")
    async def show_page() -> Response:
        return Response(page.body, headers=page.headers)

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(await coordinator.call(Scrape(model_name)), media_type=METRICS_TYPE)
