"""Stands in for a node under a supervisor. Each run takes the next word of a file as the way to end."""

import os
import signal
import socket
import sys
import threading
from pathlib import Path

from splitserve.errors import SetupError
from splitserve.node.probes import answering
from splitserve.process.spec import ProcessSpec


class ScriptedNode(ProcessSpec):
    script: str
    pool: int | None = None
    probe_fd: int | None = None

    def run(self, launcher):
        ending, *rest = Path(self.script).read_text().split()
        Path(self.script).write_text(" ".join(rest))
        print(f"to {ending} with a pool of {self.pool}", file=sys.stderr, flush=True)
        launcher.tell("restart_with", {"pool": 7})
        if ending == "refuse":
            raise SetupError("Too little memory.")
        if ending == "freeze":  # before it has answered any probe
            os.kill(os.getpid(), signal.SIGSTOP)
        if ending == "wedge":
            with answering(socket.socket(fileno=self.probe_fd), {"/live": lambda: "it is wedged"}):
                threading.Event().wait()
