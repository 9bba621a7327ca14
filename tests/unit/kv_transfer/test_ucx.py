"""How `ucx` starts, whom it lets in, and what it makes of its side channel."""

import contextlib
import os
import socket
import struct
import subprocess
import sys

import psutil
import pytest

from splitserve.errors import SetupError
from splitserve.kv_transfer.effects import Accepted, Arrived, Drained
from splitserve.kv_transfer.transports.ucx.side_channel import (
    LONGEST_MESSAGE_BYTES,
    Caller,
    Challenge,
    Farewell,
    Invitation,
    SideChannel,
    kernel_id,
    pid_namespace,
    proof,
)
from splitserve.protocol.cluster_key import stretch
from splitserve.protocol.messages import OpenLink, Stopped
from splitserve.protocol.network import Network
from support.cluster.link_ends import End, choose_medium
from support.waiting import eventually

LINK = 5
KEY, OTHER_KEY = b"k" * 32, b"x" * 32


@pytest.fixture
def start(monkeypatch):
    choose_medium(monkeypatch, "any")
    with contextlib.ExitStack() as stack:

        def start(transport="ucx", network=None, block_bytes=4096):
            return stack.enter_context(
                contextlib.closing(End(0, transport, network, block_bytes=block_bytes))
            )

        yield start


class AsIfPublic(Network):
    """Listens on loopback, but is treated as an address that other hosts can reach."""

    is_loopback = False


def dial(receiver):
    host, port = receiver.addresses["ucx"].split(":")
    return socket.create_connection((host, int(port)), 30)


@contextlib.contextmanager
def scripted_sender(receiver, medium, kernel=None, pid=None, namespace=None):
    with dial(receiver) as connected:
        channel = SideChannel(connected)
        channel.expect(Challenge)
        channel.send(
            Caller(b"", b"", kernel or kernel_id(), namespace or pid_namespace(), pid or os.getpid())
        )
        channel.expect(Invitation)
        channel.send(Accepted(LINK, 1.0, True, medium))
        assert receiver.next_event() == Accepted(LINK, 1.0, True, medium)
        yield channel


def reset(channel):
    channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    channel.socket.close()


def assert_quiet(receiver):
    """A whole link opens meanwhile, which gives a wrong event the time to come first."""
    receiver.execute(OpenLink(LINK + 1, "ucx", receiver.addresses["ucx"]))
    assert receiver.next_event().link == LINK + 1


def test_without_nixl_the_error_says_how_to_install_it(start, monkeypatch):
    monkeypatch.setattr("splitserve.kv_transfer.data_plane.installed_nixl", lambda: None)
    with pytest.raises(SetupError, match=r"pip install 'splitserve\[ucx\]'"):
        start()
    assert "ucx" not in start("auto", AsIfPublic(key=KEY)).addresses


def test_auto_starts_ucx_off_loopback_and_goes_without_it_if_it_fails(start, monkeypatch, caplog):
    assert "ucx" in start("auto", AsIfPublic(key=KEY)).addresses
    monkeypatch.setenv("UCX_TLS", "no_such_medium")
    assert "ucx" not in start("auto", AsIfPublic(key=KEY)).addresses
    assert "going without it" in caplog.text
    with pytest.raises(SetupError, match="UCX cannot start"):
        start()


def test_a_busy_side_port_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(SetupError, match=f"{port}|{port - 1}"):  # the one before it may be taken too
            start(network=Network(port=port - 1))


@pytest.mark.parametrize("network", [Network(), AsIfPublic(key=KEY)])
def test_ucx_listens_only_where_the_node_does(start, monkeypatch, network):
    if isinstance(network, AsIfPublic):
        monkeypatch.setattr("splitserve.kv_transfer.transports.ucx.agent.has_rdma", lambda: False)
    monkeypatch.delenv("UCX_NET_DEVICES")
    before = set(psutil.Process().net_connections())
    end = start(network=network)
    end.execute(OpenLink(LINK, "ucx", end.addresses["ucx"]))
    assert isinstance(end.next_event(), Accepted)
    opened = set(psutil.Process().net_connections()) - before
    listening = [entry.laddr.ip for entry in opened if entry.status == psutil.CONN_LISTEN]
    assert listening == ["127.0.0.1"] * 4  # zmq, the side channel and two agents


