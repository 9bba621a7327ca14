"""Several revisions in one simulated cluster. Each gives other tokens, so a request that crossed shows."""

from collections import Counter

import pytest

from splitserve.coordinator.errors import LastNodeError, OverloadedError, UnavailableError
from splitserve.coordinator.membership.revisions import name_of
from splitserve.coordinator.metrics.description import describe_cluster
from splitserve.coordinator.routing.traffic import TrafficSplit, shares_of
from splitserve.protocol.messages import Weights
from support.simulator.setups import OTHER, PROMPT
from support.simulator.world import World

V1, V2 = {"name": "v1"}, {"name": "v2", "weights": "other"}


def two_revisions(old=("prefill", "decode"), new=("prefill", "decode"), **settings):
    world = World(restarts=False, **settings)
    return world, world.start(*old, revision=V1), world.start(*new, revision=V2)


def on(world, name, prompt=PROMPT, max_tokens=6):
    return world.submit(prompt, max_tokens, revision=name)


def served_by(world, requests):
    names = Counter()
    for _ in range(requests):
        client = world.submit([1], 1)
        world.settle()
        names[name_of(client.revision)] += 1
    return names


def described(world):
    return {each["name"]: each for each in describe_cluster(world.cluster)["revisions"]}


@pytest.mark.parametrize(
    ("weights", "ready", "shares"),
    [
        ({}, {"a": 3, "b": 1}, {"a": 0.75, "b": 0.25}),
        ({"a": 95, "b": 5}, {"a": 1, "b": 9}, {"a": 0.95, "b": 0.05}),
        ({"a": 95, "b": 5}, {"a": 1}, {"a": 1}),
        ({"a": 1}, {"a": 1, "b": 1}, {"a": 1}),
        ({"a": 1}, {"b": 1}, {"b": 1}),
        ({"a": 1, "b": 0}, {"b": 1}, {}),
    ],
)
def test_shares(weights, ready, shares):
    assert shares_of(weights, ready) == shares


def test_a_canary_gets_its_share_of_any_stretch_and_of_every_client_in_turn():
    traffic = TrafficSplit()
    traffic.set({"a": 95, "b": 5})
    chosen = [traffic.choose({"a": 1, "b": 1}) for _ in range(4000)]
    assert all(3 <= chosen[start : start + 100].count("b") <= 7 for start in range(3900))
    assert all(35 <= chosen[client::4].count("b") <= 65 for client in range(4))


def test_traffic_follows_the_nodes_until_it_is_given_weights():
    world, _, _ = two_revisions(("prefill", "decode", "decode"), ("mixed",))
    assert served_by(world, 40)["v2"] in (9, 10, 11)
    world.set_weights(v1=1, v2=0, v3=4)
    assert served_by(world, 10) == {"v1": 10}
    assert {name: each["share"] for name, each in described(world).items()} == {"v1": 1, "v2": 0, "v3": 0}
    asked = on(world, "v2")
    world.settle()
    assert (asked.ending, name_of(asked.revision)) == ("length", "v2")
    with pytest.raises(UnavailableError, match=r"No node of the revision v3 is ready\. Those ready: v1, v2"):
        on(world, "v3")
    with pytest.raises(LastNodeError, match="vl has no ready node, and v1, which has, would get no traffic"):
        world.set_weights(vl=95, v2=5)
    with pytest.raises(LastNodeError, match="Those ready: v1, v2"):
        world.set_weights(v3=1, v1=0)


def test_a_revision_with_no_weight_is_no_reason_to_let_the_last_node_go():
    world, (old,), _ = two_revisions(("mixed",), ("mixed",))
    world.set_weights(v1=1, v2=0)
    with pytest.raises(LastNodeError, match="only ready node that takes traffic"):
        world.drain(old)
    world.drain(old, force=True)
    with pytest.raises(UnavailableError, match="has the weight 0"):
        world.submit(PROMPT)


def test_neither_links_nor_cached_blocks_cross():
    world, old, new = two_revisions()
    on(world, "v1", PROMPT * 4)
    world.settle()
    world.clock.run(1)
    on(world, "v2", PROMPT * 4)
    world.settle()
    world.drain(new[1])
    world.clock.run(1)
    assert [nodes[0].scheduler.prompt_tokens_computed for nodes in (old, new)] == [36, 36]
    assert all((link.source in old) == (link.target in old) for link in world.links.values())


