"""Restarts the launcher's children when they fail, and decides when the launcher ends."""

import logging
import select
import signal
import time
from typing import Any

from splitserve.coordinator.awake_clock import AwakeClock
from splitserve.errors import SetupError
from splitserve.launch.child import Child
from splitserve.process.stop_signals import ignore_signals

log = logging.getLogger(__name__)

COORDINATOR = "coordinator"
"""The name of that child."""

STOP_S = 3.0
"""How long a process may take to exit, once its requests must end."""

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LONGEST_WAIT_S = 0.5


def exit_on_signals() -> None:
    """Unwind to the clean-up, from a download as well as from the supervisor's wait."""

    def unwind(*_: object) -> None:
        ignore_signals()
        raise SystemExit(0)

    for number in _SIGNALS:
        signal.signal(number, unwind)


class Supervisor:
    def __init__(self, children: list[Child], shutdown_timeout_s: float, api_children: int = 1) -> None:
        """The first `api_children` children serve the API."""
        self._children = list(children)
        self._api_children = children[:api_children]
        self._shutdown_timeout_s = shutdown_timeout_s
        self._clock = AwakeClock(longest_gap_s=2 * _LONGEST_WAIT_S)
        self._ready = False
        self._deadline: float | None = None

    def run(self) -> None:
        """Returns after a SIGTERM, once the API has ended. Until then its requests need the others."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        while self._deadline is None or (self._serving and time.monotonic() < self._deadline):
            running = {child.link: child for child in self._children if child.restart_at is None}
            waits_s = [c.restart_at - time.monotonic() for c in self._children if c.restart_at is not None]
            for link in select.select(list(running), [], [], max(min([_LONGEST_WAIT_S, *waits_s]), 0))[0]:
                self._hear(running[link])
            for child in list(self._children):
                self._tend(child)

    @property
    def _serving(self) -> bool:
        return any(api.ready for api in self._api_children)

    def _tend(self, child: Child) -> None:
        if self._deadline is not None and child in self._api_children and not child.ready:
            child.process.kill()  # or it would take requests once it had started
            self._children.remove(child)
        elif child.restart_at is not None:
            if child.restart_at <= time.monotonic():
                child.start()
        elif child.pulse_due_at is not None and child.pulse_due_at < self._clock.now():
            child.kill_as_frozen()

    def _on_sigterm(self, *_: object) -> None:
        if self._deadline is not None or not self._serving:
            ignore_signals()
            raise SystemExit(0)
        self._deadline = time.monotonic() + self._shutdown_timeout_s + STOP_S
        for api in self._api_children:
            api.process.terminate()

    def _hear(self, child: Child) -> None:
        news = child.read_news()
        if news is None:
            self._on_ended(child)
        for kind, detail in news or ():
            self._act(child, kind, detail)

    def _on_ended(self, child: Child) -> None:
        child.ready = False
        ending = f"{child.name} {child.reap()}"
        if not self._ready:
            raise SetupError(f"{ending} while starting.")
        if child in self._api_children and self._deadline is not None:
            return
        if child not in self._api_children and child.name != COORDINATOR and child.process.returncode == 0:
            log.info("%s has drained, and is not restarted", child.name)
            self._children.remove(child)
        else:
            log.warning("%s; restarting it in %g s", ending, child.schedule_restart())

    def _act(self, child: Child, kind: str, detail: Any) -> None:
        if kind == "pulse":
            child.pulse_due_at = self._clock.now() + detail
        elif kind == "ready":
            child.ready = True
            if not self._ready and all(api.ready for api in self._api_children):
                self._ready = True
                print(detail, flush=True)
        elif kind == "error":
            if not self._ready:
                raise SetupError(detail)
            log.error("%s: %s", child.name, detail)
        elif kind == "restart_with":
            child.restart_flags = detail
        elif kind == "silent_node":
            for node in self._children:
                if node.process.pid == detail:
                    node.kill_as_silent()
