"""The coordinator alone: scripted nodes supply the tokens."""

import contextlib
import multiprocessing
import os
import selectors
import socket
import statistics
import time
from typing import Any

from scripts.measure.running import Server, free_port, fresh_prompt, request_body, running
from scripts.measure.scripted_node import revision_of
from splitserve.core.cache.block_pool import BlockPool
from splitserve.core.cost_model import CostModel
from splitserve.core.scheduler import Scheduler
from splitserve.core.sequence import Token
from splitserve.core.step import Chunk
from splitserve.core.stepping import PlainStepper
from splitserve.engine.role_policy import RolePolicy
from splitserve.kv_transfer.data_plane import DataPlane
from splitserve.kv_transfer.host_pool import HostPool
from splitserve.node.loop import NodeLoop
from splitserve.node.machine import NodeMachine
from splitserve.protocol.channel import NodeChannel
from splitserve.protocol.messages import NodeInfo, Role
from splitserve.protocol.network import Network

STREAMS, TOKENS, BLOCKS = 256, 400, 16384
STEP_S = 0.008
"""256 streams then offer 32,000 tokens a second, each in a message of its own step."""


class ScriptedRunner:
    def __init__(self) -> None:
        self._last_step_at = 0.0

    def run(self, chunks: list[Chunk]) -> list[Token]:
        time.sleep(max(self._last_step_at + STEP_S - time.perf_counter(), 0))
        self._last_step_at = time.perf_counter()
        return [Token(1000 + (chunk.stop * 7919) % 8000) for chunk in chunks if chunk.samples]


def coordinator_rate(model: str) -> dict[str, Any]:
    """Tokens a second through a coordinator pinned to one core, over 256 streams."""
    own, *others = sorted(os.sched_getaffinity(0))
    revision = revision_of(model)
    port = free_port()
    with contextlib.ExitStack() as stack:
        os.sched_setaffinity(0, {own})  # the coordinator inherits this
        stack.callback(os.sched_setaffinity, 0, {own, *others})
        for role in ("prefill", "decode"):
            arguments = (role, f"127.0.0.1:{port}", revision, others)
            node = multiprocessing.get_context("spawn").Process(target=_scripted_node, args=arguments)
            node.start()
            stack.callback(node.kill)
        server = stack.enter_context(running("coordinator", model, f"--control-port={port}", "--min-nodes=2"))
        os.sched_setaffinity(0, others)
        runs = [_stream_all(server) for _ in range(3)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def _stream_all(server: Server) -> dict[str, float]:
    """The client only counts events, so that it is not what is measured."""
    received: dict[socket.socket, bytearray] = {}
    cpu_s, started, reads = -sum(server.process.cpu_times()[:2]), time.perf_counter(), 0
    with selectors.DefaultSelector() as selector:
        for _ in range(STREAMS):
            body = request_body(fresh_prompt(16), TOKENS)
            link = socket.create_connection(("127.0.0.1", server.port))
            head = (
                b"POST /v1/completions HTTP/1.1\r\n"
                b"Host: localhost\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
            )
            link.sendall(head % len(body) + body)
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
    cpu_s += sum(server.process.cpu_times()[:2])
    if {body.count(b"data: {") for body in received.values()} != {TOKENS}:
        raise RuntimeError("a stream lost tokens")
    tokens = STREAMS * TOKENS
    return {
        "tokens_per_s": tokens / wall_s,
        "share_of_its_core": cpu_s / wall_s,
        "tokens_per_read": tokens / reads,
    }


def _scripted_node(role: Role, coordinator: str, revision: dict[str, str], cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)
    channel, memory = NodeChannel(coordinator), HostPool(BLOCKS, 64)
    data = DataPlane(memory, Network())
    info = NodeInfo(
        name=None,
        role=role,
        pid=os.getpid(),
        host="scripted",
        addresses=data.addresses,
        revision=revision,
        blocks=BLOCKS,
        block_size=16,
        max_model_len=2048,
        max_num_seqs=STREAMS,
        max_num_batched_tokens=4096,
    )
    policy = RolePolicy("mixed", {1: CostModel(STEP_S, 1e-9, 1e-12)}, 16)
    scheduler = Scheduler(BlockPool(BLOCKS, 16), policy, max_num_seqs=STREAMS, max_tokens=4096)
    NodeLoop(
        NodeMachine(channel.process, info, scheduler, policy), PlainStepper(ScriptedRunner()), channel, data
    ).run()
