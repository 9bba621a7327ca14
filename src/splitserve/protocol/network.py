"""Addresses: their spelling, where a node listens for KV, and what it tells its peers."""

import ipaddress
import re
import socket
from dataclasses import dataclass, field, replace

from splitserve.protocol.user_key import user_key

_ADDRESS = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+(?:%[\w.-]+)?)\]|(?P<host>\w[\w.-]*))(?::(?P<port>\d{1,5}))?", re.ASCII
)


def split_address(address: str) -> tuple[str, int]:
    """The parts of HOST[:PORT], with 0 for no port. Raises `OSError` for anything else."""
    match = _ADDRESS.fullmatch(address) or _ADDRESS.fullmatch(f"[{address}]")
    if match is None or not 0 < int(match["port"] or 1) < 65536:
        raise OSError(f"{address!r} is not HOST:PORT")
    return match["ipv6"] or match["host"], int(match["port"] or 0)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> str:
    """A host's IP address, or `OSError`. IPv4 comes first, so that listeners and diallers agree."""
    try:
        found = socket.getaddrinfo(host.removeprefix("[").removesuffix("]"), None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise socket.gaierror(socket.EAI_NONAME, str(error)) from error
    address = min(found, key=lambda entry: entry[0] != socket.AF_INET)[4]
    return socket.getnameinfo(address, socket.NI_NUMERICHOST)[0]


def open_listener(ip: str, port: int, backlog: int | None = None) -> socket.socket:
    """Raises `OSError`. IPv6's wildcard takes IPv4 too, since it may be dialled by either."""
    family, _, _, _, address = socket.getaddrinfo(ip, port, type=socket.SOCK_STREAM)[0]
    both = ip == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(address, family=family, backlog=backlog, dualstack_ipv6=both)


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_loopback


def is_wildcard(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_unspecified


@dataclass(frozen=True, slots=True)
class Network:
    host: str = "127.0.0.1"
    """The IP address to listen on."""
    port: int = 0
    """The port of `zmq`; `ucx` takes the next. With 0, each takes any that is free."""
    advertised_host: str | None = None
    advertised_port: int | None = None
    """What peers dial, if that is not where the node listens."""
    key: bytes | None = field(default=None, repr=False)
    """The cluster's shared key. On loopback, None stands for this user's own."""

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    def keyed(self) -> "Network":
        return replace(self, key=user_key()) if self.key is None and self.is_loopback else self

    def of_rank(self, rank: int) -> "Network":
        """Each rank has the two ports after those of the rank before it."""
        ports = [port and port + 2 * rank for port in (self.port, self.advertised_port or 0)]
        return replace(self, port=ports[0], advertised_port=ports[1] or None)

    def port_to_bind(self, offset: int = 0) -> int:
        return self.port and self.port + offset

    def address(self, bound_port: int, offset: int = 0) -> str:
        """What to advertise for a listener that was bound to `port_to_bind(offset)`."""
        host = self.advertised_host or self.host
        port = self.advertised_port + offset if self.advertised_port else bound_port
        return join_address(host, port)
