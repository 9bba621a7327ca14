"""A running `splitserve` command, and requests to it."""

import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import psutil

from splitserve.benchmark.client import Client
from splitserve.benchmark.options import BenchOptions
from splitserve.benchmark.records import Reply, Request
from splitserve.client.connection import Connection
from splitserve.launch.local_server import LocalServer

Body = dict[str, Any]


class Server(LocalServer):
    @cached_property
    def connection(self) -> Connection:
        return Connection(self.url)

    @property
    def port(self) -> int:
        return int(self.connection.url.rpartition(":")[2])

    def cluster(self) -> dict[str, Any]:
        return self.connection.get("/cluster")

    def node(self, role: str) -> dict[str, Any]:
        return next(node for node in self.cluster()["nodes"] if node["role"] == role)

    def node_processes(self) -> list[psutil.Process]:
        return [psutil.Process(node["pid"]) for node in self.cluster()["nodes"]]

    def bench(self, requests: Iterable[Request], at_once: int | None = None, **options: Any) -> list[Reply]:
        """Sends them as `splitserve bench` does. Any failure but a 429 is an error."""

        async def send() -> list[Reply]:
            async with Client(BenchOptions(port=self.port, **options)) as client:
                return await client.send_all(requests, at_once)

        replies = asyncio.run(send())
        if failures := [reply.failure for reply in replies if reply.failure and not reply.rejected]:
            raise RuntimeError(f"a request failed with {failures[0]}")
        return replies

    def stream(self, prompt_tokens: int, tokens: int, count: int = 1, at_once: int = 1) -> list[Reply]:
        """Greedy answers to fresh prompts."""
        requests = [Request(fresh_prompt(prompt_tokens), prompt_tokens, tokens) for _ in range(count)]
        replies = self.bench(requests, at_once, temperature=0)
        if wrong := {len(reply.arrivals) for reply in replies} - {tokens}:
            raise RuntimeError(f"asked for {tokens} tokens, and got {wrong.pop()}")
        return replies

    def answer(self, body: Body) -> Body:
        return self.connection.post(f"/v1/{'chat/' * ('messages' in body)}completions", body)

    def answer_at_once(self, bodies: list[Body]) -> tuple[list[Body], float]:
        """The answers, and the seconds until the last."""
        with ThreadPoolExecutor(len(bodies)) as pool:
            started = time.perf_counter()
            return list(pool.map(self.answer, bodies)), time.perf_counter() - started


@contextlib.contextmanager
def running(*arguments: str, env: dict[str, str] | None = None) -> Iterator[Server]:
    """Enters once the command has printed that it is ready."""
    with Server(*arguments, "--port=0", env=env) as server:
        server.cluster()
        yield server


def seconds_for(work: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def idle_shares(processes: list[psutil.Process], seconds: float) -> list[float]:
    """The share of a core that each uses while we sleep."""
    before = {process: cpu_seconds([process]) for process in processes}
    time.sleep(seconds)
    return [(cpu_seconds([process]) - used) / seconds for process, used in before.items()]


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def pss_mib(processes: Iterable[psutil.Process]) -> float:
    """Proportional set size divides each page between the processes that map it."""
    return sum(process.memory_full_info().pss for process in processes) / 2**20


def fresh_prompt(length: int) -> list[int]:
    """Random ids, so that no prefix cache has seen them."""
    return random.choices(range(3, 256), k=length)