def test_one_name_is_one_revision():
    world, _, _ = two_revisions()
    stranger = world.add_node("decode", revision=V1 | {"weights": "third"})
    world.wait(lambda: stranger.refusal)
    assert "weights is third here and w on the other nodes of v1" in stranger.refusal
    assert "--revision-name" in stranger.refusal


@pytest.mark.parametrize(
    ("revision", "refusal"), [({"protocol": "0"}, "protocol is 0 here"), ({"name": "a b"}, "--revision-name")]
)
def test_a_name_does_not_excuse_everything(revision, refusal):
    world = World(restarts=False)
    stranger = world.add_node("mixed", revision=V2 | revision)
    world.wait(lambda: stranger.refusal)
    assert refusal in stranger.refusal


def test_a_failover_stays_within_its_revision_though_only_a_prefill_node_is_left():
    world, (prefill, decode), _ = two_revisions()
    client = on(world, "v1", max_tokens=30)
    world.wait(lambda: len(client.output) > 5)
    decode.kill()
    world.settle()
    assert (client.ending, prefill.scheduler.tokens_generated > 20) == ("length", True)


def test_when_a_revision_dies_only_requests_that_have_begun_wait_for_it():
    world = World(restarts=False)
    (old,) = world.start("mixed", revision=V1, max_num_seqs=1)
    begun = world.submit(PROMPT, 30)
    queued = [world.submit(OTHER), *world.submit_choices(OTHER, n=2), world.submit(OTHER, priority=1)]
    old.frozen = True
    world.start("mixed", revision=V2)
    old.thaw()
    world.wait(lambda: begun.output)
    old.kill()
    world.wait(lambda: all(client.ending for client in queued), seconds=5)
    assert {(client.ending, name_of(client.revision)) for client in queued} == {("length", "v2")}
    assert (begun.ending, described(world)["v1"]["queued"]) == (None, 1)
    world.start("mixed", revision=V1)
    world.settle()
    assert begun.ending == "length"


def test_the_last_nodes_of_a_revision_finish_all_that_is_bound_to_it_past_the_deadline():
    world = World(restarts=False, shutdown_timeout=0.01)
    old = world.start("prefill", "decode", revision=V1, max_num_seqs=1)
    world.start("mixed", revision=V2)
    clients = [on(world, "v1", max_tokens=50) for _ in range(6)]
    for node in old:
        node.drain()
    world.settle()
    assert {client.ending for client in clients} == {"length"}
    world.wait(lambda: list(described(world)) == ["v2"], seconds=3)


def test_a_full_revision_holds_up_no_other():
    world, (old,), _ = two_revisions(("mixed",), ("mixed",), max_queued_requests=2, node_timeout_s=100)
    old.frozen = True
    with pytest.raises(OverloadedError):
        [on(world, "v1") for _ in range(20)]
    client = on(world, "v2")
    world.wait(lambda: client.ending == "length", seconds=2)


def test_weights_and_sequences_outlive_the_coordinator():
    world, old, _ = two_revisions(resumes=True, max_queued_requests=4)
    world.set_weights(v1=0, v2=1)
    clients = [on(world, "v1", max_tokens=40), *world.submit_choices(PROMPT, 40, n=3)]
    world.wait(lambda: all(client.output for client in clients))
    clients += [world.score(OTHER * 4), *world.submit_choices(OTHER, n=2)]
    world.wait(lambda: clients[4].output)
    for node in old:  # so that the other revision is back first
        node.cut_off = True
    world.restart_coordinator()
    world.wait(lambda: clients[1].ending)
    for node in old:
        node.cut_off = False
    world.settle()
    assert {client.ending for client in clients} == {"length"}
    assert served_by(world, 5) == {"v2": 5}


def test_a_sequence_is_not_resumed_on_other_weights_under_its_name():
    world = World(restarts=False, resumes=True)
    (node,) = world.start("mixed")
    client = world.submit(PROMPT, 40)
    world.wait(lambda: client.output)
    node.kill()
    world.restart_coordinator()
    world.start("mixed", revision={"weights": "other"})
    world.settle()
    assert client.ending.startswith("No node could take")


def test_the_latest_word_on_weights_wins():
    traffic = TrafficSplit()
    assert traffic.recall(Weights(2, {"a": 1}))
    assert not traffic.recall(Weights(1, {"b": 1}))
    traffic.set({"c": 1})
    assert traffic.recall(Weights(7, {"d": 1}))
    assert traffic.weights == Weights(8, {"c": 1})
