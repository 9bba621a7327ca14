"""A cluster over several hosts, which are network namespaces."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from splitserve.errors import SetupError
from splitserve.kv_transfer.effects import Accepted
from splitserve.launch.listeners import Listeners
from splitserve.launch.options.server_options import ServerOptions
from splitserve.node.addresses import plan_network
from splitserve.node.spec import NodeOptions
from splitserve.protocol.channel import CoordinatorChannel, NodeChannel
from splitserve.protocol.cluster_key import read_key
from splitserve.protocol.messages import Envelope, Hello, OpenLink
from support.answers import answer_alone, join_chunks, random_prompt
from support.cluster.link_ends import End
from support.cluster.namespaces import Hosts
from support.cluster.processes import Command, fill_pools_with_nan
from support.waiting import eventually

SAMPLED = {"max_tokens": 300, "frequency_penalty": 0.5, "top_p": 0.95}


@pytest.fixture
def hosts():
    with Hosts("head", "prefill", "decode") as made:
        yield made


class Streams:
    """Sampled streams that have been admitted, and what each must say."""

    def __init__(self, client, alone, name):
        prompts = [random_prompt(70, f"{name} {index}") for index in range(3)]
        self._expected = [answer_alone(alone, prompt, **SAMPLED) for prompt in prompts]
        self._streams = [client.create(prompt, stream=True, **SAMPLED) for prompt in prompts]

    def assert_same(self):
        assert [join_chunks(stream) for stream in self._streams] == self._expected


@pytest.mark.parametrize("transport", ["zmq", "ucx"])
@pytest.mark.slow
def test_three_hosts_and_partitions_that_heal(hosts, tiny_model, alone, key_file, transport):
    key = f"--cluster-key-file={key_file}"
    flags = ["--served-model-name=m", "--device=cpu", "--threads=1", "--num-gpu-blocks-override=256"]
    flags += [f"--transport={transport}", "--min-nodes=2", "--node-timeout-s=4", "--control-host=0.0.0.0"]
    # Namespaces share a kernel, which hosts do not: UCX must not get around the network through it.
    env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
    with contextlib.ExitStack() as stack:
        head = stack.enter_context(
            Command("coordinator", tiny_model, key, *flags, prefix=hosts.prefix("head"))
        )
        join = f"--coordinator={hosts.address('head')}:8100"
        prefill, decode = [
            stack.enter_context(
                Command("node", f"--role={role}", join, key, env=env, prefix=hosts.prefix(role))
            )
            for role in ("prefill", "decode")
        ]
        stack.enter_context(hosts.inside("head"))
        client = head.wait_until_ready()
        client.wait_for_nodes(2, links=1)
        assert client.cluster()["links"][0]["transport"] == transport
        fill_pools_with_nan(client)

        def assert_kv_crosses(name):
            before = client.node("decode")
            Streams(client, alone, name).assert_same()
            after = client.node("decode")
            assert after["prompt_tokens_computed"] == before["prompt_tokens_computed"]
            assert after["kv_bytes_received"] > before["kv_bytes_received"]

        assert_kv_crosses("whole")

        live = Streams(client, alone, "live when the link breaks")
        hosts.separate("prefill", "decode")
        Streams(client, alone, "sent over the broken link").assert_same()
        live.assert_same()
        assert client.cluster()["failed_transfers"] > 0

        live = Streams(client, alone, "live when the host is cut off")
        hosts.cut_off("decode")
        lost = Streams(client, alone, "sent to the lost host")
        eventually(lambda: client.cluster()["failovers"])
        healing = Streams(client, alone, "live when it heals")
        hosts.heal()
        for streams in (live, lost, healing):
            streams.assert_same()

        client.wait_for_nodes(2, links=1)
        assert_kv_crosses("healed")
        client.wait_until_clean()
        assert client.node("decode")["pid"] == decode.process.pid
        assert f"--coordinator {hosts.address('head')}:8100 --cluster-key-file" in head.output
        assert Path(key_file).read_text().strip() not in head.output + prefill.output + decode.output


def test_a_node_gives_up_a_connection_to_a_host_that_vanished_and_finds_the_next_coordinator(hosts):
    key, address = b"0123456789abcdef", (hosts.address("head"), 8100)

    def coordinator():
        with hosts.inside("head"):
            return contextlib.closing(CoordinatorChannel(socket.create_server(address), key))

    def hears(channel):
        list(node.receive())
        node.send(Envelope(f"{node.process}.0", "", 0, Hello()))
        return list(channel.receive())

    def connected():
        rows = Path("/proc/thread-self/net/tcp").read_text().splitlines()[1:]
        return any(row.split()[3] == "01" for row in rows)

    with hosts.inside("decode"), contextlib.closing(NodeChannel(f"{address[0]}:8100", key)) as node:
        with coordinator() as first:
            eventually(lambda: hears(first))
            assert connected()
            hosts.cut_off("head")
        eventually(lambda: not connected())
        with coordinator() as second:
            hosts.heal()
            eventually(lambda: hears(second))


@pytest.mark.parametrize("kv_host", [None, "0.0.0.0"])
def test_a_node_advertises_the_address_that_routes_to_its_coordinator(hosts, key_file, kv_host):
    with hosts.inside("decode"):
        network = plan_network(
            NodeOptions(coordinator=f"{hosts.address('head')}:8100", kv_host=kv_host), read_key(key_file)
        )
    assert network.host == (kv_host or hosts.address("decode"))
    assert network.address(5000) == f"{hosts.address('decode')}:5000"


@pytest.mark.parametrize("transport", ["ucx", "zmq"])
def test_a_node_that_listens_on_the_ipv6_wildcard_is_reached_over_ipv4(
    hosts, key_file, monkeypatch, transport
):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this host has no IPv6")
    monkeypatch.setattr("splitserve.kv_transfer.transports.ucx.agent.has_rdma", lambda: False)

    def connect():
        with hosts.inside("decode"):
            network = plan_network(
                NodeOptions(coordinator=f"{hosts.address('head')}:8100", kv_host="::"), read_key(key_file)
            )
            with contextlib.closing(End(0, transport, network)) as end:
                end.execute(OpenLink(1, transport, end.addresses[transport]))
                assert isinstance(end.next_event(), Accepted)
                listeners = map(str.split, Path("/proc/thread-self/net/tcp").read_text().splitlines())
                on_loopback = [row for row in listeners if row[1].startswith("0100007F") and row[3] == "0A"]
                assert not on_loopback, "UCX listens on interfaces other than the link's"

    # UCX remembers the main thread's namespace, and would then refuse every later test's loopback peer.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(connect).result()


def test_addresses_that_other_hosts_could_not_use_are_refused(hosts, key_file):
    usual = NodeOptions(coordinator=f"{hosts.address('head')}:8100")
    with hosts.inside("decode"):
        for change, message in [
            ({"advertise": "localhost:9000"}, "--advertise localhost:9000 is loopback.* use 10.77.0.3"),
            ({"kv_host": "127.0.0.1"}, "--kv-host 127.0.0.1 is loopback, but the coordinator is on another"),
            ({"kv_host": hosts.address("prefill")}, "Cannot listen on 10.77.0.2.* Check --kv-host"),
            ({"coordinator": "10.78.0.1:8100"}, "no route to the coordinator"),
            ({"key_file": None}, "--coordinator 10.77.0.1:8100 is beyond loopback.* Add --cluster-key-file"),
            ({"coordinator": "127.0.0.1:1", "kv_host": "::", "key_file": None}, "--kv-host :: is beyond"),
        ]:
            key = read_key(change.pop("key_file", key_file))
            with pytest.raises(SetupError, match=message):
                plan_network(usual.model_copy(update=change), key)
        with pytest.raises(SetupError, match=r"--control-host 0\.0\.0\.0 is beyond loopback"):
            Listeners.bind(ServerOptions(control_host="0.0.0.0"), 0, None)
        with socket.create_server(("0.0.0.0", 0)) as listener, pytest.raises(SetupError, match="key"):
            CoordinatorChannel(listener)
        with pytest.raises(SetupError, match="key"):
            NodeChannel(usual.coordinator)


@pytest.mark.slow
def test_serve_takes_in_a_node_of_another_host_and_drains_its_own(hosts, tiny_model, alone, key_file):
    key, prompt = f"--cluster-key-file={key_file}", random_prompt(40, 0)
    flags = ["--served-model-name=m", "--device=cpu", "--num-gpu-blocks-override=64", "--transport=zmq"]
    flags += ["--mixed-nodes=1", "--control-host=0.0.0.0", "--control-port=8100"]
    join = f"--coordinator={hosts.address('head')}:8100"
    with (
        Command("serve", tiny_model, key, *flags, prefix=hosts.prefix("head")) as server,
        Command("node", "--role=prefill", "--threads=1", join, key, prefix=hosts.prefix("prefill")),
        hosts.inside("head"),
    ):
        client = server.wait_until_ready()
        client.wait_for_nodes(2, links=1)  # from the other host to serve's own node
        own = client.node("mixed")["id"]
        with Command("drain", own, prefix=hosts.prefix("head")) as drain:
            assert drain.process.wait(60) == 0
        server.wait_for("node-0 has drained, and is not restarted")
        assert len(server.process.children()) == 2
        assert client.answer(prompt) == answer_alone(alone, prompt)
