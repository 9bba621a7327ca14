"""The coordinator alone: scripted nodes supply the tokens."""

import contextlib
import json
import os
import selectors
import socket
import time
from typing import Any

from scripts.measure.running import Server, cpu_seconds, fresh_prompt, medians, running
from scripts.measure.scripted_node import scripted_nodes

STREAMS, TOKENS = 256, 400
STEP_S = 0.008
"""256 streams then offer 32,000 tokens a second, each in a message of its own step."""
_HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
_FIELDS = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}


def coordinator_rate(model: str) -> dict[str, Any]:
    """Tokens a second through a coordinator pinned to one core, over 256 streams."""
    own, *others = sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, {own, *others})
        os.sched_setaffinity(0, others)  # each process inherits the cores that are set when it starts
        flags = stack.enter_context(scripted_nodes(model, ["prefill", "decode"], STEP_S))
        os.sched_setaffinity(0, {own})
        server = stack.enter_context(running("coordinator", model, *flags))
        os.sched_setaffinity(0, others)
        return medians([_stream_all(server) for _ in range(3)])


def _stream_all(server: Server) -> dict[str, float]:
    """The client only counts events, so that it is not what is measured."""
    received: dict[socket.socket, bytearray] = {}
    cpu_s, started, reads = -cpu_seconds([server.process]), time.perf_counter(), 0
    with selectors.DefaultSelector() as selector:
        for _ in range(STREAMS):
            body = json.dumps(_FIELDS | {"prompt": fresh_prompt(16)}).encode()
            link = socket.create_connection(("127.0.0.1", server.port))
            link.sendall(_HEAD % len(body) + body)
            received[link] = bytearray()
            selector.register(link, selectors.EVENT_READ, link)
        while selector.get_map():
            for key, _ in selector.select():
                reads += 1
                if data := key.data.recv(1 << 16):
                    received[key.data] += data
                else:
                    selector.unregister(key.data)
                    key.data.close()
    wall_s = time.perf_counter() - started
    cpu_s += cpu_seconds([server.process])
    if {body.count(b"data: {") for body in received.values()} != {TOKENS}:
        raise RuntimeError("a stream lost tokens")
    tokens = STREAMS * TOKENS
    return {
        "tokens_per_s": tokens / wall_s,
        "share_of_its_core": cpu_s / wall_s,
        "tokens_per_read": tokens / reads,
    }
