"""A coordinator and its nodes as child processes, with a supervisor that restarts any node that ends."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp
import psutil

from splitserve import SetupError
from splitserve.launch.local_server import LocalServer
from tests.support.cluster.chaos_checker import View

_START_S = 600.0
_POLL_S = 0.02


class Process(LocalServer):
    def __init__(self, name: str, arguments: list[str], logs: Path) -> None:
        super().__init__(*arguments, log=logs / f"{name}.log")
        self.name, self.arguments = name, arguments
        self.expected_exit: int | None = None
        """Set once it has been told to end."""
        self.frozen = False
        self.has_served = False

    def close(self) -> None:
        with self, contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()

    def last_words(self) -> str:
        return self.output.strip().rpartition("\n")[2]


class Fleet:
    def __init__(self, session: aiohttp.ClientSession, logs: Path, model: str, flags: list[str]) -> None:
        self.session = session
        self._logs = logs
        with socket.create_server(("127.0.0.1", 0)) as api, socket.create_server(("127.0.0.1", 0)) as control:
            port, self._control_port = api.getsockname()[1], control.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        ports = [f"--port={port}", f"--control-port={self._control_port}"]
        self._coordinator = Process("coordinator", ["coordinator", model, *ports, *flags], logs)
        self.nodes: dict[str, Process] = {}
        self.wrong_exits: list[str] = []

    def add_node(self, name: str, role: str, *flags: str) -> None:
        own = [f"--role={role}", f"--node-id={name}", f"--coordinator=127.0.0.1:{self._control_port}"]
        self.nodes[name] = Process(name, ["node", *own, *flags], self._logs)

    def close(self) -> None:
        for process in (*self.nodes.values(), self._coordinator):
            process.close()

    def healthy(self, view: View) -> list[View]:
        """The ready nodes on which no fault is at work."""
        sound = {p.process.pid for p in self.nodes.values() if p.expected_exit is None and not p.frozen}
        return [node for node in view["nodes"] if node["state"] == "ready" and node["pid"] in sound]

    def is_whole(self, view: View) -> bool:
        linked = all(link["state"] == "up" for link in view["links"])
        return linked and len(self.healthy(view)) == len(self.nodes)

    async def watch(self, condition: Callable[[View], object], seconds: float) -> View:
        """Supervise the nodes until the condition holds or the time is up, and return the last view."""
        deadline = time.monotonic() + seconds
        while True:
            self._supervise()
            late = time.monotonic() > deadline
            if (view := await self._look()) and (condition(view) or late):
                return view
            if late:
                raise SetupError("The coordinator does not answer.")
            await asyncio.sleep(_POLL_S)

    async def wait_for(self, condition: Callable[[View], object], what: str) -> View:
        view = await self.watch(condition, _START_S)
        if not condition(view):
            raise SetupError(f"Waited {_START_S:g} s for {what}.")
        return view

    async def _look(self) -> View | None:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self.session.get(f"{self.url}/cluster") as response:
                view: View = await response.json()
            for node in self.healthy(view):
                if process := self.nodes.get(node["id"]):
                    process.has_served = True
            return view
        return None

    def _supervise(self) -> None:
        if self._coordinator.process.poll() is not None:
            raise SetupError(f"The coordinator ended: {self._coordinator.last_words()}")
        for node in self.nodes.values():
            if (code := node.process.poll()) is None:
                continue
            if code != node.expected_exit:
                ending = f"{node.name} exited with {code}: {node.last_words()}"
                if not node.has_served:
                    raise SetupError(ending)
                self.wrong_exits.append(ending)
            node.close()
            self.nodes[node.name] = Process(node.name, node.arguments, self._logs)
