"""What nodes are called, and what the coordinator's log says of those that it turns away."""

import dataclasses

import pytest

from splitserve.coordinator.membership.registry import LONGEST_ID
from support.simulator.world import World


@pytest.fixture
def registry():
    world = World()
    world.start("mixed")
    return world.cluster.registry


def admit(registry, **changes):
    """Ask to join as the first node did, but for the changes, and return the ids of the members."""
    (first,) = registry.members.values()
    registry.admit("newcomer", dataclasses.replace(first.info, **changes), 0.0, rejoined=False)
    return [member.id for member in registry.members.values()]


def test_an_id_that_is_taken_is_replaced_with_a_warning(registry, caplog):
    assert admit(registry, name="node-0", pid=42) == ["node-0", "node-1"]
    assert "the id node-0 is taken, so pid 42 joins as node-1" in caplog.text


@pytest.mark.parametrize(
    "name", ["two\nlines", "\x1b[31m", "a" * (LONGEST_ID + 1)], ids=["line", "escape", "long"]
)
def test_an_id_that_cannot_be_shown_is_refused(registry, caplog, name):
    assert admit(registry, name=name) == ["node-0"]
    assert "--node-id must be at most" in caplog.text
    assert name not in caplog.text


def test_any_printable_id_is_kept(registry):
    assert admit(registry, name="rack 2/雨") == ["node-0", "rack 2/雨"]


def test_an_unlike_node_is_named_in_the_log(registry, caplog):
    assert admit(registry, revision={"protocol": "0"}, pid=42) == ["node-0"]
    assert "refused a mixed node (pid 42): 'protocol is 0 here" in caplog.text
