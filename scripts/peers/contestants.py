"""Who competes, with which command line, and the servers kept up between their turns."""

import asyncio
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import aiohttp
import psutil

from peers.workloads import Figures, Prompts, Send, Workload, over_http, warm_up
from splitserve.benchmark.client import Client
from splitserve.benchmark.options import BenchOptions
from splitserve.client.session import NETWORK_ERRORS
from splitserve.launch.local_server import SPLITSERVE, LocalServer, free_port

Command = tuple[str, ...]

_KV_TOKENS = 40_960
"""The same room for every server: 2,560 tokens for each of llama.cpp's 16 slots."""
_BLOCK_SIZE = 16


class Contestant(NamedTuple):
    engine: str
    bits: int
    """Of a weight."""
    small_steps: bool = False
    """llama.cpp's tuning for even token gaps. It costs throughput, so it enters only `interference`."""


CONTESTANTS = {
    "splitserve": Contestant("splitserve", 16),
    "llama-f16": Contestant("llama.cpp", 16),
    "llama-f16-b64": Contestant("llama.cpp", 16, small_steps=True),
    "splitserve-int8": Contestant("splitserve", 8),
    "llama-q8": Contestant("llama.cpp", 8),
    "llama-q8-b64": Contestant("llama.cpp", 8, small_steps=True),
    "transformers": Contestant("transformers", 32),
}


def enters(name: str, workload: str) -> bool:
    if workload == "interference":  # a static batch cannot take in a new prompt
        return CONTESTANTS[name].engine != "transformers"
    return not CONTESTANTS[name].small_steps


@dataclass(frozen=True)
class Setup:
    model: str
    threads: int
    llama_server: str | None
    ggufs: dict[int, str]
    """By the bits of a weight."""

    def has(self, name: str) -> bool:
        engine, bits, _ = CONTESTANTS[name]
        return engine != "llama.cpp" or (self.llama_server is not None and bits in self.ggufs)

    def command(self, name: str, workload: str) -> Command:
        """Empty for the contestant that is no server."""
        engine, bits, small_steps = CONTESTANTS[name]
        if engine == "transformers":
            return ()
        if engine == "llama.cpp":
            flags = f"-t {self.threads} -np 16 -c {_KV_TOKENS}" + (" -b 64 -ub 64" if small_steps else "")
            return (str(self.llama_server), "-m", self.ggufs[bits], *flags.split())
        flags = "--prefill-nodes 1 --decode-nodes 1" if workload == "interference" else "--mixed-nodes 1"
        flags += f" --block-size {_BLOCK_SIZE} --num-gpu-blocks-override {_KV_TOKENS // _BLOCK_SIZE}"
        flags += " --quantization int8" if bits == 8 else ""
        return (*SPLITSERVE, "serve", self.model, *flags.split())


class Server(LocalServer):
    def __init__(self, command: Command) -> None:
        self.port = free_port()
        super().__init__("--host", "127.0.0.1", "--port", self.port, program=command)

    async def healthy(self) -> bool:
        url, timeout = f"http://127.0.0.1:{self.port}/health", aiohttp.ClientTimeout(5)
        with suppress(*NETWORK_ERRORS):
            async with aiohttp.request("GET", url, timeout=timeout) as response:
                return response.status == 200
        return False

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.processes():
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total


class Arena(ExitStack):
    """Starts and warms each contestant on its first turn. Leaving the `with` block stops them all."""

    def __init__(self, setup: Setup, corpus: list[int]) -> None:
        super().__init__()
        self._setup, self._corpus = setup, corpus
        self._servers: dict[Command, Server] = {}

    def turn(self, command: Command, workload: Workload, seed: str) -> tuple[Figures, Figures]:
        """The figures, and how many cores the waiting servers and other programs used meanwhile."""
        if command and command not in self._servers:
            with ExitStack() as starting:
                server = starting.enter_context(Server(command))
                server.wait_until(lambda: asyncio.run(server.healthy()))
                self._servers[command] = server
                self.push(starting.pop_all())
        # Before every turn, as the previous contestant has pushed this one out of the caches.
        asyncio.run(self._run(command, warm_up, f"warm-up {seed}"))
        start, before = time.perf_counter(), self._bystanders_cpu_s(command)
        figures = asyncio.run(self._run(command, workload, seed))
        after, elapsed = self._bystanders_cpu_s(command), time.perf_counter() - start
        return figures, {key: max(after[key] - before[key], 0) / elapsed for key in after}

    def _bystanders_cpu_s(self, command: Command) -> Figures:
        used = {other: server.cpu_seconds() for other, server in self._servers.items()}
        machine = psutil.cpu_times()
        busy = machine.user + machine.nice + machine.system + machine.steal  # the host's other guests too
        return {
            "idle_cores": sum(used.values()) - used.get(command, 0),
            "outside_cores": busy - sum(used.values()) - time.process_time(),
        }

    async def _run(self, command: Command, workload: Workload, seed: str) -> Figures:
        prompts = Prompts(self._corpus, seed)
        if not command:
            return await workload(self._static_batching, prompts)
        options = BenchOptions(port=self._servers[command].port, model=self._setup.model, temperature=0)
        async with Client(options) as client:
            return await workload(over_http(client), prompts)

    @cached_property
    def _static_batching(self) -> Send:
        from peers.static_batching import StaticBatching

        return StaticBatching(self._setup.model, self._setup.threads).send
