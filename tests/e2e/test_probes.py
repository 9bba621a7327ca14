"""A node's start-up, readiness and liveness probes."""

import contextlib
import socket

import pytest

from splitserve.errors import SetupError
from splitserve.launch.local_server import free_port
from splitserve.node.health import LIVE, READY, STARTUP, Health
from splitserve.node.probes import MOST_CLIENTS, answering, bind_probes
from splitserve.protocol.messages import Envelope, Welcome
from support.answers import random_prompt, request
from support.cluster.forked import forked_node
from support.cluster.processes import START_S
from support.cluster.threaded_cluster import Hold, ThreadedCoordinator, ThreadedNode
from support.waiting import eventually


def ask(port, path, method="GET"):
    response = request(method, f"http://127.0.0.1:{port}{path}")
    return response.status, response.body.decode()


def passing(port):
    try:
        return {path for path in (STARTUP, READY, LIVE) if ask(port, path)[0] == 200}
    except ConnectionError:
        return None


@contextlib.contextmanager
def probed(probes):
    listener = bind_probes(None, 0)
    assert listener.getsockname()[0] == "127.0.0.1"
    with answering(listener, probes):
        yield listener.getsockname()[1]


@pytest.fixture
def port():
    with probed({"/good": lambda: None, "/bad": lambda: "a reason"}) as number:
        yield number


@pytest.mark.parametrize(
    ("method", "path", "answer"),
    [
        ("GET", "/good", (200, "ok\n")),
        ("GET", "/good?verbose", (200, "ok\n")),
        ("HEAD", "/bad", (503, "")),
        ("GET", "/bad", (503, "a reason\n")),
        ("GET", "/", (404, "the probes are /good, /bad\n")),
        ("POST", "/good", (405, "a probe is a GET\n")),
    ],
)
def test_answers(port, method, path, answer):
    assert ask(port, path, method) == answer


@pytest.mark.parametrize("data", [b"\xff\0\r\n\r\n", b"GET /good\n\n", b"GET /good HTTP/1.1\r\n".ljust(8192)])
def test_what_is_not_a_short_request_is_refused(port, data):
    with socket.create_connection(("127.0.0.1", port), 30) as client:
        client.sendall(data)
        assert client.recv(100).startswith(b"HTTP/1.1 400")


def test_slow_clients_hold_up_nobody_and_the_oldest_make_room(port):
    with contextlib.ExitStack() as stack:
        slow = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))
            for _ in range(MOST_CLIENTS + 5)
        ]
        slow[-1].sendall(b"GET /go")
        assert ask(port, "/good")[0] == 200
        assert slow[0].recv(100) == b""
        slow[-1].sendall(b"od HTTP/1.0\r\n\r\n")
        assert slow[-1].recv(100).startswith(b"HTTP/1.1 200")


def test_flags_that_cannot_work_are_refused(port):
    assert bind_probes(None, None) is None
    with pytest.raises(SetupError, match="--probe-host needs --probe-port"):
        bind_probes("127.0.0.1", None)
    with pytest.raises(SetupError, match=r"already in use\. Check --probe-port"):
        bind_probes(None, port)
    with pytest.raises(SetupError, match=r"Cannot listen on 192\.0\.2\.1.* Check --probe-host"):
        bind_probes("192.0.2.1", port)


def test_loading_takes_any_time_and_a_step_as_long_as_the_coordinator_allows():
    now = 0.0
    health = Health(lambda: now)
    now += 1000
    assert health.why_not_live() is None
    health.on_turn()
    health.on_message(Envelope("coordinator", "node", 1, Welcome("node-0", 60.0)))
    now += 59
    assert health.why_not_live() is None
    now += 2
    assert health.why_not_live() == health.why_not_ready() == "its step loop has stood still for 61 s"


def test_a_wedged_step_fails_liveness_and_a_drain_only_readiness(tiny_model):
    now = 0.0
    with (
        ThreadedCoordinator(tiny_model) as coordinator,
        ThreadedNode(coordinator, tiny_model, "mixed") as node,
    ):
        node.loop.health = Health(lambda: now)
        step = node.engine.run = Hold(node.engine.run)
        with probed(node.loop.health.probes) as port:
            eventually(lambda: coordinator.coordinator.ready and passing(port) == {STARTUP, READY, LIVE})
            with step:
                stream = coordinator.client.send_and_keep_open(random_prompt(8, 0), max_tokens=900)
                assert step.reached.wait(30)
                now += 61
                assert passing(port) == {STARTUP}
            with stream, step:
                step.let_go()
                eventually(lambda: passing(port) == {STARTUP, READY, LIVE})
                step.shut()
                node.loop.drain()
                assert passing(port) == {STARTUP, LIVE}
                assert ask(port, READY) == (503, "it is draining\n")


@pytest.mark.slow
def test_a_process_answers_before_it_loads_and_stays_live_without_its_coordinator(tiny_model):
    port = free_port()
    listener = socket.create_server(("127.0.0.1", 0))
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    with forked_node(address, tiny_model, "mixed", f"--probe-port={port}"):
        assert eventually(lambda: passing(port), START_S) == {LIVE}
        with ThreadedCoordinator(tiny_model, listener=listener, node_timeout_s=1):
            eventually(lambda: passing(port) == {STARTUP, READY, LIVE}, START_S)
        eventually(lambda: ask(port, READY) == (503, "it is not a member of a cluster\n"))
        assert passing(port) == {STARTUP, LIVE}
