"""Where a node listens for KV, and what it tells its peers."""

import ipaddress
from dataclasses import dataclass, field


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
    """The cluster's shared key."""

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    def port_to_bind(self, offset: int = 0) -> int:
        return self.port and self.port + offset

    def address(self, bound_port: int, offset: int = 0) -> str:
        """What to advertise for a listener that was bound to `port_to_bind(offset)`."""
        host = self.advertised_host or self.host
        port = self.advertised_port + offset if self.advertised_port else bound_port
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
