"""The coordinator's two listening sockets, bound before anything slow so that a busy port fails at once."""

import contextlib
import errno
import ipaddress
import os
import socket
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from splitserve.errors import SetupError
from splitserve.launch.options.server_options import ServerOptions
from splitserve.process.listening import resolve_flag
from splitserve.protocol.cluster_key import key_needed
from splitserve.protocol.network import is_loopback, is_wildcard, join_address, open_listener

_BACKLOG = 4096


class Listeners(NamedTuple):
    requests: socket.socket
    """The API's port; or, for a coordinator that has API processes, the Unix socket that they dial."""
    control: socket.socket

    @classmethod
    def bind(cls, server: ServerOptions, control_port: int, key: bytes | None) -> Self:
        host = resolve_flag("--host", server.host)
        control_host = resolve_flag("--control-host", server.control_host)
        if key is None and not is_loopback(control_host):
            raise key_needed(f"--control-host {server.control_host}")
        requests = _listen(host, server.port, "--port")
        return cls(requests, _listen(control_host, control_port, "--control-port"))

    @property
    def control_addresses(self) -> list[str]:
        """What a node could give as `--coordinator`. For a wildcard, the likeliest that others can reach."""
        host, port = self.control.getsockname()[:2]
        hosts = _outward_addresses(ipv6=":" in host) if is_wildcard(host) else [host]
        return [join_address(each, port) for each in hosts]


def plain_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return "http://" + join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return open_listener(host, port, _BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"Port {port} is already in use on {host}. Choose another with {flag}."
            ) from error
        raise SetupError(f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}.") from error


def _outward_addresses(*, ipv6: bool) -> list[str]:
    """One for each interface that is up, or only the default route's. Loopback if there is none."""
    families = (socket.AF_INET6, socket.AF_INET) if ipv6 else (socket.AF_INET,)
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found: dict[str, str] = {}
    for family in families:
        for interface, entries in psutil.net_if_addrs().items():
            for ip in (ipaddress.ip_address(entry.address) for entry in entries if entry.family == family):
                if interface in up and not ip.is_loopback and not ip.is_link_local:
                    found.setdefault(interface, str(ip))
    with contextlib.suppress(OSError):
        for interface, destination, *_ in map(str.split, Path("/proc/net/route").read_text().splitlines()):
            if destination == "00000000" and interface in found:
                return [found[interface]]
    return list(found.values()) or ["::1" if ipv6 else "127.0.0.1"]