@pytest.mark.parametrize(
    ("sender_key", "receiver_key", "reason"),
    [
        (OTHER_KEY, KEY, "the receiver has another key"),
        (None, KEY, "the receiver has another key"),
        (KEY, None, "does not have the cluster's key"),
    ],
)
def test_both_ends_must_have_the_key(start, sender_key, receiver_key, reason):
    sender, receiver = start(network=Network(key=sender_key)), start(network=Network(key=receiver_key))
    sender.execute(OpenLink(LINK, "ucx", receiver.addresses["ucx"]))
    assert reason in sender.next_event().reason
    assert receiver.events() == []


def test_a_recorded_proof_is_no_cheap_test_of_a_guessed_key(start):
    sender = start(network=Network(key=KEY))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender.execute(OpenLink(LINK, "ucx", f"127.0.0.1:{listener.getsockname()[1]}"))
        with listener.accept()[0] as connected:
            channel = SideChannel(connected)
            channel.send(Challenge(b"nonce"))
            assert channel.expect(Caller).proof == proof(stretch(KEY, b"splitserve ucx"), "sender", b"nonce")


def test_pools_with_different_blocks_do_not_link(start):
    sender, receiver = start(), start(block_bytes=8192)
    sender.execute(OpenLink(LINK, "ucx", receiver.addresses["ucx"]))
    assert "its blocks have 8192 bytes, and ours 4096" in sender.next_event().reason


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\3abc", b"\0\0\0\0"])
def test_a_stranger_is_sent_nothing_but_the_challenge(start, data):
    receiver = start(network=Network(key=KEY))
    with dial(receiver) as connected:
        SideChannel(connected).expect(Challenge)
        connected.sendall(data)
        assert connected.recv(1) == b""
    assert_quiet(receiver)


def test_a_silent_stranger_holds_up_neither_links_nor_closing(start):
    receiver = start()
    with dial(receiver) as connected:
        SideChannel(connected).expect(Challenge)
        assert_quiet(receiver)
        receiver.close()
        assert connected.recv(1) == b""


def test_bad_messages_are_dropped_and_the_link_goes_on(start):
    receiver = start()
    with scripted_sender(receiver, "tcp") as channel:
        for data in (b"", b"\xc1", b"\x92\xa7Stopped\x80", bytes(LONGEST_MESSAGE_BYTES + 1)):
            channel.socket.sendall(len(data).to_bytes(4) + data)
        channel.send(Accepted(LINK + 1, 1.0, True))
        channel.send(Challenge(b""))
        channel.send(Stopped(9))
        assert receiver.next_event() == Arrived(LINK, Stopped(9))


@pytest.mark.parametrize(("medium", "kernel"), [("tcp", None), ("rdma", "another host's")])
def test_a_broken_side_channel_drains_a_link_that_needs_this_agent(start, medium, kernel):
    receiver = start()
    with scripted_sender(receiver, medium, kernel) as channel:
        reset(channel)
    assert receiver.next_event() == Drained(LINK)


@pytest.mark.parametrize("ending", [reset, lambda channel: channel.socket.close()])
def test_a_sender_that_writes_by_itself_outlasts_its_side_channel(start, ending):
    receiver = start()
    with subprocess.Popen([sys.executable, "-Sc", "open(0).read()"], stdin=subprocess.PIPE) as sender:
        with scripted_sender(receiver, "cma", pid=sender.pid) as channel:
            ending(channel)
        assert_quiet(receiver)
    assert receiver.next_event() == Drained(LINK)


@pytest.mark.parametrize("ending", ["farewell", "close", "reset"])
def test_a_sender_whose_process_is_hidden_must_end_in_good_order(start, ending):
    receiver = start()
    with scripted_sender(receiver, "", namespace=1) as channel:
        if ending == "farewell":
            channel.send(Farewell())
            eventually(lambda: channel.socket.recv(1) == b"")
        elif ending == "reset":
            reset(channel)
    if ending == "reset":
        assert_quiet(receiver)
    else:
        assert receiver.next_event() == Drained(LINK)
