"""A `splitserve serve` of the batch's own, on a free loopback port."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import IO

from splitserve.client.connection import Connection
from splitserve.client.credentials import Credentials
from splitserve.errors import SetupError
from splitserve.launch.ready_message import announced_url
from splitserve.launch.settings.api_key import KEY_VARIABLE

_STOP_S = 10.0


@contextlib.contextmanager
def local_server(arguments: list[str]) -> Iterator[Connection]:
    """It holds the other end of a socket, as its own children do, so it ends even if we are killed."""
    key = secrets.token_hex(16)  # keeps this machine's other users out
    command = [sys.executable, "-P", "-m", "splitserve", "serve", "--port=0"]
    link, theirs = socket.socketpair()
    with link:
        with theirs:
            process = subprocess.Popen(
                [*command, f"--launcher-fd={theirs.fileno()}", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                pass_fds=(theirs.fileno(),),
                env=os.environ | {KEY_VARIABLE: key},
                start_new_session=True,
            )
        assert process.stdout is not None
        try:
            url = _wait_until_ready(process.stdout, link)
            threading.Thread(target=_discard, args=(process.stdout.fileno(),), daemon=True).start()
            yield Connection(url, Credentials(api_key=key))
        finally:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_S)
            process.kill()
            process.wait()


def _wait_until_ready(output: IO[bytes], link: socket.socket) -> str:
    for line in output:
        if url := announced_url(line.decode(errors="replace")):
            return url
    with link.makefile() as news:
        reason = news.readline()
    raise SetupError(json.loads(reason)[1] if reason else "The server ended while starting.")


def _discard(descriptor: int) -> None:
    """A full pipe would block the server."""
    with contextlib.suppress(OSError):
        while os.read(descriptor, 1 << 16):
            pass
