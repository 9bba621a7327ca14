"""One process that the launcher keeps running."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
from typing import Any

_FIRST_BACK_OFF_S = 0.25
_LONGEST_BACK_OFF_S = 30.0
_HEALTHY_AFTER_S = 60.0
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}
"""Most real-time signals have none."""


class Child:
    def __init__(
        self, name: str, arguments: list[str], descriptors: tuple[int, ...] = (), module: str = "splitserve"
    ) -> None:
        self.name = name
        self._module = module
        self._arguments = arguments
        self._descriptors = descriptors
        self._back_off_s = _FIRST_BACK_OFF_S
        self.restart_at: float | None = None
        self.restart_flags: list[str] = []
        """What the process has asked to be started with next time."""
        self.start()

    def start(self) -> None:
        self.link, theirs = socket.socketpair()
        self._unread = b""
        self._started_at = time.monotonic()
        self.restart_at = None
        self._killed_for: str | None = None
        self.pulse_due_at: float | None = None
        """By the supervisor's clock, once the process has begun to send pulses."""
        self._interrupted = False
        self.ready = False
        """Whether this run of the process has said that it serves requests."""
        with theirs:
            # -P keeps the working directory's modules from shadowing ours. In its own process group, the
            # child does not see the terminal's Ctrl-C, so the launcher decides the order of stopping.
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    self._module,
                    *self._arguments,
                    *self.restart_flags,
                    f"--launcher-fd={theirs.fileno()}",
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *self._descriptors),
                start_new_session=True,
            )

    def read_news(self) -> list[tuple[str, Any]] | None:
        """None when the process has ended."""
        data = self.link.recv(1 << 16)
        if not data:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [tuple(json.loads(line)) for line in lines]

    def reap(self) -> str:
        """Wait for a process that has closed its link, and say how it ended."""
        self.link.close()
        code = self.process.wait()
        if code >= 0:
            return f"exited with code {code}"
        if code != -signal.SIGKILL:
            return f"ended with {_SIGNAL_NAMES.get(-code, f'signal {-code}')}"
        if self._killed_for:
            return f"was killed for {self._killed_for}"
        return "was killed (by the system, if memory ran out)"

    def kill_as_silent(self) -> None:
        self._killed_for = "being silent longer than --node-timeout-s"
        self.process.kill()

    def kill_as_frozen(self) -> None:
        self._killed_for, self.pulse_due_at = "being frozen", None
        self.process.kill()

    def schedule_restart(self) -> float:
        """The wait doubles for as long as the process keeps failing."""
        now = time.monotonic()
        if now - self._started_at > _HEALTHY_AFTER_S:
            self._back_off_s = _FIRST_BACK_OFF_S
        wait_s, self._back_off_s = self._back_off_s, min(2 * self._back_off_s, _LONGEST_BACK_OFF_S)
        self.restart_at = now + wait_s
        return wait_s

    def interrupt(self) -> None:
        if self.ready and not self._interrupted:
            self._interrupted = True
            self.process.send_signal(signal.SIGINT)

    def stop(self, patience_s: float) -> None:
        """A process that serves requests gets this long to end them with an error. Others hold nothing."""
        if self.ready:
            self.interrupt()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(patience_s)
        self.process.kill()
