"""The rules of the handoff, each on the real state machines under a virtual clock.

Every simulated client checks each of its tokens, and every simulated node audits its blocks.
"""

import pytest

from splitserve.coordinator.membership.links import AVOID_S
from splitserve.coordinator.requests.dispatcher import MOST_CRASHES
from splitserve.coordinator.requests.state import RequestState
from splitserve.coordinator.routing.admission import UNSERVABLE_S
from splitserve.node.machine import QUARANTINE_LIMIT_S
from splitserve.protocol.messages import Envelope, Heartbeat, Revoke
from support.simulator.setups import OTHER, PROMPT, each_transport, pair, submit_and_hold_its_write
from support.simulator.world import NODE_TIMEOUT_S, World


@each_transport
def test_blocks_are_pushed_while_the_prompt_is_still_being_read(transport):
    world, prefill, decode, _ = pair(transport)
    world.submit(PROMPT * 5)
    world.wait(lambda: decode.machine.stats().kv_bytes_received > 0)
    assert prefill.scheduler.prompt_tokens_computed < 45
    world.settle()
    assert decode.scheduler.prompt_tokens_computed == 0


def test_an_older_sequence_evicts_a_grant_and_waits_for_its_writer():
    world, _, decode, link = pair(blocks=8)
    old = world.submit([1], max_tokens=15)
    world.wait(lambda: len(old.output) == 2)
    link.thread.held = True
    young = world.submit([2] * 7, max_tokens=2)
    world.wait(lambda: decode.machine.stats().blocks.quarantined == 4)
    link.thread.let_go()
    world.settle()
    assert (old.ending, young.ending) == ("length", "length")
    assert world.cluster.dispatcher.failed_transfers == 0


def test_no_timeout_frees_a_block_that_a_peer_can_still_write():
    world, prefill, decode, link = pair(blocks=8)
    aborted = submit_and_hold_its_write(world, prefill, link)
    world.cancel(aborted)
    following = world.submit(OTHER)
    world.clock.run(20 * NODE_TIMEOUT_S)
    assert decode.machine.stats().blocks.quarantined == 5
    assert following.output == []
    link.thread.let_go()
    world.settle()
    assert following.ending == "length"


def test_a_receiver_that_does_the_copying_needs_no_quarantine():
    world, prefill, decode, link = pair("zmq", blocks=8)
    world.cancel(submit_and_hold_its_write(world, prefill, link))
    world.wait(lambda: decode.clean, seconds=0.5)
    link.thread.let_go()
    following = world.submit(OTHER)
    world.settle()
    assert following.ending == "length"


def test_killing_a_frozen_sender_ends_the_quarantine():
    world, prefill, _, link = pair()
    client = submit_and_hold_its_write(world, prefill, link)
    prefill.frozen = True
    world.settle()
    assert not prefill.alive
    assert client.ending == "length"


def test_a_node_restarts_when_a_quarantine_outlasts_its_bound():
    world, prefill, decode, link = pair(blocks=8, restarts=False)
    world.cancel(submit_and_hold_its_write(world, prefill, link))
    prefill.frozen = True
    world.clock.run(QUARANTINE_LIMIT_S - 1)
    assert decode.alive
    world.wait(lambda: not decode.alive, seconds=5)
    assert "frozen peer" in decode.machine.left_because


def test_a_revoke_is_resent_and_answered_even_if_the_grant_never_came():
    world, prefill, decode, _ = pair()
    carry, lost = world.to_coordinator, []

    def lose_the_first_revoke(node, envelope):
        if isinstance(envelope.message, Revoke) and not lost:
            lost.append(envelope)
            envelope = envelope._replace(message=Heartbeat([], node.machine.stats()))
        carry(node, envelope)

    world.to_coordinator = lose_the_first_revoke
    world.cancel(world.submit(PROMPT))
    decode.downlink.held = True
    decode.downlink._actions.popleft()()  # the `Continue`, with its `Cancel` still on the way
    world.wait(lambda: decode.pool.available < decode.pool.total)
    decode.downlink.let_go()
    world.settle()
    assert lost
    assert prefill.scheduler.prompt_tokens_computed == 0


def test_the_second_token_may_overtake_the_first():
    world, prefill, _, _ = pair()
    client = world.submit(PROMPT)
    prefill.uplink.held = True
    world.wait(lambda: client.ending == "length", seconds=NODE_TIMEOUT_S / 2)
    prefill.uplink.let_go()
    world.settle()


def test_a_first_token_that_ends_the_sequence_sends_no_tail():
    world, _, decode, _ = pair()
    client = world.submit([1, 2, 3], stop_token_ids=(0, 1, 2, 3))
    world.settle()
    assert client.ending == "stop"
    assert decode.machine.stats().kv_bytes_received == 0
    assert decode.pool.cached == 0


def test_a_lost_piece_is_recomputed_on_the_receiver_and_the_pair_is_avoided():
    world, prefill, decode, _ = pair("zmq")
    losses = iter([False, True])
    world.loses_piece = lambda: next(losses, False)
    world.submit(PROMPT)
    world.settle()
    assert world.cluster.dispatcher.failed_transfers == 1
    assert decode.scheduler.prompt_tokens_computed == len(PROMPT)

    read_before = prefill.scheduler.prompt_tokens_computed
    world.submit(OTHER)
    world.settle()
    assert prefill.scheduler.prompt_tokens_computed == read_before
    world.clock.run(AVOID_S + 1)
    world.submit([0, 0, 0])
    world.settle()
    assert prefill.scheduler.prompt_tokens_computed == read_before + 3


