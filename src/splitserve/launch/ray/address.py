"""What can be checked of `--ray ADDRESS` at once. Ray itself would retry for minutes."""

import importlib.util
import os
import socket

import psutil

from splitserve.errors import SetupError
from splitserve.protocol.network import split_address

_CONNECT_S = 5.0
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS_FRAME = b"\x04"


def check_installed() -> None:
    for module in ("ray", "nacl"):
        if importlib.util.find_spec(module) is None:
            raise SetupError(
                f"--ray needs the extra of that name, and {module} is not installed. "
                "Run `pip install '.[ray]'` in the clone, on every host."
            )


def head_address(given: str) -> str:
    """HOST:PORT, or `auto` for Ray to find. Ray reads other spellings as a cluster to start, or a proxy."""
    address, source = given, "--ray "
    if given == "auto":
        address, source = os.environ.get("RAY_ADDRESS") or given, "RAY_ADDRESS="
    try:
        if address == "auto" or split_address(address)[1]:
            return address
    except OSError:
        pass
    raise SetupError(
        f"{source}{address} is neither auto nor HOST:PORT. Give the address that `ray start --head` printed, "
        "as in 10.0.0.1:6379."
    )


def check_reachable(address: str) -> None:
    if address != "auto":
        try:
            head = socket.create_connection(split_address(address), _CONNECT_S)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise SetupError(
                f"Cannot reach Ray at {address}: {reason}. Has `ray start --head` run there?"
            ) from error
        with head:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true") and not _speaks_grpc(head):
                raise SetupError(
                    f"What listens at {address} does not answer as Ray's head does. Give the --port of "
                    "`ray start --head`, which is 6379 by default, and not the dashboard's."
                )
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        how = "--head" if address == "auto" else f"--address {address} --num-cpus 0"
        raise SetupError(f"--ray needs this host to be one of Ray's. Run `ray start {how}` here first.")


def _speaks_grpc(connection: socket.socket) -> bool:
    """Such a server begins with HTTP/2's settings, and a frame's type is its fourth byte."""
    try:
        connection.sendall(_HTTP2_PREFACE)
        with connection.makefile("rb") as answer:
            return answer.read(4)[3:] == _SETTINGS_FRAME
    except OSError:
        return False
