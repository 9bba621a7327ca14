"""The node's ends of the connections to its grammar workers. Nothing here waits for one."""

import os
import select
import socket
import subprocess
import sys
from typing import Any

import msgpack

from splitserve.core.grammar_budget import GrammarBudget


class WorkerLink:
    def __init__(self, link: socket.socket) -> None:
        link.setblocking(False)
        self._socket = link
        self._unsent = memoryview(b"")

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def events(self) -> int:
        """What to poll for before `receive`."""
        return select.POLLOUT if self._unsent else select.POLLIN

    def send(self, batch: tuple[Any, ...]) -> None:
        """The last one must have been answered. Raises `OSError` if the worker has ended."""
        self._unsent = memoryview(msgpack.packb(batch))
        self._write()

    def receive(self) -> Any:
        """The answer, or None if it has not come. Raises `OSError` if the worker has ended."""
        if self._unsent:
            self._write()
            return None
        try:
            size, files, _, _ = socket.recv_fds(self._socket, 32, 1)
        except BlockingIOError:
            return None
        if not files:
            raise ConnectionResetError
        try:
            return msgpack.unpackb(os.pread(files[0], int(size), 0))
        finally:
            os.close(files[0])

    def is_alive(self) -> bool:
        """Of a worker that has nothing to answer."""
        try:
            return self.receive() is None
        except OSError:
            return False

    def close(self) -> None:
        self._socket.close()

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            return


class ForkServer:
    """Started when it is first needed, and again if it has died. It reads the vocabulary once for all."""

    def __init__(self, tokenizer_definition: bytes, vocabulary: int, budget: GrammarBudget) -> None:
        self._setup = tokenizer_definition, vocabulary, budget
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None and self._running[0].poll() is None

    def warm_up(self) -> None:
        """Wait until it has started, or has failed to."""
        if self._setup[0]:
            self._control().recv(1)

    def new_worker(self) -> WorkerLink:
        """Raises `OSError`."""
        control, (ours, theirs) = self._control(), socket.socketpair()
        with theirs:
            socket.send_fds(control, [b"\0"], [theirs.fileno()])
        return WorkerLink(ours)

    def close(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait()

    def _control(self) -> socket.socket:
        if self._running and self.is_running:
            return self._running[1]
        self.close()
        ours, theirs = socket.socketpair()
        # A process that forks must have no threads.
        single = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        with theirs, open(os.memfd_create("splitserve-grammars"), "w+b") as setup:
            setup.write(msgpack.packb(self._setup))
            setup.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "splitserve.engine.grammars.worker", str(theirs.fileno())],
                stdin=setup,
                pass_fds=[theirs.fileno()],
                env=os.environ | single | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,
            )
        self._running = process, ours
        return ours