@each_transport
def test_a_long_queue_is_not_taken_for_a_dead_peer(transport):
    world, prefill, _, _ = pair(transport, blocks=512)
    prefill.cost.token_s = 0.05
    clients = [world.submit([first] * 100) for first in range(4)]
    world.settle()
    assert world.clock.now > 5 * NODE_TIMEOUT_S
    assert {client.ending for client in clients} == {"length"}
    assert (world.cluster.dispatcher.failed_transfers, world.cluster.dispatcher.failovers) == (0, 0)


def test_one_request_cannot_kill_every_node():
    world = World(restarts=False)
    world.start(*["mixed"] * 5)
    world.poison = 666
    poison = world.submit(PROMPT, seed=666)
    world.settle()
    assert "in a row failed" in poison.ending
    assert len(world.nodes) == 5 - MOST_CRASHES


def test_progress_does_not_reset_the_count_of_nodes_that_a_request_has_killed():
    world = World(restarts=False)
    world.start(*["mixed"] * 5)
    world.poison, world.poison_at = 666, lambda: len(PROMPT) + 6 * (6 - len(world.nodes))
    poison = world.submit(PROMPT, max_tokens=40, seed=666)
    world.settle()
    assert len(poison.output) > 12
    assert "3 nodes in a row failed" in poison.ending
    assert len(world.nodes) == 5 - MOST_CRASHES


def test_an_older_stream_outlives_the_request_that_kills_its_nodes():
    world = World()
    world.start("mixed", blocks=64)
    neighbour = world.submit(PROMPT, max_tokens=80)
    world.wait(lambda: neighbour.output)
    world.poison = 666
    poison = world.submit(PROMPT, seed=666)
    world.settle()
    assert "3 nodes in a row failed" in poison.ending
    assert neighbour.ending == "length"


@pytest.mark.parametrize("victim", [0, 1], ids=["prefill", "decode"])
def test_the_survivor_takes_both_phases(victim):
    world, *nodes, _ = pair(restarts=False)
    running = world.submit(PROMPT, max_tokens=30)
    world.wait(lambda: len(running.output) == 5)
    nodes[victim].kill()
    later = world.submit(OTHER)
    world.settle()
    assert (running.ending, later.ending) == ("length", "length")


def test_with_no_node_left_a_request_fails_instead_of_hanging():
    world = World(restarts=False)
    (node,) = world.start("mixed")
    client = world.submit(PROMPT)
    node.kill()
    world.wait(lambda: client.ending, seconds=UNSERVABLE_S + 2)
    assert client.ending.startswith("No node could take")


@each_transport
def test_nodes_rejoin_a_new_coordinator_with_their_caches(transport):
    world, prefill, _, _ = pair(transport)
    client = world.submit(PROMPT, max_tokens=30)
    world.wait(lambda: len(client.output) == 5)
    world.restart_coordinator()
    world.wait(lambda: world.cluster.has_formed(2))
    world.submit(PROMPT)
    world.settle()
    assert prefill.scheduler.prompt_tokens_computed == len(PROMPT) + 1


def test_a_replayed_message_changes_nothing():
    world = World()
    carry, saved = world.to_coordinator, []
    world.to_coordinator = lambda node, envelope: (saved.append(envelope), carry(node, envelope))
    (old,) = world.start("mixed")
    world.submit(PROMPT)
    world.settle()
    replay: list[Envelope] = list(saved)
    world.on_exit(old)
    world.clock.run(2)
    client = world.submit(PROMPT, max_tokens=20)
    for envelope in replay:
        carry(old, envelope)
    world.settle()
    assert client.ending == "length"
    assert len(world.cluster.registry.members) == 1


def test_a_node_of_another_revision_is_refused_with_the_field_and_both_values():
    world = World(restarts=False)
    world.start("prefill")
    stranger = world.add_node("decode", revision={"weights": "other"})
    world.wait(lambda: stranger.refusal)
    assert "weights is other here and w on the other nodes" in stranger.refusal


def lose_a_stream_s_revision():
    """Its only node dies in mid-answer. Other weights then join, under the same name and under their own."""
    world = World(restarts=False)
    (node,) = world.start("mixed")
    client = world.submit(PROMPT, max_tokens=30)
    world.wait(lambda: len(client.output) == 5)
    node.kill()
    world.wait(lambda: not world.cluster.registry.members)
    stranger = world.add_node("mixed", revision={"weights": "other"})
    world.wait(lambda: stranger.refusal)
    (other,) = world.start("mixed", revision={"name": "v2", "weights": "other"})
    newcomer = world.submit(OTHER)
    world.wait(lambda: newcomer.ending == "length")
    assert client.ending is None
    world.settle()
    return world, client, other


def test_a_request_is_never_continued_on_another_revision():
    world, client, other = lose_a_stream_s_revision()
    assert client.ending.startswith("No node could take")
    assert other.scheduler.prompt_tokens_computed == len(OTHER)
    world.start("mixed", revision={"weights": "other"})  # nothing holds the name any more


def test_a_request_that_did_cross_revisions_would_be_noticed(monkeypatch):
    monkeypatch.setattr(RequestState, "unbound", True)
    with pytest.raises(AssertionError, match="changed its revision"):
        lose_a_stream_s_revision()


def test_a_node_is_not_ready_until_a_test_block_has_crossed():
    world = World(restarts=False)
    world.start("prefill")
    world.links_cut = True
    newcomer = world.add_node("decode")
    world.wait(lambda: newcomer.refusal or len(world.cluster.registry.ready()) == 2)
    assert "no KV can cross from node-0 to node-1" in newcomer.refusal
