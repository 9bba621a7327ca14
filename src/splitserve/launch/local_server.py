"""Runs a server on this machine for the length of a `with` block, and leaves no process behind."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

import psutil

from splitserve.errors import SetupError
from splitserve.launch.ready_message import ANNOUNCED_URL

T = TypeVar("T")

SPLITSERVE = (sys.executable, "-P", "-m", "splitserve")

_POLL_S = 0.01
_STOP_S = 15.0
_END_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, int(sys.argv[1])); "
    "os.execvp(sys.argv[2], sys.argv[2:])"
)
"""Sets PR_SET_PDEATHSIG and becomes the server. `preexec_fn` could deadlock in a program that has threads."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class LocalServer:
    """`splitserve ARGUMENTS`, or another `program`. It ends with the thread that made it, at the latest."""

    timeout_s = 600.0

    def __init__(
        self,
        *arguments: object,
        program: Sequence[str] = SPLITSERVE,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
    ) -> None:
        """`env` adds to our environment. Output is appended to `log`, or else to a temporary file."""
        self._command = [*program, *map(str, arguments)]
        if shutil.which(program[0]) is None:
            raise SetupError(f"Cannot run {program[0]}: there is no such program.")
        # Our own children follow a launcher that is killed. Another server must be let stop its own.
        parent_death = signal.SIGKILL if program[-1] == SPLITSERVE[-1] else signal.SIGTERM
        self._log = log.open("a+b") if log else tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._log_start = self._log.tell()
        self.process = psutil.Popen(
            [sys.executable, "-ISc", _END_WITH_PARENT, str(parent_death.value), *self._command],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
            start_new_session=True,
        )

    @property
    def output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size - self._log_start
        return os.pread(self._log.fileno(), size, self._log_start).decode(errors="replace")

    def wait_until(self, condition: Callable[[], T | None]) -> T:
        """The condition's first true value, or `SetupError` with the output if the server ends first."""
        deadline = time.monotonic() + self.timeout_s
        while True:
            ended = self.process.poll() is not None
            if value := condition():
                return value
            if ended or time.monotonic() > deadline:
                name, tail = shlex.join(self._command), self.output[-4000:].strip()
                raise SetupError(f"`{name}` did not start. Its output ended:\n{tail}")
            time.sleep(_POLL_S)

    def wait_for(self, pattern: str) -> re.Match[str]:
        return self.wait_until(lambda: re.search(pattern, self.output))

    @property
    def url(self) -> str:
        """Waits until `splitserve serve` or `splitserve coordinator` says that it is ready."""
        return self.wait_for(ANNOUNCED_URL)[1]

    def processes(self) -> list[psutil.Process]:
        """The server and its descendants."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def stop(self) -> bool:
        """Whether it ended when asked to. Whatever is left is killed."""
        processes = self.processes()
        # The first signal may start a drain, or a shutdown that waits for requests. A second ends it.
        for patience_s in (1, _STOP_S):
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                self.process.terminate()
                self.process.wait(patience_s)
        ended = self.process.poll() is not None
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        return ended

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._log:
            self.stop()
