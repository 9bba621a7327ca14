"""The operator's routes: looking at the cluster, and changing its nodes, traffic and caches."""

from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from splitserve.api.access.sites import LOCAL_NAMES, is_own_page
from splitserve.api.coordinator_client.client import CoordinatorClient
from splitserve.api.errors import ApiError
from splitserve.api.fields.revision_choice import parse_weights
from splitserve.coordinator.backend import LastNodeError, UnknownNodeError
from splitserve.coordinator.remote.messages import (
    Describe,
    DrainNode,
    ResetCache,
    SetRole,
    SetWeights,
)

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
ROLE_CHOICES: tuple[Literal["prefill", "decode", "mixed", "auto"], ...] = (
    "prefill",
    "decode",
    "mixed",
    "auto",
)


def changes_cluster(method: str, path: str) -> bool:
    """By prefix, so that it covers every spelling that the router takes."""
    reads = method in ("GET", "HEAD", "OPTIONS")
    return not reads and path.startswith(("/cluster/", "/reset_prefix_cache"))


def add_cluster_routes(app: FastAPI, coordinator: CoordinatorClient) -> None:
    _add_node_routes(app, coordinator)

    @app.get("/cluster")
    async def cluster() -> Response:
        return JSONResponse(await coordinator.call(Describe()))

    @app.post("/cluster/traffic")
    async def split_traffic(request: Request) -> Response:
        _refuse_web_pages(request, "split the traffic")
        try:
            await coordinator.call(
                SetWeights(parse_weights(",".join(request.query_params.getlist("weights"))))
            )
        except LastNodeError as error:
            raise ApiError(str(error), status=409, code="no_weighted_revision") from None
        return JSONResponse({"revisions": (await coordinator.call(Describe()))["revisions"]})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        _refuse_web_pages(request, "reset the prefix cache")
        await coordinator.call(ResetCache())
        return Response()


def _add_node_routes(app: FastAPI, coordinator: CoordinatorClient) -> None:
    @app.post("/cluster/nodes/{node_id:path}/drain")
    async def drain(node_id: str, request: Request) -> Response:
        _refuse_web_pages(request, "drain a node")
        force = _BOOLEANS.get(request.query_params.get("force", "false").lower())
        if force is None:
            raise ApiError("'force' must be true or false.", param="force")
        try:
            pid = await coordinator.call(DrainNode(node_id, force))
        except UnknownNodeError as error:
            raise ApiError(str(error), status=404, code="node_not_found") from None
        except LastNodeError as error:
            message = f"{error} Start another first, or add --force (?force=true)."
            raise ApiError(message, status=409, code="last_node") from None
        return JSONResponse({"id": node_id, "pid": pid, "state": "draining"}, 202)

    @app.post("/cluster/nodes/{node_id:path}/role")
    async def set_role(node_id: str, request: Request) -> Response:
        _refuse_web_pages(request, "set a node's role")
        role = next((each for each in ROLE_CHOICES if each == request.query_params.get("role")), None)
        if role is None:
            raise ApiError(f"The query must have 'role', as one of {', '.join(ROLE_CHOICES)}.", param="role")
        try:
            await coordinator.call(SetRole(node_id, role))
        except UnknownNodeError as error:
            raise ApiError(str(error), status=404, code="node_not_found") from None
        # A node is not listed until its first heartbeat.
        listed = (
            node["role"] for node in (await coordinator.call(Describe()))["nodes"] if node["id"] == node_id
        )
        return JSONResponse({"id": node_id, "role": next(listed, role), "role_pinned": role != "auto"})


def _refuse_web_pages(request: Request, action: str) -> None:
    """Even those that CORS allows: leave to generate is not leave to operate the cluster."""
    if "origin" in request.headers and not is_own_page(request.headers, LOCAL_NAMES):
        raise ApiError(f"A web page may not {action}.", status=403, code="cross_site_request")
