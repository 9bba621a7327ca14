"""The real command, as separate processes."""

import contextlib
import mmap
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from .answers import Client
from .waiting import eventually

START_S = 180
"""Long enough to compile the kernels on a slow machine."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def other_ranks(node):
    """A node's children, without the parent of its grammar workers."""
    return [child for child in node.children() if "splitserve.engine.ranks" in child.cmdline()]


class Command:
    """`splitserve ARGUMENTS` for the length of a `with` block."""

    def __init__(self, *arguments, env=None, prefix=()):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self.process = psutil.Popen(
            [*prefix, sys.executable, "-m", "splitserve", *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, pattern):
        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.output)
            assert match or running, self.output
            return match

        return eventually(found, START_S)

    def wait_until_ready(self):
        return Client(self.wait_for(r"ready at (\S+)/v1")[1])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        try:
            # The first signal may start a drain or a shutdown that waits for requests. A second ends it.
            for patience_s in (1, 15):
                with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                    self.process.terminate()
                    self.process.wait(patience_s)
            self.process.wait(0)
        except psutil.TimeoutExpired:
            self.process.kill()
            raise
        finally:
            print(self.output)  # pytest shows it when a test fails
            self._log.close()


def serve(model, *flags):
    return Command("serve", model, "--served-model-name=m", "--port=0", "--device=cpu", *flags)


def fill_pools_with_nan(client):
    """Reading a slot that nothing has written then spoils the answer. Call it before the first request."""
    for node in client.cluster()["nodes"]:
        pools = []
        for descriptor in Path(f"/proc/{node['pid']}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "splitserve-kv" in os.readlink(descriptor):
                    pools.append(descriptor)
        assert pools
        for pool in pools:
            with pool.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
                memory.write(b"\xff" * len(memory))
