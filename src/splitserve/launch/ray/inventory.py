"""Joining a Ray cluster as a driver, and reading its hosts."""

import logging
import os

import ray
from ray._private.state import available_resources_per_node  # Ray has no public call for it

from splitserve.errors import SetupError
from splitserve.launch.ray.address import check_reachable
from splitserve.launch.ray.plan import Host
from splitserve.process.launcher_link import LauncherLink


def connect(address: str) -> None:
    check_reachable(address)
    os.environ.setdefault("RAY_gcs_server_port_wait_time_s", "1")  # Ray's own name for its number of tries
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # for a wrong port, token or version, they share no narrower base
        raise SetupError(f"Cannot join Ray at {address}: {str(error).strip()}") from error


def live_hosts() -> list[Host]:
    free = available_resources_per_node()
    hosts = []
    for node in ray.nodes():
        if node["Alive"]:
            cpus, gpus = (int(free.get(node["NodeID"], {}).get(kind, 0)) for kind in ("CPU", "GPU"))
            has_gpus = bool(node["Resources"].get("GPU"))
            hosts.append(Host(node["NodeID"], node["NodeManagerAddress"], cpus, gpus, has_gpus))
    return sorted(hosts, key=lambda host: host.address)


def report_hosts(address: str, launcher: LauncherLink) -> None:
    connect(address)
    launcher.tell("ready", [ray.util.get_node_ip_address(), live_hosts()])
