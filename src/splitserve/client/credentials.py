"""What a client presents to a server, and whom it trusts."""

import ssl
from dataclasses import dataclass, field

from splitserve.launch.options.api_key import ADMIN_KEY, client_key
from splitserve.launch.options.tls import client_context


@dataclass(frozen=True)
class Credentials:
    api_key: str | None = field(default=None, repr=False)
    ssl_ca_certs: str | None = None
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    admin_key: str | None = field(default=None, repr=False)

    def headers(self, *, admin: bool = False) -> dict[str, str]:
        """The environment's admin key is sent only for `admin`."""
        wanted = admin or self.admin_key is not None
        key = (client_key(self.admin_key, ADMIN_KEY) if wanted else None) or client_key(self.api_key)
        return {} if key is None else {"Authorization": f"Bearer {key}"}

    def tls(self) -> ssl.SSLContext:
        return client_context(self.ssl_certfile, self.ssl_keyfile, self.ssl_ca_certs)
