"""What a client presents to a server, and whom it trusts."""

import ssl
from dataclasses import dataclass, field

from splitserve.api_key import client_key
from splitserve.tls import client_context


@dataclass(frozen=True)
class Credentials:
    api_key: str | None = field(default=None, repr=False)
    ssl_ca_certs: str | None = None
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None

    def headers(self) -> dict[str, str]:
        key = client_key(self.api_key)
        return {} if key is None else {"Authorization": f"Bearer {key}"}

    def tls(self) -> ssl.SSLContext:
        return client_context(self.ssl_certfile, self.ssl_keyfile, self.ssl_ca_certs)
