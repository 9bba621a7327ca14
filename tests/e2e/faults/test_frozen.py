"""SIGSTOP of a real process, with a write to its peer's pool still to make."""

import contextlib
import signal
import socket

import pytest

from support.answers import answer_alone, join_chunks, random_prompt
from support.cluster.forked import after_a_first_piece, forked_node
from support.cluster.processes import fill_pools_with_nan
from support.cluster.threaded_cluster import Hold, ThreadedCoordinator, ThreadedNode
from support.engine.tiny_models import TOKENIZER_SIZE
from support.waiting import eventually

MOST_BURSTS = 100


def send_and_abandon_a_burst(client):
    """Large requests that only prefill nodes see. Each leaves two messages in its node's queue."""
    bulk = {"max_tokens": 1, "stream": True, "logit_bias": dict.fromkeys(range(TOKENIZER_SIZE), 0.5)}
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(client.send_and_keep_open([5], **bulk)) for _ in range(16)]
        assert {link.recv(12) for link in links} == {b"HTTP/1.1 200"}


@pytest.mark.slow
def test_one_frozen_peer_stalls_all(tiny_model, alone, transport, connection, monkeypatch):
    monkeypatch.setattr("splitserve.protocol.channel._QUEUED_MESSAGES", 128)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    mid_transfer = (connection, "write", after_a_first_piece)
    # No timeout helps: only its full queue can show that the node has stopped. Routing by latency would
    # never fill that queue if the node happened to time its steps while the machine was busy.
    options = {"transport": transport, "node_timeout_s": 600, "router_mode": "round-robin"}
    with (
        ThreadedCoordinator(tiny_model, listener=listener, **options) as hub,
        forked_node(
            hub.address, tiny_model, "prefill", "--max-num-batched-tokens=64", freeze_at=mid_transfer
        ) as frozen,
        ThreadedNode(hub, tiny_model, "decode", num_gpu_blocks_override=24) as decode,
        contextlib.ExitStack() as later,
    ):
        client, prompts = hub.client, [random_prompt(100, seed) for seed in range(5)]
        client.wait_for_nodes(2, links=1)
        fill_pools_with_nan(client)
        stuck = client.create(prompts[0], stream=True)
        frozen.wait_until_frozen()
        prefill = later.enter_context(ThreadedNode(hub, tiny_model, "prefill"))
        client.wait_for_nodes(3, links=2)
        # One for each prefill node.
        others = [client.create(prompt[:20], stream=True) for prompt in prompts[1:3]]
        eventually(lambda: client.node("decode")["tokens_generated"] >= 11)
        assert client.cluster()["failovers"] == 0

        for _ in range(MOST_BURSTS):
            send_and_abandon_a_burst(client)
            if len(client.cluster()["nodes"]) == 2:
                break
        assert frozen.process.pid not in [node["pid"] for node in client.cluster()["nodes"]]
        assert join_chunks(stuck) == answer_alone(alone, prompts[0])
        for prompt, stream in zip(prompts[1:3], others, strict=True):
            assert join_chunks(stream) == answer_alone(alone, prompt[:20])

        # These take every block that is on offer, and are in mid-stream when the late write comes.
        # Each is granted 7 before either runs, and grows to 17, so the pool fills whichever is ahead.
        runner, pool, reader = decode.engine.runner, decode.engine.scheduler.pool, prefill.engine.runner
        reader.run = Hold(reader.run)
        runner.run = Hold(runner.run, when=lambda chunks: pool.available == 0)
        with runner.run as hold:
            with reader.run:
                streams = [client.create(prompt, stream=True, max_tokens=165) for prompt in prompts[3:]]
                eventually(lambda: sum(bool(s.block_table) for s in decode.engine.scheduler.sequences) == 2)
            assert hold.reached.wait(60)
            frozen.process.send_signal(signal.SIGCONT)
            frozen.wait_for("joining again")
        for prompt, stream in zip(prompts[3:], streams, strict=True):
            assert join_chunks(stream) == answer_alone(alone, prompt, max_tokens=165)
        client.wait_for_nodes(3, links=2)
        client.wait_until_clean()
