"""What a client presents to a server, and whom it trusts."""

import ssl

from pydantic import BaseModel, ConfigDict, Field

from splitserve.api_key import KEY_VARIABLE, client_key
from splitserve.tls import client_context


class Credentials(BaseModel):
    """Each field is a flag of the command; its description is the flag's help."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    api_key: str | None = Field(
        default=None, repr=False, description=f"The server's key. Default: ${KEY_VARIABLE}."
    )
    ssl_ca_certs: str | None = Field(
        default=None, description="Trust these PEM certificates, in place of the system's."
    )
    ssl_certfile: str | None = Field(default=None, description="A certificate, for a server that asks.")
    ssl_keyfile: str | None = Field(default=None, description="Its private key, if not in the same file.")

    def headers(self) -> dict[str, str]:
        key = client_key(self.api_key)
        return {} if key is None else {"Authorization": f"Bearer {key}"}

    def tls(self) -> ssl.SSLContext:
        return client_context(self.ssl_certfile, self.ssl_keyfile, self.ssl_ca_certs)
