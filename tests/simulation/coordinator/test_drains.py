"""Draining, on the real state machines under a virtual clock. Every client checks each of its tokens."""

import pytest

from splitserve.coordinator.errors import LastNodeError, UnknownNodeError
from splitserve.coordinator.metrics.description import describe_cluster
from support.simulator.setups import OTHER, PROMPT, each_transport, pair, submit_and_hold_its_write
from support.simulator.world import World


def positions_computed(node):
    """Counts every position that the node's steps compute from now on."""
    counted, forward = [], node.runner.forward
    node.runner.forward = lambda chunks: (counted.extend(c.stop - c.start for c in chunks), forward(chunks))
    return counted


@each_transport
@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlapped"])
@pytest.mark.parametrize("at", range(2, 6))
@pytest.mark.parametrize("signalled", [False, True], ids=["command", "signal"])
def test_sequences_move_with_their_kv(transport, overlap, at, signalled):
    world = World(at, transport, restarts=False)
    prefill, old = world.start("prefill", "decode", blocks=128, overlap=overlap, caching=False)
    clients = [world.submit(PROMPT, 60), world.submit(OTHER, 60)]
    world.wait(lambda: not world.cluster.waiting.queue)
    (new,) = world.start("decode", blocks=128, overlap=overlap, caching=False)
    world.wait(lambda: min(len(client.output) for client in clients) >= at)
    chunks = [positions_computed(node) for node in (prefill, old, new)]
    old.drain() if signalled else world.drain(old)
    world.wait(lambda: not old.alive)
    assert old.machine.left_because == "it was drained"
    assert [client.ending for client in clients] == [None, None]
    world.settle()
    assert [client.ending for client in clients] == ["length", "length"]
    assert [set(sizes) for sizes in chunks] == [set(), {1}, {1}], "no step computed more than its next token"
    assert (world.cluster.dispatcher.moved, world.cluster.dispatcher.failovers) == (2, 0)


def test_the_last_decode_node_moves_its_sequences_to_a_prefill_node():
    world, prefill, decode, _ = pair(restarts=False)
    client = world.submit(PROMPT, 40)
    world.wait(lambda: len(client.output) == 3)
    world.drain(decode)
    world.settle()
    assert (client.ending, world.nodes, world.cluster.dispatcher.moved) == ("length", [prefill], 1)
    assert prefill.scheduler.prompt_tokens_computed == len(PROMPT)


@each_transport
@pytest.mark.parametrize("victim", [0, 1], ids=["prefill", "decode"])
def test_a_drain_waits_for_a_transfer_under_way(transport, victim):
    world, *nodes, link = pair(transport, restarts=False, node_timeout_s=100)
    link.thread.held = True
    client = world.submit(PROMPT, 40)
    world.wait(lambda: client.output)
    nodes[victim].drain()
    world.clock.run(10)
    states = [node["state"] for node in describe_cluster(world.cluster)["nodes"]]
    assert sorted(states) == ["draining", "ready"]
    link.thread.let_go()
    world.settle()
    assert (client.ending, nodes[victim].alive) == ("length", False)
    assert sum(node.scheduler.prompt_tokens_computed for node in nodes) == len(PROMPT)


def test_a_draining_node_gets_no_new_work():
    world, prefill, decode, link = pair(restarts=False)
    submit_and_hold_its_write(world, prefill, link)
    world.drain(prefill)
    later = world.submit(OTHER)
    world.wait(lambda: later.ending == "length")
    assert decode.scheduler.prompt_tokens_computed == len(OTHER)
    link.thread.let_go()
    world.settle()


def test_a_sequence_with_nowhere_to_go_finishes_where_it_is():
    world = World(restarts=False)
    (node,) = world.start("mixed")
    client = world.submit(PROMPT, 40)
    world.wait(lambda: client.output)
    node.drain()
    world.wait(lambda: not node.alive)
    assert client.ending == "length"


def test_a_sequence_waits_for_room_and_keeps_running_meanwhile():
    world = World(restarts=False)
    old, new = world.start("mixed", "mixed", blocks=64, max_num_seqs=1)
    clients = [world.submit(PROMPT, 100), world.submit(OTHER, 30)]
    world.wait(lambda: all(client.output for client in clients))
    if old.scheduler.sequences[0].params.max_tokens == 30:
        old, new = new, old
    world.drain(old)
    world.wait(lambda: clients[1].ending)
    assert len(clients[0].output) > 20
    world.settle()
    assert (clients[0].ending, world.cluster.dispatcher.moved) == ("length", 1)


def test_when_the_time_is_up_what_is_left_is_computed_again():
    world, prefill, _, link = pair(restarts=False, node_timeout_s=100, shutdown_timeout=3)
    client = submit_and_hold_its_write(world, prefill, link)
    prefill.drain()
    world.clock.run(2.9)
    assert prefill.alive
    world.wait(lambda: not prefill.alive, seconds=1)
    world.settle()
    assert (client.ending, world.cluster.dispatcher.failovers) == ("length", 1)


def test_a_draining_node_that_loses_its_coordinator_leaves():
    world, prefill, _, link = pair(restarts=False)
    submit_and_hold_its_write(world, prefill, link)
    prefill.drain()
    world.clock.run(0.1)
    world.restart_coordinator()
    world.wait(lambda: not prefill.alive, seconds=2)
    world.settle()


def test_refusals():
    world = World(restarts=False)
    (node,) = world.start("mixed")
    with pytest.raises(UnknownNodeError, match=r"no node 'node-7'\. The nodes are: node-0"):
        world.cluster.drain("node-7", 0)
    with pytest.raises(LastNodeError, match="node-0 is the only ready node"):
        world.drain(node)
    world.drain(node, force=True)
    world.drain(node, force=True)
    world.wait(lambda: not node.alive)
