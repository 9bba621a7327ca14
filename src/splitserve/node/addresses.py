"""From a node's flags to where it listens for KV and what it advertises."""

import ipaddress
import socket

from splitserve.errors import SetupError
from splitserve.node.spec import NodeOptions
from splitserve.process.listening import listen_as_flagged, resolve_flag
from splitserve.protocol.cluster_key import key_needed
from splitserve.protocol.network import Network, is_loopback, is_wildcard, resolve, split_address


def plan_network(flags: NodeOptions, key: bytes | None) -> Network:
    """Everything that can be refused is refused here, before the model is loaded."""
    host, port = _split("--coordinator", flags.coordinator, "HOST:PORT, as in 127.0.0.1:8100", port=True)
    coordinator = resolve_flag("--coordinator", host)
    if is_wildcard(coordinator):
        raise SetupError(f"--coordinator {flags.coordinator} names no host. Give one of its addresses.")
    if key is None and not is_loopback(coordinator):
        raise key_needed(f"--coordinator {flags.coordinator}")
    local = _address_towards(coordinator, port)
    listening = local if flags.kv_host is None else resolve_flag("--kv-host", flags.kv_host)
    if key is None and not is_loopback(listening):
        raise key_needed(f"--kv-host {flags.kv_host}")
    listen_as_flagged(listening, flags.kv_port, "--kv-host", "--kv-port").close()

    if flags.advertise is not None:
        advertised, advertised_port = _split("--advertise", flags.advertise, "HOST or HOST:PORT", port=False)
    elif listening == "0.0.0.0" and ":" in local:
        raise SetupError("--kv-host 0.0.0.0 is IPv4, and the coordinator is on IPv6. Give :: or --advertise.")
    else:
        advertised, advertised_port = local if is_wildcard(listening) else listening, 0
    if is_wildcard(resolve_flag("--advertise", advertised)):
        raise SetupError(f"--advertise {flags.advertise} names no host. Give the address that peers dial.")
    if _is_loopback_anywhere(advertised) and not is_loopback(coordinator) and local != coordinator:
        flag = "--kv-host" if flags.advertise is None else "--advertise"
        raise SetupError(
            f"{flag} {flags.advertise or flags.kv_host} is loopback, but the coordinator is on another host, "
            f"whose nodes could not reach this one. Leave {flag} out to use {local}."
        )
    if advertised_port and not flags.kv_port:
        raise SetupError(
            f"--advertise {flags.advertise} names a port, but this node would listen on any that is free. "
            "Add --kv-port with the port that it leads to."
        )
    return Network(listening, flags.kv_port, advertised, advertised_port or None, key)


def check_advertised(address: str) -> None:
    """Call it once the node listens. Only loopback is sure to mean the same here as at a peer."""
    host, port = split_address(address)
    if _is_loopback_anywhere(host):
        try:
            socket.create_connection((resolve(host), port), timeout=5).close()
        except OSError as error:
            raise SetupError(
                f"Nothing listens at {address}, which this node would advertise ({error.strerror or error}). "
                "--advertise must lead to --kv-host and --kv-port."
            ) from error


def _is_loopback_anywhere(host: str) -> bool:
    """Debian resolves a host's own name to loopback, which says nothing of what its peers find."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _split(flag: str, text: str, form: str, *, port: bool) -> tuple[str, int]:
    try:
        parts = split_address(text)
    except OSError:
        parts = None
    if parts is None or (port and not parts[1]):
        raise SetupError(f"{flag} {text} is not {form}. An IPv6 host goes in brackets.")
    return parts


def _address_towards(ip: str, port: int) -> str:
    """This host's address on its route to another. Connecting a UDP socket sends nothing."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(ip, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return socket.getnameinfo(probe.getsockname(), socket.NI_NUMERICHOST)[0]
    except OSError as error:
        raise SetupError(f"This host has no route to the coordinator at {ip}: {error.strerror}.") from error
