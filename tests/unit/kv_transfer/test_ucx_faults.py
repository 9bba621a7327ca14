"""`ucx` links whose other end is a real process that is killed, frozen or shut out."""

import contextlib
from pathlib import Path

import psutil
import pytest

from splitserve.kv_transfer.effects import Arrived, Closed, Disconnect, Drained, Notify, Write, Written
from splitserve.protocol.messages import CloseLink, Landed, OpenLink, Stopped
from support.cluster.link_ends import BLOCKS, End, RemoteEnd, choose_medium
from support.waiting import eventually

LINK, ATTEMPT = 5, 9
EVERYTHING = Write(LINK, ATTEMPT, 0, list(range(BLOCKS)), list(range(BLOCKS)))
LANDED = Arrived(LINK, Landed(ATTEMPT, 0, BLOCKS))

over_tcp = pytest.mark.parametrize("medium", ["tcp"], indirect=True)
over_cma = pytest.mark.parametrize("medium", ["cma"], indirect=True)


@pytest.fixture(params=["cma", "tcp"])
def medium(request, monkeypatch, capfd):
    choose_medium(monkeypatch, request.param)
    yield request.param
    assert capfd.readouterr() == ("", "")  # neither NIXL nor UCX has logged anything


@pytest.fixture
def here(medium):
    with contextlib.closing(End(0, "ucx")) as end:
        yield end


@pytest.fixture
def there(medium):
    end = RemoteEnd(1)
    yield end
    end.kill()


def link_up(sender, receiver, medium):
    sender.execute(OpenLink(LINK, "ucx", receiver.addresses["ucx"]))
    found = receiver.next_event().medium
    if medium == "cma" and found != "cma":
        pytest.skip("UCX does not use cma on this machine")
    assert found == medium


def stream(sender, receiver):
    """Returns in the middle of many seconds' worth of writes."""
    sender.execute(*[EVERYTHING] * 5000)
    assert receiver.next_event() == LANDED


def skip_to(end, kind):
    return eventually(lambda: next((event for event in end.events() if isinstance(event, kind)), None))


def test_a_sender_killed_in_mid_write_drains_its_link(here, there, medium):
    link_up(there, here, medium)
    stream(there, here)
    there.process.kill()
    assert skip_to(here, Drained) == Drained(LINK)
    here.erase()
    there.process.join()
    link_up(here, here, medium)  # it still serves
    assert here.is_erased()


@over_tcp
def test_bytes_that_outlive_their_sender_do_not_land_after_the_drain(there, medium):
    with contextlib.closing(End(0, "ucx")) as sender:
        link_up(sender, there, medium)
        there.freeze()
        sender.execute(EVERYTHING)
        eventually(lambda: unread_bytes(there.process.pid) > 1 << 15)
    there.thaw()  # to a socket full of data, and a side channel that has ended
    assert there.next_event() == Drained(LINK)
    there.erase()
    assert unread_bytes(there.process.pid) == 0
    assert there.is_erased()
    assert there.exit() == 0


def unread_bytes(pid):
    ports = {connection.laddr.port for connection in psutil.Process(pid).net_connections("tcp4")}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return sum(int(row[4].split(":")[1], 16) for row in rows if int(row[1].split(":")[1], 16) in ports)


@over_tcp
@pytest.mark.parametrize("frozen", [False, True])
def test_disconnect_shuts_a_sender_out_in_mid_write(here, there, medium, frozen):
    link_up(there, here, medium)
    stream(there, here)
    if frozen:
        there.freeze()
    here.execute(Disconnect(LINK))
    assert skip_to(here, Drained) == Drained(LINK)
    here.erase()
    there.thaw()
    assert here.addresses["ucx"] in skip_to(there, Closed).reason
    assert there.exit() == 0
    assert here.is_erased()
    assert here.events() == []


@over_cma
def test_a_frozen_sender_that_writes_by_itself_is_drained_only_by_its_own_close(here, there, medium):
    link_up(there, here, medium)
    stream(there, here)
    there.freeze()
    here.execute(Disconnect(LINK))
    here.erase()
    there.thaw()
    for _ in range(3):
        assert set(eventually(here.events)) == {LANDED}
    eventually(lambda: not here.is_erased())
    there.execute(CloseLink(LINK))
    assert skip_to(here, Drained) == Drained(LINK)
    here.erase()
    assert there.exit() == 0
    assert here.is_erased()


def test_a_receiver_killed_in_mid_write_fails_the_link(here, there, medium):
    link_up(here, there, medium)
    stream(here, there)
    there.kill()
    assert f"ucx to {there.addresses['ucx']}" in skip_to(here, Closed).reason


def test_only_over_tcp_does_a_frozen_receiver_fail_the_link(here, there, medium, monkeypatch):
    link_up(here, there, medium)
    there.freeze()
    monkeypatch.setattr("splitserve.kv_transfer.transports.ucx.outgoing.LINK_TIMEOUT_S", 0.3)
    here.execute(EVERYTHING, Notify(LINK, Stopped(ATTEMPT)))
    outcome = here.next_event()
    there.thaw()
    if medium == "tcp":
        assert "the receiver took no data" in outcome.reason
        assert there.next_event() == Drained(LINK)
    else:
        assert outcome == Written(LINK)
        assert [there.next_event(), there.next_event()] == [LANDED, Arrived(LINK, Stopped(ATTEMPT))]
    assert there.exit() == 0


def test_a_receiver_closes_without_waiting_for_a_frozen_sender(here, there, medium):
    link_up(here, there, medium)
    link_up(there, here, medium)
    stream(there, here)
    there.freeze()
    here.execute(EVERYTHING)
    here.close()
    there.thaw()
    assert here.addresses["ucx"] in skip_to(there, Closed).reason
    assert there.exit() == 0


@over_cma
def test_a_receiver_exits_cleanly_while_it_is_written_to(here, there, medium):
    link_up(here, there, medium)
    stream(here, there)
    assert there.exit() == 0
    assert there.addresses["ucx"] in skip_to(here, Closed).reason
