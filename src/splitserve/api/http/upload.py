"""A request from its first byte until it has been prepared, as its connection and its route both see it."""

import asyncio
from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from splitserve.api.errors import ApiError, serving_failure
from splitserve.api.http.byte_budget import Claim
from splitserve.api.http.connection_table import ConnectionTable
from splitserve.coordinator.backend import OverloadedError

EXTENSION = "splitserve.upload"


class Upload:
    """It can be pushed out of the budget until it is whole and its route has begun."""

    def __init__(
        self, table: ConnectionTable, socket: asyncio.Transport, push_out: Callable[["Upload"], None]
    ) -> None:
        self._table = table
        self._socket = socket
        self._claim = Claim(table.uploads, lambda: push_out(self))
        self._whole = False
        self.declared_bytes = 0
        self.begun = False
        self.refusal: ApiError | None = None

    def grow(self, size: int) -> bool:
        """Whether the budget has room for it."""
        claim, budget, limits = self._claim, self._table.uploads, self._table.limits
        claim.grow(size)
        if max(claim.size, self.declared_bytes) <= limits.small_bytes:
            return budget.trim(limits.upload_bytes + limits.reserve_bytes, claim, 0)
        return budget.trim(limits.upload_bytes, claim, limits.patience_s)

    def on_whole(self) -> None:
        self._whole = True
        if self.begun:
            self._claim.keep()

    def on_begun(self) -> None:
        self.begun = True
        if self._whole:
            self._claim.keep()

    def check(self) -> None:
        if self.refusal:
            raise self.refusal

    def take_connection(self) -> None:
        """For as long as its answer takes, or raise `ApiError`."""
        if self._table.crowded:
            reason = f"Nearly all of the server's {self._table.most:,} connections are being answered."
            self._table.complain("connections", self._socket, f"429. {reason}")
            raise overloaded(reason)

    def release(self) -> None:
        """Call it when nothing refers to the body any longer. Safe to repeat."""
        self._claim.release()


def upload_of(scope: Scope) -> Upload:
    upload: Upload = scope["extensions"][EXTENSION]["upload"]
    return upload


def overloaded(reason: str) -> ApiError:
    return serving_failure(OverloadedError(f"{reason} Try again in 1 s.", 1))


def track_uploads(app: ASGIApp) -> ASGIApp:
    async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
        upload = upload_of(scope)
        upload.on_begun()
        try:
            await app(scope, receive, send)
        finally:
            upload.release()

    return tracked
