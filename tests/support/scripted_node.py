"""Stands in for a node under a keeper. Each run takes the next word of a file as the way to end."""

import argparse
import os
import signal
import socket
import sys
import threading
from pathlib import Path

from splitserve.errors import SetupError
from splitserve.node.probes import answering
from splitserve.process.launcher_link import launcher_link


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("script", type=Path)
    for flag in ("--launcher-fd", "--probe-fd", "--pool"):
        parser.add_argument(flag, type=int)
    given = parser.parse_args()
    ending, *rest = given.script.read_text().split()
    given.script.write_text(" ".join(rest))
    print(f"to {ending} with a pool of {given.pool}", file=sys.stderr, flush=True)

    with launcher_link(given.launcher_fd, "node") as launcher:
        launcher.tell("restart_with", ["--pool=7"])
        if ending == "refuse":
            raise SetupError("Too little memory.")
        if ending == "freeze":  # before it has answered any probe
            os.kill(os.getpid(), signal.SIGSTOP)
        if ending == "wedge":
            with answering(socket.socket(fileno=given.probe_fd), {"/live": lambda: "it is wedged"}):
                threading.Event().wait()


if __name__ == "__main__":
    main()
