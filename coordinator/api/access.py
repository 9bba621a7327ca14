"""Who may reach the routes, and the layers round the app that see to it."""

import ssl
from dataclasses import dataclass, field

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from coordinator.api.api_keys import ApiKeyGuard
from coordinator.api.request_ids import ID_HEADERS, RequestIds
from coordinator.api.revision_choice import REVISION_HEADER


@dataclass(frozen=True)
class Access:
    """By default: plain HTTP, no key, and no web page of another site."""

    keys: tuple[str, ...] = field(default=(), repr=False)
    tls: ssl.SSLContext | None = None
    origins: tuple[str, ...] = ()
    methods: tuple[str, ...] = ("*",)
    headers: tuple[str, ...] = ("*",)
    credentials: bool = False

    def wrap(self, app: ASGIApp) -> ASGIApp:
        """CORS is outside the key: a preflight carries none, and a page should be able to read a 401."""
        if self.keys:
            app = ApiKeyGuard(app, self.keys)
        if self.origins:
            app = CORSMiddleware(
                app,
                allow_origins=self.origins,
                allow_methods=self.methods,
                allow_headers=self.headers,
                allow_credentials=self.credentials,
                expose_headers=[
                    *(name.decode() for name in ID_HEADERS),
                    "retry-after",
                    "x-should-retry",
                    REVISION_HEADER,
                ],
            )
        return RequestIds(app)
