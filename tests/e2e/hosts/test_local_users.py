"""With no key given, a host's other users are kept out, and the cluster's own user notices nothing."""

import contextlib
import os
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from splitserve.coordinator.options import ClusterOptions
from splitserve.errors import SetupError
from splitserve.kv_transfer.data_plane import DataPlane
from splitserve.kv_transfer.effects import Closed
from splitserve.kv_transfer.host_pool import HostPool
from splitserve.protocol.channel import CoordinatorChannel
from splitserve.protocol.messages import OpenLink
from splitserve.protocol.network import Network
from splitserve.protocol.user_key import user_key, user_key_file
from splitserve.protocol.zmq_sockets import HANDSHAKE_FAILED, Monitor
from support.answers import random_prompt
from support.cluster.forked import forked_node
from support.cluster.link_ends import End
from support.cluster.threaded_cluster import ThreadedCoordinator
from support.waiting import eventually


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / "home"


def first_handshake_with(address):
    """Of a process that has no key."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        with contextlib.closing(Monitor(peer, HANDSHAKE_FAILED | zmq.EVENT_HANDSHAKE_SUCCEEDED)) as monitor:
            peer.connect(f"tcp://{address}")
            return eventually(lambda: list(monitor.events()))[0]


def test_the_control_port_admits_nobody_without_a_key():
    with contextlib.closing(CoordinatorChannel(socket.create_server(("127.0.0.1", 0)))) as channel:
        assert first_handshake_with(channel.address) & HANDSHAKE_FAILED


def test_the_kv_port_admits_nobody_without_a_key():
    with contextlib.closing(HostPool(2, 64)) as pool, contextlib.closing(DataPlane(pool, Network())) as data:
        assert first_handshake_with(data.addresses["zmq"]) & HANDSHAKE_FAILED


@pytest.mark.parametrize("transport", ["zmq", "ucx"])
def test_no_kv_crosses_between_two_users(monkeypatch, tmp_path, transport):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    with contextlib.closing(End(0, transport, network=Network().keyed())) as ours:
        monkeypatch.setenv("HOME", str(tmp_path / "another"))
        with contextlib.closing(End(0, transport, network=Network().keyed())) as theirs:
            for sender, receiver in ((ours, theirs), (theirs, ours)):
                sender.execute(OpenLink(1, transport, receiver.addresses[transport]))
                assert isinstance(sender.next_event(), Closed)
                assert receiver.events() == []


def test_shm_sends_nothing_to_a_name_that_another_user_has_taken(monkeypatch):
    name, user = f"splitserve-test-{os.getpid()}", os.geteuid()
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as taken,
        contextlib.closing(End(0, "shm")) as end,
    ):
        taken.bind(f"\0{name}")
        taken.listen()
        monkeypatch.setattr("os.geteuid", lambda: user + 1)
        end.execute(OpenLink(1, "shm", name))
        assert "belongs to another user" in end.next_event().reason


def test_processes_that_start_at_once_get_one_private_key(home):
    with ThreadPoolExecutor(8) as pool:
        (key,) = set(pool.map(lambda _: user_key(), range(8)))
    (path,) = (home / ".local/state/splitserve").iterdir()
    assert path.read_bytes().strip() == key
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]


@pytest.mark.parametrize("unusable", ["/proc/nowhere", "/dev/null"])
def test_a_user_with_no_home_to_write_in_has_a_key_too(monkeypatch, tmp_path, unusable):
    monkeypatch.setenv("HOME", unusable)
    assert user_key() == user_key()
    assert user_key_file().parent == tmp_path
    monkeypatch.setattr("tempfile.tempdir", "/proc")
    with pytest.raises(SetupError, match=r"Cannot make this user's cluster key.*XDG_STATE_HOME"):
        user_key()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.chmod(0o640), "its mode, 640, lets other users in"),
        (lambda path: path.write_text("short"), "cut short"),
        (lambda path: path.symlink_to(path.rename(path.with_name("other"))), "it is a link"),
        (lambda path: path.unlink() or os.mkfifo(path, 0o600), "not a file of this user's"),
    ],
    ids=["readable", "short", "link", "pipe"],
)
def test_a_key_that_others_could_know_is_refused(spoil, message):
    spoil(path := user_key_file())
    with pytest.raises(SetupError, match=f"{path}: .*{message}"):
        user_key()


def test_a_key_that_another_user_put_there_is_refused(monkeypatch):
    user = os.geteuid()
    monkeypatch.setattr("os.geteuid", lambda: user + 1)
    with pytest.raises(SetupError, match="not a file of this user's"):
        user_key()


class AsIfPublic(Network):
    is_loopback = False


@pytest.mark.parametrize(
    ("flags", "opened"), [({}, False), ({"trusted_network": True}, True), ({"transport": "ucx"}, True)]
)
def test_a_node_opens_ucxs_ports_only_if_the_operator_asks(monkeypatch, flags, opened):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    offered = ClusterOptions(**flags).offered_transport
    with contextlib.closing(End(0, offered, network=AsIfPublic(key=b"0123456789abcdef"))) as end:
        assert set(end.addresses) == {"shm", "zmq", *["ucx"] * opened}


@pytest.mark.slow
def test_a_stranger_at_the_ranks_ports_is_sent_nothing_and_harms_nothing(tiny_model):
    prompt = random_prompt(40, 0)
    with (
        ThreadedCoordinator(tiny_model) as hub,
        forked_node(hub.address, tiny_model, "mixed", "-tp", 2, "--no-enable-prefix-caching") as node,
        contextlib.ExitStack() as links,
    ):
        hub.client.wait_for_nodes(1, links=0)
        before, strangers = hub.client.answer(prompt), []
        ranks = [node.process, *node.process.children()]
        ports = [c.laddr for rank in ranks for c in rank.net_connections() if c.status == "LISTEN"]
        assert [port.ip for port in ports] == ["127.0.0.1"] * 4  # zmq's and Gloo's, for each rank
        for port in ports:
            for data in (b"", bytes(8), b"GET / HTTP/1.1\r\n\r\n"):
                with socket.create_connection(port) as gone:
                    gone.sendall(data)
                strangers.append(links.enter_context(socket.create_connection(port)))
                strangers[-1].sendall(data)
        assert hub.client.answer(prompt) == before
        assert hub.client.cluster()["failovers"] == 0
        for stranger in strangers:
            with contextlib.suppress(BlockingIOError, ConnectionResetError):
                assert len(stranger.recv(1 << 16, socket.MSG_DONTWAIT)) <= 64  # ZeroMQ's greeting
