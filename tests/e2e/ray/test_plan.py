"""What `serve --ray` decides and refuses before it needs Ray."""

import sys

import pytest

from splitserve.errors import SetupError
from splitserve.launch.local_server import free_port
from splitserve.launch.options.server_options import ServerOptions
from splitserve.launch.ray.address import check_installed, check_reachable, head_address
from splitserve.launch.ray.devices import device_for
from splitserve.launch.ray.nodes import reachable_by
from splitserve.launch.ray.plan import Host, NodeBundle, plan_nodes, spread
from splitserve.node.probes import answering, bind_probes
from splitserve.options import EngineOptions

DEFAULT = None, None, None


def hosts(*cpus, gpus=0):
    return [Host(f"h{n}", f"10.0.0.{n}", count, gpus, bool(gpus)) for n, count in enumerate(cpus, 1)]


@pytest.mark.parametrize(
    ("counts", "options", "room", "planned"),
    [
        (DEFAULT, {}, hosts(8, 8), [("prefill", 8, 0), ("decode", 8, 0)]),
        (DEFAULT, {}, hosts(0, 8), [("prefill", 4, 0), ("decode", 4, 0)]),
        (DEFAULT, {}, hosts(1), [("mixed", 1, 0)]),
        (DEFAULT, {"threads": 3}, hosts(8, 8), [("prefill", 3, 0), ("decode", 3, 0)]),
        ((0, 0, 3), {}, hosts(6, 8), [("mixed", 4, 0)] * 3),
        (DEFAULT, {}, hosts(64, gpus=2), [("prefill", 4, 1), ("decode", 4, 1)]),
        (DEFAULT, {}, hosts(64, gpus=1), [("mixed", 4, 1)]),
        (DEFAULT, {"device": "cpu"}, hosts(2, gpus=2), [("prefill", 1, 0), ("decode", 1, 0)]),
        (
            DEFAULT,
            {"decode_tensor_parallel_size": 4},
            hosts(8, 8, gpus=4),
            [("prefill", 2, 1), ("decode", 8, 4)],
        ),
    ],
)
def test_what_each_node_reserves(counts, options, room, planned):
    assert [need[1:] for need in plan_nodes(*counts, EngineOptions(**options), room)] == planned


@pytest.mark.parametrize(
    ("counts", "options", "room", "message"),
    [
        ((2, 1, 0), {}, hosts(1, 1), r"room for 2 of 3 nodes: node-2 needs 1 CPU .* 1 CPU on 10\.0\.0\.1;"),
        (DEFAULT, {"tensor_parallel_size": 4}, hosts(8, 8, gpus=2), "needs 4 GPUs and 4 CPUs on one host"),
        (DEFAULT, {}, [Host("h", "10.0.0.1", 8, 0, has_gpus=True)], "needs 1 GPU"),
        (DEFAULT, {"threads": 9}, hosts(*[8] * 6), "needs 9 CPUs.* no more on 2 others"),
        (DEFAULT, {"device": "cuda:1"}, hosts(8, gpus=2), "--device cuda:1 cannot go with --ray"),
        ((1, 0, 0), {}, hosts(8), "No node would do decode"),
    ],
)
def test_what_has_no_room_is_refused(counts, options, room, message):
    with pytest.raises(SetupError, match=message):
        plan_nodes(*counts, EngineOptions(**options), room)


def test_losing_a_host_leaves_every_role():
    needs = plan_nodes(2, 2, 0, EngineOptions(threads=1), hosts(64, 2))
    assert len({(need.role, host) for need, host in spread(needs, hosts(64, 2)).items()}) == 4


def test_a_replacement_goes_to_the_emptiest_host_with_room():
    need, placed = NodeBundle("node-3", "decode", 2, 0), [("decode", "h1"), ("prefill", "h2")]
    assert spread([need], hosts(8, 2, 1), placed)[need].id == "h2"
    assert spread([need], hosts(8, 2, 2), placed)[need].id == "h3"
    assert spread([need], hosts(1, 1), placed) == {}


@pytest.mark.parametrize(
    ("granted", "environment", "expected"),
    [
        ([], {}, ("cpu", {})),
        (["3", "2"], {}, ("cuda:2", {})),
        (["6"], {"CUDA_VISIBLE_DEVICES": "4,6"}, ("cuda:1", {})),
        (["0", "2"], {}, ("cuda:0", {"CUDA_VISIBLE_DEVICES": "0,2"})),
        (["1", "3"], {"HIP_VISIBLE_DEVICES": "1,2,3"}, ("cuda:0", {"HIP_VISIBLE_DEVICES": "1,3"})),
    ],
)
def test_a_card_keeps_its_number_where_it_can(granted, environment, expected):
    assert device_for(granted, environment) == expected


def test_other_hosts_get_an_address_and_a_key():
    server, key = reachable_by(hosts(1, 1), "10.0.0.1", ServerOptions(), None)
    assert (server.control_host, server.host) == ("10.0.0.1", "127.0.0.1")
    assert len(key) == 64
    assert server.cluster_key_file is None, "no file holds it"
    given = ServerOptions(control_host="127.0.0.1", cluster_key_file="mine")
    assert reachable_by(hosts(1), "10.0.0.1", given, b"mine") == (given, b"mine")
    with pytest.raises(SetupError, match=r"is loopback.* Leave it out to use 10\.0\.0\.1"):
        reachable_by(hosts(1, 1), "10.0.0.1", given, b"mine")


@pytest.mark.parametrize("address", ["", "local", "10.0.0.1", "ray://10.0.0.1:10001", "h:99999"])
def test_an_address_must_name_a_running_cluster(address, monkeypatch):
    with pytest.raises(SetupError, match=r"--ray .* is neither auto nor HOST:PORT"):
        head_address(address)
    monkeypatch.setenv("RAY_ADDRESS", address or "local")
    with pytest.raises(SetupError, match="RAY_ADDRESS="):
        head_address("auto")


def test_a_missing_ray_is_named_at_once(monkeypatch):
    with pytest.raises(SetupError, match=r"Cannot reach Ray at 127\.0\.0\.1:\d+: Connection refused"):
        check_reachable(f"127.0.0.1:{free_port()}")
    web_server = bind_probes(None, 0)
    with answering(web_server, {}), pytest.raises(SetupError, match="does not answer as Ray's head"):
        check_reachable(f"127.0.0.1:{web_server.getsockname()[1]}")
    monkeypatch.setattr("psutil.process_iter", lambda fields: [])
    with pytest.raises(SetupError, match="Run `ray start --head` here first"):
        check_reachable("auto")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SetupError, match=r"ray is not installed. Run `pip install '\.\[ray\]'`"):
        check_installed()
