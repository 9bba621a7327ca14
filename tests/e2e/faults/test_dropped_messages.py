"""The fake model behind real channels whose queues are far too short."""

import asyncio
import contextlib
import logging
import random
import socket

import psutil
import pytest

from splitserve.core.request import Request
from splitserve.core.sampling_params import SamplingParams
from splitserve.protocol import channel as channels
from support.cluster.threaded_cluster import Hold, LoopThread, ThreadedCoordinator
from support.simulated.fake_model import VOCABULARY, FakeRunner, expected_output
from support.simulated.fake_node import BLOCK_SIZE, fake_node
from support.waiting import eventually

STREAMS, BLOCKS, AT_ONCE = 2000, 256, 16
HIGH_WATER_MARK, BUFFER_BYTES = 64, 4096
PAUSED_AT, CUT_AT = 500, 1500
"""These two streams are long: each has more steps left, when its fault comes, than all the queues hold."""


@contextlib.contextmanager
def running_node(address, runner):
    limits = {"max_num_seqs": AT_ONCE, "max_tokens": 1024}
    with fake_node(address, "mixed", runner, BLOCKS, transport="zmq", **limits) as node, LoopThread(*node):
        yield


def connections_to(address):
    port = int(address.rpartition(":")[2])
    return [
        link for link in psutil.Process().net_connections("tcp") if link.raddr and link.raddr.port == port
    ]


def sockets():
    return len(psutil.Process().net_connections("all"))


@pytest.fixture
def _tiny_queues(monkeypatch):
    def shrunk(self, *arguments, initialise=channels._Channel.__init__):
        initialise(self, *arguments)
        self.socket.hwm = HIGH_WATER_MARK
        self.socket.sndbuf = BUFFER_BYTES

    monkeypatch.setattr(channels._Channel, "__init__", shrunk)


@pytest.mark.usefixtures("_tiny_queues", "_quick_pulse")
@pytest.mark.slow
def test_messages_silently_dropped(tiny_model, caplog):
    caplog.set_level(logging.DEBUG, channels.__name__)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
    draw, counts, runner = random.Random(0), [], FakeRunner(BLOCKS, BLOCK_SIZE)
    steps = runner.run = Hold(runner.run)
    requests = [
        (
            draw.choices(range(VOCABULARY), k=draw.randint(1, 20)),
            SamplingParams(
                seed=index, max_tokens=1000 if index in (PAUSED_AT, CUT_AT) else draw.randint(1, 8)
            ),
        )
        for index in range(STREAMS)
    ]

    def pause_until_a_message_is_dropped():
        before = caplog.text.count("dropped a")
        eventually(lambda: caplog.text.count("dropped a") > before, seconds=60)

    def cut_a_connection():
        link = eventually(lambda: connections_to(hub.address))[0]
        with socket.fromfd(link.fd, link.family, link.type) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)
        return link

    async def read(index, generation):
        tokens = await generation.read()
        if index == PAUSED_AT:
            pause_until_a_message_is_dropped()  # blocks the coordinator's whole loop
        elif index == CUT_AT:
            cut.append(cut_a_connection())
        elif index % 100 == 0:
            counts.append(sockets())
        while not tokens[-1].finish_reason:
            tokens += await generation.read()
        generation.close()
        return [(token.id, token.logprob) for token in tokens]

    async def stream_all():
        with steps:  # the faults must come after the last is admitted, since they leave no node ready
            admitted = await asyncio.gather(*(hub.rpc.submit(Request(*request)) for request in requests))
        generations = [generation for (generation,) in admitted]
        return await asyncio.gather(*map(read, range(STREAMS), generations))

    with ThreadedCoordinator(tiny_model, listener=listener) as hub, running_node(hub.address, runner):
        hub.client.wait_for_nodes(1, links=0)
        before, cut = sockets(), []
        outputs = hub.run(stream_all()).result(240)

        assert outputs == [expected_output(*request) for request in requests]
        assert hub.client.cluster()["failovers"] > 0
        (link,) = connections_to(hub.address)
        assert link.laddr != cut[0].laddr
        assert max(counts) <= before + 2  # both ends of a connection that is being replaced
        eventually(lambda: sockets() <= before)
        hub.client.wait_until_clean()
