"""Faults that need an exact order of events, which a virtual clock can give."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest

from splitserve.coordinator.membership.links import AVOID_S
from splitserve.coordinator.routing.forecast import Forecast, Placement
from splitserve.core.sequence import Token
from splitserve.kv_transfer.effects import Arrived
from splitserve.protocol.messages import Done, Granted, Landed
from support.simulated.fake_model import VOCABULARY
from support.simulator.mutations import MUTATIONS
from support.simulator.setups import OTHER, PROMPT, each_transport, pair, submit_and_hold_its_write
from support.simulator.world import NODE_TIMEOUT_S, World

NO_TIMEOUTS = {"node_timeout_s": 1e6, "shutdown_timeout": 1e6}


def test_late_write_outlives_its_sender():
    world, prefill, decode, link = pair("ucx", blocks=8, restarts=False)
    link.wire.held = True
    aborted = world.submit(PROMPT)
    world.wait(lambda: aborted.output)
    world.cancel(aborted)
    prefill.kill()
    following = world.submit(OTHER)
    world.clock.run(20 * NODE_TIMEOUT_S)
    assert (decode.machine.stats().blocks.quarantined, following.output) == (5, [])
    link.wire.let_go()
    world.settle()
    assert following.ending == "length"


def test_between_hosts_shutting_the_sender_out_ends_a_quarantine():
    world = World(transport="ucx", restarts=False)
    (prefill,), (decode,) = world.start("prefill", host="a"), world.start("decode", host="b")
    (link,) = prefill.links.values()
    client = submit_and_hold_its_write(world, prefill, link)
    prefill.frozen = True
    world.wait(lambda: client.ending == "length" and decode.clean, seconds=2 * NODE_TIMEOUT_S)
    prefill.thaw()
    link.thread.let_go()
    world.settle()


@each_transport
def test_abort_races_completion(transport):
    """Every notice and every abort comes twice, and the abort comes after each event of a request in turn."""
    states = set()
    for events in itertools.count():
        world, prefill, decode, _ = pair(transport, blocks=8)
        post = decode.post
        decode.post = lambda event, post=post: [post(event) for _ in range(1 + isinstance(event, Arrived))]
        client = world.submit(PROMPT, max_tokens=3)
        (attempt,) = world.cluster.dispatcher.attempts
        world.wait(lambda countdown=iter(range(events)): next(countdown, None) is None)  # noqa: B008
        if client.ending:
            break
        states.add(tuple((s.status == "receiving", bool(s.block_table)) for s in decode.scheduler.sequences))
        world.cancel(client)
        for member in world.cluster.registry.members.values():
            world.cluster.dispatcher.on_held(member, [attempt])
        following = world.submit(OTHER)
        world.settle(seconds=NODE_TIMEOUT_S)  # a second release raises, and a missing one never settles
        assert following.ending == "length"
        prefill.audit()
    assert states >= {(), ((True, True),), ((False, True),)}


def lose_piece(world, link):
    losses = iter([False, True])
    world.loses_piece = lambda: next(losses, False)


def skip_a_write(world, link):
    execute, count = link.execute, itertools.count()
    link.execute = lambda command: None if next(count) == 1 else execute(command)


def finish_with_a_block_missing(world, link):
    execute = link.execute
    link.execute = lambda command: None if getattr(command, "start", None) == 4 else execute(command)


@pytest.mark.parametrize(
    ("transport", "fault"),
    [
        ("zmq", lose_piece),
        *itertools.product(["shm", "ucx", "zmq"], [skip_a_write, finish_with_a_block_missing]),
    ],
)
def test_partial_kv_is_not_trusted(transport, fault):
    world, _, decode, link = pair(transport)
    fault(world, link)
    first = world.submit(PROMPT)
    world.settle()
    assert (first.ending, world.cluster.dispatcher.failed_transfers) == ("length", 1)
    assert decode.scheduler.prompt_tokens_computed == len(PROMPT), "nothing of the transfer was cached"
    again = world.submit(PROMPT)
    world.settle()
    assert again.ending == "length"


@each_transport
def test_a_notice_for_blocks_outside_the_grant_is_not_trusted(transport):
    world, prefill, decode, link = pair(transport)
    client = submit_and_hold_its_write(world, prefill, link)
    (sequence,) = decode.scheduler.sequences
    world.wait(lambda: client.output)
    done = Done(sequence.id, Token(client.output[0][0]), 0)
    for notice in (Landed(sequence.id, 0, 10**9), done):
        decode.post(Arrived(link.id, notice))
    world.clock.run(0.1)
    link.thread.let_go()
    world.settle()
    assert (client.ending, world.cluster.dispatcher.failed_transfers) == ("length", 1)


@pytest.mark.parametrize("token_id", [-1, VOCABULARY])
def test_a_token_outside_the_vocabulary_is_not_taken_over(token_id):
    world, _, decode, _ = pair()
    post = decode.post

    def spoil_tokens(event):
        if isinstance(event, Arrived) and isinstance(event.notice, Done):
            event = replace(event, notice=replace(event.notice, token=Token(token_id)))
        post(event)

    decode.post = spoil_tokens
    client = world.submit(PROMPT)
    world.settle()
    assert (client.ending, world.cluster.dispatcher.failed_transfers) == ("length", 1)


@each_transport
@pytest.mark.parametrize(
    "spoil", [lambda blocks: [*blocks[:-1], 32], lambda blocks: blocks[:-1]], ids=["outside", "short"]
)
def test_a_grant_that_cannot_be_right_is_dropped(transport, spoil):
    world, prefill, _, _ = pair(transport)
    carry = world.to_coordinator

    def spoil_grants(node, envelope):
        if isinstance(grant := envelope.message, Granted):
            envelope = envelope._replace(message=replace(grant, blocks=spoil(grant.blocks)))
        carry(node, envelope)

    world.to_coordinator = spoil_grants
    client = world.submit(PROMPT)
    world.settle()
    assert (client.ending, prefill.machine.stats().kv_bytes_sent) == ("length", 0)


@each_transport
@pytest.mark.parametrize("ages", [(0, 1, 2), (1, 0, 2), (2, 1, 0), (1, 2, 0)], ids=str)
def test_circular_wait_between_arrival_orders(transport, ages):
    """Each pool fits one request, and requests reach the nodes in another order than that of their ages."""
    world = World(transport=transport, **NO_TIMEOUTS)
    _, slow, _ = world.start("prefill", "decode", "decode", blocks=8, step_tokens=16, overbooking=8)
    world.fleet.waiting._serials = iter(ages)
    slow.uplink.held = True
    clients = [world.submit(prompt, 4) for prompt in (PROMPT, OTHER, [0] * 12)]
    world.clock.run(0.02)
    slow.uplink.let_go()
    world.settle()
    assert [client.ending for client in clients] == ["length"] * 3


def cross_two_transfers(transport):
    """Each node grants its pool to the sequence that the other has yet to compute and send."""
    world = World(transport=transport, restarts=False, **NO_TIMEOUTS)
    nodes = world.start("mixed", "decode", blocks=8, overbooking=8)
    mixed, decode = sorted(world.cluster.registry.ready(), key=lambda member: member.info.pid)
    world.cluster.links.open_from(decode, world.clock.now)
    world.clock.run(1)
    dispatcher = world.cluster.dispatcher
    with mock.patch.object(world.fleet.router, "weigh") as weigh:
        links = world.cluster.links.out_of(mixed) + world.cluster.links.out_of(decode)
        options = [[Forecast(Placement(link.target, link), 0, 0, 0, None)] for link in links]
        weigh.side_effect = lambda request, *_: options[request.id]
        clients = [world.submit(PROMPT), world.submit(OTHER)]
    world.settle(seconds=10)
    assert dispatcher.failed_transfers == 0
    return [client.ending for client in clients], sum(node.scheduler.preemptions for node in nodes)


@each_transport
def test_circular_wait(transport):
    assert cross_two_transfers(transport) == (["length", "length"], 1)
    with MUTATIONS["1-transfers-are-never-evicted"](), pytest.raises(AssertionError, match="did not happen"):
        cross_two_transfers(transport)


@each_transport
def test_broken_link_between_healthy_nodes(transport):
    world, prefill, decode, _ = pair(transport, restarts=False)
    during = world.submit(PROMPT * 3, 20)
    world.wait(lambda: decode.machine.stats().kv_bytes_received)
    world.links_cut = True
    world.wait(lambda: during.ending == "length")
    world.clock.run(2 * AVOID_S)
    world.links_cut = False
    world.clock.run(2 * AVOID_S)
    read_by_decode = decode.scheduler.prompt_tokens_computed
    after = world.submit(OTHER)
    world.settle()
    assert (after.ending, decode.scheduler.prompt_tokens_computed) == ("length", read_by_decode)
    assert world.nodes == [prefill, decode]


@each_transport
@pytest.mark.parametrize("victim", [0, 1], ids=["prefill", "decode"])
def test_broken_link_to_the_coordinator(transport, victim):
    world, *nodes, _ = pair(transport, restarts=False)
    clients = [world.submit(PROMPT, 20), world.submit(OTHER * 3, 20)]
    world.wait(lambda: len(clients[0].output) == 2)
    nodes[victim].cut_off = True
    world.wait(lambda: all(client.ending == "length" for client in clients))
    world.wait(lambda: len(world.cluster.registry.members) == 1)
    nodes[victim].cut_off = False
    world.wait(lambda: world.cluster.has_formed(2))
    world.settle()
