"""Who may reach the routes, and the layers round the app that see to it."""

import ssl
from dataclasses import dataclass, field

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from splitserve.api.access.api_keys import ApiKeyGuard
from splitserve.api.access.audit_log import audited
from splitserve.api.access.callers import Keyring
from splitserve.api.access.sites import SiteGuard, origin_pattern
from splitserve.api.fields.revision_choice import REVISION_HEADER
from splitserve.api.http.request_ids import ID_HEADERS, with_request_ids

_SHOWN_TO_PAGES = (*map(bytes.decode, ID_HEADERS), "retry-after", "x-should-retry", REVISION_HEADER)


@dataclass(frozen=True)
class Access:
    """By default: plain HTTP, no key, only local names, and no web page of another site."""

    keys: tuple[str, ...] = field(default=(), repr=False)
    admin_keys: tuple[str, ...] = field(default=(), repr=False)
    tls: ssl.SSLContext | None = None
    hosts: tuple[str, ...] = ()
    """The server's names, besides local ones and IP addresses."""
    check_host: bool = True
    origins: tuple[str, ...] = ()
    methods: tuple[str, ...] = ("*",)
    headers: tuple[str, ...] = ("*",)
    credentials: bool = False

    def wrap(self, app: ASGIApp) -> ASGIApp:
        """CORS is outside the key: a preflight carries none, and a page should be able to read a 401."""
        keyring = Keyring(self.keys, self.admin_keys)
        app = ApiKeyGuard(app, keyring, self.tls.verify_mode if self.tls else ssl.CERT_NONE)
        if self.origins:
            app = CORSMiddleware(
                app,
                allow_origins=self.origins,
                allow_origin_regex=origin_pattern(self.origins),
                allow_methods=self.methods,
                allow_headers=self.headers,
                allow_credentials=self.credentials,
                expose_headers=_SHOWN_TO_PAGES,
            )
        # A browser sends a certificate by itself, but never a key: a page that has one was given it.
        callers = ("*",) if self.keys else self.origins
        app = SiteGuard(app, self.hosts, check_host=self.check_host, origins=callers)
        return with_request_ids(audited(app, keyring))
