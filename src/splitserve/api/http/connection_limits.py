"""What clients may take of one process before, after and between the requests that it answers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConnectionLimits:
    connections: int = 8192
    """Or as many as the limit on open files has room for."""
    tls_connections: int = 2048
    """Each can hold four times the memory."""
    idle_s: float = 75
    """Longer than the 60 s that proxies commonly keep an idle connection, so that they close it first."""
    handshake_s: float = 10

    head_s: float = 20
    """For the request line and the headers, from their first byte."""
    head_bytes: int = 32 * 2**10
    head_fields: int = 128
    pipelined: int = 16
    """Requests that wait on one connection, behind the one that is being answered."""

    body_s: float = 30
    """How far a body may fall behind `body_bytes_per_s`. Being ahead earns nothing."""
    body_bytes_per_s: float = 1024
    body_chunks: int = 16_384
    """Each costs the event loop a call, however small it is."""

    upload_bytes: int = 64 * 2**20
    """Of all the requests that are arriving, or that wait to be prepared."""
    reserve_bytes: int = 16 * 2**20
    """Beyond that, for requests of up to `small_bytes`."""
    small_bytes: int = 256 * 2**10

    linger_s: float = 10
    """Many clients read no answer until they have sent everything, so a refused body is still taken."""
    linger_bytes: int = 64 * 2**20

    unread_s: float = 60
    """How long a client may leave its connection full."""
    unread_bytes: int = 64 * 2**20
    """Of all the answers on such connections."""

    patience_s: float = 2
    """A transfer is taken to be prompt for this long, so that a burst does not push out its own leaders."""
