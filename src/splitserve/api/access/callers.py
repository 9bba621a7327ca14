"""Who sent a request, as far as its keys and its TLS certificate show."""

import hashlib
import hmac
import ssl
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from starlette.types import Scope

_FINGERPRINT_DIGITS = 8


class Credential(NamedTuple):
    kind: Literal["admin key", "API key", "certificate"]
    digest: bytes
    """SHA-256, so it is the same in every process."""


@dataclass(frozen=True)
class Caller:
    credentials: frozenset[Credential]
    """Only those that are valid."""
    offered_key: bool

    @property
    def has_key(self) -> bool:
        return any(each.kind != "certificate" for each in self.credentials)

    @property
    def is_admin(self) -> bool:
        return any(each.kind == "admin key" for each in self.credentials)

    @property
    def tenant(self) -> str:
        """All the credentials count, since a gateway may add one of its own to each client's."""
        return hashlib.sha256(b"".join(sorted(each.digest for each in self.credentials))).hexdigest()

    def __str__(self) -> str:
        """A key that is not valid gets no fingerprint: it may be some other secret."""
        names = [f"{kind} {digest.hex()[:_FINGERPRINT_DIGITS]}" for kind, digest in sorted(self.credentials)]
        if not self.has_key:
            names.append("an unknown key" if self.offered_key else "no key")
        return " and ".join(names)


class Keyring:
    def __init__(self, api_keys: Iterable[str], admin_keys: Iterable[str]) -> None:
        # Digests are all of one length, so comparing them does not give away a key's.
        self._known = [
            *(Credential("API key", _digest(key.encode())) for key in api_keys),
            *(Credential("admin key", _digest(key.encode())) for key in admin_keys),
        ]
        self.has_api_keys = any(key.kind == "API key" for key in self._known)
        self.has_admin_keys = any(key.kind == "admin key" for key in self._known)

    def identify(self, scope: Scope) -> Caller:
        offered = [_digest(key) for key in _offered_keys(scope)]
        valid = {key for key in self._known for digest in offered if hmac.compare_digest(digest, key.digest)}
        if chain := scope.get("extensions", {}).get("tls", {}).get("client_cert_chain"):
            valid.add(Credential("certificate", _digest(ssl.PEM_cert_to_DER_cert(chain[0]))))
        return Caller(frozenset(valid), bool(offered))


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def _offered_keys(scope: Scope) -> Iterator[bytes]:
    """At most one from each header, so that a request cannot carry a list of guesses."""
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield token.strip()
    if b"x-api-key" in headers:
        yield headers[b"x-api-key"].strip()
