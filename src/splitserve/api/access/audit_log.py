"""A line in the log for each attempt to change the cluster, whether or not it is refused."""

import logging
from urllib.parse import parse_qsl

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitserve.api.access.callers import Keyring
from splitserve.api.admin.cluster_routes import changes_cluster

logger = logging.getLogger(__name__)

_PARAMETERS = ("force", "role", "weights")
"""The rest of a query is left out, since a client may have put its key there."""


class AuditLog:
    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app = app
        self._keyring = keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not changes_cluster(scope["method"], scope["path"]):
            await self._app(scope, receive, send)
            return

        async def log_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._log(scope, message["status"])
            await send(message)

        await self._app(scope, receive, log_and_send)

    def _log(self, scope: Scope, status: int) -> None:
        pairs = parse_qsl(scope["query_string"].decode("latin-1"))
        query = "&".join(f"{name}={value}" for name, value in pairs if name in _PARAMETERS)
        logger.log(
            logging.INFO if status < 400 else logging.WARNING,
            "%s %.400a from %s with %s answered %d",
            scope["method"],
            f"{scope['path']}?{query}" if query else scope["path"],
            scope["client"][0] if scope["client"] else "an unknown address",
            self._keyring.identify(scope),
            status,
        )
