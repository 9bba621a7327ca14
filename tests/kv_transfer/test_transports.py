"""What every transport must do, over real sockets and real shared memory."""

import contextlib

import numpy as np
import pytest
import torch

from kv_transfer.data_plane import DataPlane
from kv_transfer.device_pool import DevicePool, PeerDevicePool
from kv_transfer.host_pool import HostPool
from kv_transfer.network import Network
from kv_transfer.protocol.effects import (
    Accepted,
    Arrived,
    Closed,
    CloseGate,
    Drained,
    Notify,
    OpenGate,
    Write,
    Written,
)
from kv_transfer.protocol.messages import CloseLink, Landed, OpenLink, Stopped
from tests.support.waiting import eventually

LINK, ATTEMPT, BLOCKS = 5, 9, 100


def copy_blocks(source, source_ids, target, target_ids):
    target[target_ids.long()] = source[source_ids.long()]


class DevicePoolOnHost(DevicePool):
    """All of a device pool but CUDA: its staging and its scatter, over a host pool's shared memory."""

    def __init__(self, blocks, block_bytes):
        super().__init__(blocks, block_bytes, torch.device("cpu"), copy_blocks)
        self._host = HostPool(blocks, block_bytes)
        self.rows = torch.from_numpy(self._host.rows)
        self.share, self.close = self._host.share, self._host.close

    def open_peer(self, handle):
        return PeerDevicePool(self, torch.from_numpy(self._host.open_peer(handle)._rows))


class End:
    def __init__(self, seed, kind=HostPool):
        self.memory = kind(BLOCKS, 1 << 17)
        self.rows = np.asarray(self.memory.rows)[:BLOCKS]
        self.rows[:] = np.random.default_rng(seed).integers(0, 256, self.rows.shape, np.uint8)
        self.before = self.rows.copy()
        self.data = DataPlane(self.memory, Network())

    def next_event(self):
        return eventually(lambda: next(self.data.events(), None))

    def close(self):
        self.data.close()
        self.memory.close()


@pytest.fixture(params=[HostPool, DevicePoolOnHost])
def ends(request, monkeypatch):
    monkeypatch.setattr("kv_transfer.device_pool._STAGING_BYTES", 1 << 20)  # several batches a write
    with (
        contextlib.closing(End(0, request.param)) as sender,
        contextlib.closing(End(1, request.param)) as receiver,
    ):
        yield sender, receiver


def link_up(sender, receiver, transport):
    sender.data.execute(OpenLink(LINK, transport, receiver.data.addresses[transport]))
    accepted = receiver.next_event()
    assert accepted == Accepted(LINK, accepted.gigabytes_per_s, one_sided=transport == "shm")
    assert accepted.gigabytes_per_s > 0


@pytest.mark.parametrize("transport", ["shm", "zmq"])
def test_blocks_land_where_they_were_granted_before_their_notice(ends, transport):
    sender, receiver = ends
    link_up(sender, receiver, transport)
    sources, targets = [0, 1, 2, 7, 6, *range(20, 80)], [10, 11, 13, 14, 0, *range(30, 90)]
    receiver.data.execute(OpenGate(LINK, ATTEMPT, targets))
    sender.data.execute(Write(LINK, ATTEMPT, 0, sources[:3], targets[:3], upcoming=[*targets[3:6], 99]))
    sender.data.execute(Write(LINK, ATTEMPT, 3, sources[3:], targets[3:]))
    sender.data.execute(Notify(LINK, Stopped(ATTEMPT)))

    notices = [Landed(ATTEMPT, 0, 3), Landed(ATTEMPT, 3, 65), Stopped(ATTEMPT)]
    assert [receiver.next_event() for _ in notices] == [Arrived(LINK, notice) for notice in notices]
    expected = receiver.before
    expected[targets] = sender.before[sources]
    assert np.array_equal(receiver.rows, expected)
    assert [sender.next_event(), sender.next_event()] == [Written(LINK)] * 2


@pytest.mark.parametrize("case", ["closed gate", "missing piece"])
def test_zmq_drops_pieces_that_no_gate_waits_for(ends, case):
    sender, receiver = ends
    link_up(sender, receiver, "zmq")
    receiver.data.execute(OpenGate(LINK, ATTEMPT, [3, 4]))
    if case == "closed gate":
        receiver.data.execute(CloseGate(ATTEMPT))
    sender.data.execute(Write(LINK, ATTEMPT, int(case == "missing piece"), [0], [3]))
    sender.data.execute(Notify(LINK, Stopped(ATTEMPT)))
    assert receiver.next_event() == Arrived(LINK, Stopped(ATTEMPT))
    assert np.array_equal(receiver.rows, receiver.before)


def test_closing_an_shm_link_tells_the_receiver_that_it_is_drained(ends):
    sender, receiver = ends
    link_up(sender, receiver, "shm")
    sender.data.execute(CloseLink(LINK))
    assert receiver.next_event() == Drained(LINK)
    assert sender.next_event() == Closed(LINK, "closed")


def test_shm_refuses_a_block_outside_the_pool(ends):
    sender, receiver = ends
    link_up(sender, receiver, "shm")
    sender.data.execute(Write(LINK, ATTEMPT, 0, [0, 1], [0, BLOCKS]))
    assert "outside the receiver's pool" in sender.next_event().reason
    assert np.array_equal(receiver.rows, receiver.before)


@pytest.mark.parametrize("transport", ["shm", "zmq"])
def test_a_link_to_a_node_that_has_gone_fails_and_names_the_address(ends, transport):
    with contextlib.closing(End(2)) as gone:
        address = gone.data.addresses[transport]
    ends[0].data.execute(OpenLink(LINK, transport, address))
    assert f"{transport} to {address}" in ends[0].next_event().reason
