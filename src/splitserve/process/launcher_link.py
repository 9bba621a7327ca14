"""A child's end of its socket to the launcher: news goes up, and the socket's end means that it must exit."""

import asyncio
import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator
from typing import Literal

from splitserve.errors import SetupError
from splitserve.process.logs import log_to_stderr

News = Literal["ready", "error", "silent_node", "restart_with", "pulse"]

_PULSE_S = 0.25


class LauncherLink:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        threading.Thread(target=self._exit_with_launcher, name="launcher-watch", daemon=True).start()

    def tell(self, news: News, detail: str | int | list[str] | None = None) -> None:
        with contextlib.suppress(OSError):  # the launcher is gone, and this process is about to follow
            self._socket.sendall(json.dumps([news, detail]).encode() + b"\n")

    def pulse(self, patience_s: float) -> None:
        """Ask to be killed unless another pulse comes in that time. A stopped launcher holds nobody up."""
        with contextlib.suppress(OSError):
            self._socket.send(json.dumps(["pulse", patience_s]).encode() + b"\n", socket.MSG_DONTWAIT)

    def _exit_with_launcher(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.recv(1)
        os._exit(1)


async def keep_pulsing(launcher: LauncherLink | None, patience_s: float) -> None:
    """For as long as the event loop turns."""
    while launcher:
        launcher.pulse(patience_s)
        await asyncio.sleep(_PULSE_S)


@contextlib.contextmanager
def launcher_link(descriptor: int | None, process_name: str) -> Iterator[LauncherLink | None]:
    """Set up a process of the cluster. Under a launcher, errors go to it, and it prints the first only."""
    log_to_stderr(process_name)
    link = None if descriptor is None else LauncherLink(descriptor)
    try:
        yield link
    except SetupError as error:
        if link is None:
            raise
        link.tell("error", str(error))
        raise SystemExit(1) from error
