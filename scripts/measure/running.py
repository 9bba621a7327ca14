"""A running `splitserve` command, and requests to it."""

import contextlib
import http.client
import json
import os
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil


class Server(NamedTuple):
    process: psutil.Popen
    port: int

    def token_times(self, prompt: list[int], tokens: int) -> list[float]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            link.request("POST", "/v1/completions", request_body(prompt, tokens))
            times = [time.perf_counter() for line in link.getresponse() if line.startswith(b"data: {")]
        if len(times) != tokens:
            raise RuntimeError(f"asked for {tokens} tokens, and got {len(times)}")
        return times

    def cluster(self) -> dict[str, Any]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            link.request("GET", "/cluster")
            return json.load(link.getresponse())


@contextlib.contextmanager
def running(*arguments: str, env: dict[str, str] | None = None) -> Iterator[Server]:
    """Enters once the command has printed that it is ready."""
    command = [sys.executable, "-m", "splitserve", *arguments, "--port=0"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command, env=os.environ | (env or {}), **output) as process:
        try:
            log = ""
            while not (ready := re.search(r"ready at http://\S+:(\d+)", log)):
                if not (line := process.stdout.readline()):
                    raise RuntimeError(f"the server did not start:\n{log}")
                log += line
            yield Server(process, int(ready[1]))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def request_body(prompt: list[int], tokens: int) -> bytes:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    return json.dumps(body).encode()


def fresh_prompt(length: int) -> list[int]:
    """Random ids, so that no prefix cache has seen them."""
    return random.choices(range(3, 256), k=length)
