"""A contestant's server process, which does not outlive the script."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from http.client import HTTPConnection, HTTPException

import psutil

from splitserve import SetupError

_START_S, _STOP_S = 300, 10
_PR_SET_PDEATHSIG = 1


class Server:
    """Starts `command --host 127.0.0.1 --port N` and returns once its /health answers."""

    def __init__(self, command: Sequence[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port: int = free.getsockname()[1]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - `stop` closes it
        prctl = ctypes.CDLL(None).prctl
        try:
            self._process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(self.port)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # for when the script is killed
            )
        except OSError as error:
            self._log.close()
            raise SetupError(f"Cannot run {command[0]}: {error.strerror}.") from None
        try:
            self._wait_until_ready(" ".join(command))
        except BaseException:
            self.stop()
            raise

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    def stop(self) -> None:
        family = self._family()
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_S)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
        self._log.close()

    def _family(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        parent = psutil.Process(self._process.pid)
        return [parent, *parent.children(recursive=True)]

    def _wait_until_ready(self, name: str) -> None:
        deadline = time.monotonic() + _START_S
        while not self._healthy():
            if self._process.poll() is not None or time.monotonic() > deadline:
                size = os.fstat(self._log.fileno()).st_size
                tail = os.pread(self._log.fileno(), 1000, max(size - 1000, 0)).decode(errors="replace")
                raise SetupError(f"`{name}` did not start. Its output ended:\n{tail.strip()}")
            time.sleep(0.1)

    def _healthy(self) -> bool:
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=5)) as link:
            try:
                link.request("GET", "/health")
                return link.getresponse().status == 200
            except (OSError, HTTPException):
                return False
