"""Which model the nodes without a name are held to."""

import json
from dataclasses import replace

import pytest

from splitserve.coordinator.membership.differences import differences
from splitserve.coordinator.membership.revisions import LaunchedModel
from support.simulator.world import World

LAUNCH = "this launch"


def config(**changes):
    return json.dumps({"hidden_size": 64, "norm_eps": 0.1, "tie_word_embeddings": True} | changes)


def holding(**known):
    world, learnt = World(restarts=False), []
    world.cluster.registry.held = LaunchedModel(LAUNCH, known, learnt.append)
    return world, learnt


def admit(world, launch, **fields):
    """The member, before it is ready, or else the refusal."""
    registry, info = world.cluster.registry, world.add_node("mixed", revision=fields).info
    registry.admit(name := f"stand-in {info.pid}", replace(info, launch=launch), 0.0, rejoined=False)
    return registry.members.get(name) or world.cluster.effects.envelopes[-1].message.reason


@pytest.mark.parametrize("launch", [None, "an earlier launch"])
def test_a_node_that_did_not_load_the_offer_teaches_nothing_and_is_named(launch, caplog):
    world, learnt = holding()
    world.cluster.registry.make_ready(admit(world, launch, weights="other"))
    assert learnt == []
    assert "node-0 did not load what this coordinator offers" in caplog.text


def test_a_node_teaches_only_once_it_is_ready():
    world, learnt = holding(config=config())
    member = admit(world, LAUNCH, config=config())
    assert learnt == []
    world.cluster.registry.make_ready(member)
    assert learnt == [{"weights": "w", "config": config()}]


def test_the_first_node_is_held_to_what_the_launch_knows():
    world, _ = holding(config=config())
    refusal = admit(world, None, config=config(norm_eps=0.2))
    assert refusal.startswith(
        "config.norm_eps is 0.2 here and 0.1 on the coordinator. It has a model of its own"
    )
    assert admit(world, None, config=config(tie_word_embeddings=False, of_a_later_release=1)).id == "node-0"


def test_only_what_differs_in_a_draft_model_is_shown():
    ours, theirs = ({"draft_model": f"weights d, config {config(norm_eps=each)}"} for each in (0.2, 0.1))
    assert (
        differences(ours, theirs, ours, "them")
        == 'draft_model is "norm_eps": 0.2 here and "norm_eps": 0.1 on them'
    )
    assert (
        differences(ours, {"draft_model": "none"}, ours, "them")
        == "draft_model is weights d here and none on them"
    )
