"""Who a message is from and for, and who a node is when it comes back."""

import pytest

from splitserve.node.membership import Membership
from splitserve.protocol.messages import Envelope, Evicted, Ping
from splitserve.protocol.session import Session
from support.simulator.world import World


@pytest.mark.parametrize("ends", [("earlier", "node.2"), ("coordinator", "node.1")])
def test_a_session_takes_only_its_own_messages(ends):
    session = Session("node.2", "coordinator", 0)
    assert not session.accept(Envelope(*ends, 1, Ping()), 0)
    assert session.accept(Envelope("coordinator", "node.2", 1, Ping()), 0)


def test_an_eviction_of_an_earlier_incarnation_is_ignored():
    membership = Membership("node", World().add_node("mixed").info)
    earlier = membership.join().sender
    membership.restart()
    assert membership.receive(Envelope("coordinator", earlier, 0, Evicted()), 0) is None


def test_nodes_keep_their_ids_whichever_rejoins_first():
    world = World()
    nodes = world.start("mixed", "mixed")

    def ids():
        return {member.info.pid: member.id for member in world.cluster.registry.ready()}

    before = ids()
    late = next(node for node in nodes if before[node.info.pid] == "node-0")
    late.cut_off = True
    world.restart_coordinator()
    world.wait(ids)
    late.cut_off = False
    world.wait(lambda: len(ids()) == 2)
    assert ids() == before


def test_a_frozen_node_whose_queue_is_full_is_killed():
    world = World(node_timeout_s=100)
    (node,) = world.start("mixed")
    node.frozen = True
    world.clock.run(2)
    world.cluster.on_unreachable(*world.cluster.registry.members, world.clock.now)
    world.wait(lambda: not node.alive, seconds=1)
