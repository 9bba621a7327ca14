"""`serve --ray` on a real Ray cluster of several hosts."""

import contextlib
import itertools
import secrets

import psutil
import pytest

from support.answers import answer_alone, join_chunks, random_prompt
from support.cluster.processes import START_S
from support.cluster.ray_hosts import RayHosts
from support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SMALL = "--num-gpu-blocks-override=256"


@pytest.fixture
def hosts():
    with RayHosts("head", "second", "spare") as made:
        made.join("head", cpus=1)
        made.join("second", cpus=1)
        with made.inside("head"):
            yield made


def running(hosts, name, *words):
    """That host's processes whose command line has any of the words."""
    found = []
    for process in hosts.processes(name):
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(word in " ".join(process.cmdline()) for word in words):
                found.append(process)
    return found


def node_on(hosts, name):
    (process,) = running(hosts, name, "-m splitserve.launch node-")
    return process


def wait_until_nothing_is_left(hosts, *names):
    eventually(lambda: not any(running(hosts, name, "-m splitserve", "NodeActor") for name in names), START_S)


def test_a_request_crosses_two_hosts_and_survives_losing_one(hosts, tiny_model, alone, tmp_path):
    key = secrets.token_hex(32)
    (tmp_path / "key").write_text(key)
    with hosts.serve(tiny_model, SMALL, f"--cluster-key-file={tmp_path / 'key'}") as server:
        client = server.wait_until_ready()
        assert client.node("prefill")["pid"] == node_on(hosts, "head").pid
        decode = node_on(hosts, "second")
        assert client.node("decode")["pid"] == decode.pid

        def assert_kv_crosses(seed):
            prompt = random_prompt(70, seed)
            assert client.answer(prompt) == answer_alone(alone, prompt)
            assert client.node("decode")["kv_bytes_received"] > 0
            assert client.node("decode")["prompt_tokens_computed"] == 0

        assert_kv_crosses("whole")
        assert key not in str([decode.cmdline(), decode.environ(), server.output])
        assert str(tmp_path / "key") not in str(decode.cmdline()), "only the head has that file"
        assert not any(
            key.encode() in file.read_bytes() for file in hosts.folder.rglob("*") if file.is_file()
        )

        prompt = random_prompt(70, "lost")
        expected = answer_alone(alone, prompt, max_tokens=900)
        stream = client.create(prompt, stream=True, max_tokens=900)
        begun = list(itertools.islice(stream, 3))
        decode.suspend()  # at once, since the tiny model is quicker than pulling a plug
        hosts.power_off("second")
        assert join_chunks([*begun, *stream]) == expected
        assert client.cluster()["failovers"] == 1

        server.wait_for(r"Ray lost node-1 on 10\.77\.0\.2")
        server.wait_for("Ray has no room for node-1, which needs 1 CPU on one host")
        hosts.join("spare", cpus=1)
        client.wait_for_nodes(2, links=1)
        assert client.node("decode")["id"] == "node-1"
        assert client.node("decode")["pid"] == node_on(hosts, "spare").pid
        assert_kv_crosses("replaced")

        server.process.terminate()
        assert server.process.wait(START_S) == 0
        wait_until_nothing_is_left(hosts, "head", "spare")


def test_a_frozen_node_is_restarted_and_a_drained_one_is_not(hosts, tiny_model, alone):
    with hosts.serve(tiny_model, SMALL, "--node-timeout-s=4") as server:
        client = server.wait_until_ready()
        frozen = node_on(hosts, "second")
        frozen.suspend()
        server.wait_for(r"node-1 on 10\.77\.0\.2: it was killed for being silent")
        client.wait_for_nodes(2, links=1)
        assert client.node("decode")["pid"] == node_on(hosts, "second").pid != frozen.pid

        client.post("/cluster/nodes/node-1/drain")
        server.wait_for("node-1 has drained, and is not restarted")
        wait_until_nothing_is_left(hosts, "second")

        first = node_on(hosts, "head")
        (driver,) = running(hosts, "head", "Ray driver")
        driver.kill()
        eventually(lambda: [n for n in client.cluster()["nodes"] if n["pid"] != first.pid], START_S)
        client.wait_for_nodes(1, links=0)
        assert server.output.count("node-1 (decode) starts") == 1
        prompt = random_prompt(40, 0)
        assert client.answer(prompt) == answer_alone(alone, prompt)

        server.process.kill()
        wait_until_nothing_is_left(hosts, "head", "second")


def test_what_cannot_start_ends_serve_with_its_cause(hosts, tiny_model):
    for flags, message in [
        (["--mixed-nodes=3"], "Ray has room for 2 of 3 nodes: node-2 needs 1 CPU on one host"),
        (["--device=cuda"], "needs 1 GPU and 1 CPU on one host"),
        ([f"--ray={hosts.address('spare')}:6379"], r"Cannot reach Ray at 10\.77\.0\.3:6379"),
        (["--control-host=127.0.0.1"], "is loopback, which Ray's other hosts cannot reach"),
        (["--kv-cache-memory-bytes=100000G"], r"node-\d on 10\.77\.0\.\d: Too little memory"),
    ]:
        with hosts.serve(tiny_model, *flags) as server:
            server.wait_for(f"Error: .*{message}")
            assert server.process.wait(START_S) == 1
    wait_until_nothing_is_left(hosts, "head", "second")
