"""The flags that every client of a running server takes: what it presents, and whom it trusts."""

import ssl

from pydantic import Field

from splitserve.launch.options.api_key import (
    ADMIN_KEY,
    ADMIN_KEY_VARIABLE,
    API_KEY,
    KEY_VARIABLE,
    KeySource,
    client_key,
)
from splitserve.launch.options.flags import Options
from splitserve.launch.options.tls import client_context


class ClientOptions(Options):
    api_key: str | None = Field(
        default=None, repr=False, description=f"The server's key. Default: ${KEY_VARIABLE}."
    )
    ssl_ca_certs: str | None = Field(
        default=None, description="Trust these PEM certificates, in place of the system's."
    )
    ssl_certfile: str | None = Field(default=None, description="A certificate, for a server that asks.")
    ssl_keyfile: str | None = Field(default=None, description="Its private key, if not in the same file.")

    def key(self, *, admin: bool) -> tuple[str | None, KeySource]:
        """The key to send, and where to give another if it is refused."""
        return client_key(self.api_key), API_KEY

    def tls(self) -> ssl.SSLContext:
        return client_context(self.ssl_certfile, self.ssl_keyfile, self.ssl_ca_certs)


class OperatorOptions(ClientOptions):
    admin_key: str | None = Field(
        default=None, repr=False, description=f"The server's admin key. Default: ${ADMIN_KEY_VARIABLE}."
    )

    def key(self, *, admin: bool) -> tuple[str | None, KeySource]:
        """The environment's admin key is sent only for `admin`, or by an operator who has no other."""
        usual = client_key(self.api_key) or client_key(None, ADMIN_KEY)
        if admin or self.admin_key is not None:
            return client_key(self.admin_key, ADMIN_KEY) or usual, ADMIN_KEY
        return usual, API_KEY
