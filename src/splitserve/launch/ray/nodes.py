"""The launcher's side: it plans the nodes, and starts the driver that places them."""

import json
import secrets
import select
from dataclasses import dataclass

from splitserve.errors import SetupError
from splitserve.launch.child import Child
from splitserve.launch.key_file import file_in_memory, key_flag
from splitserve.launch.ray.address import check_installed, check_reachable, head_address
from splitserve.launch.ray.plan import Host, Need, plan_nodes
from splitserve.launch.settings.server_options import ServerOptions
from splitserve.options import EngineOptions
from splitserve.protocol.network import is_loopback

_SURVEY_S = 45.0


@dataclass(frozen=True)
class RayNodes:
    address: str
    needs: list[Need]
    node_timeout_s: float
    remark: str | None

    @property
    def count(self) -> int:
        return len(self.needs)

    def start(self, control_address: str, key_file: int, children: list[Child]) -> None:
        arguments = [self.address, f"--coordinator={control_address}", key_flag(key_file)]
        arguments += [f"--node-timeout-s={self.node_timeout_s}", f"--nodes={json.dumps(self.needs)}"]
        children.append(Child("the Ray driver", arguments, (key_file,), "splitserve.launch.ray.driver"))


def nodes_on_ray(
    given_address: str,
    counts: tuple[int | None, int | None, int | None],
    server: ServerOptions,
    engine: EngineOptions,
    node_timeout_s: float,
) -> tuple[RayNodes, ServerOptions]:
    """The nodes, and the server's options with the address and the key that other hosts need."""
    address = head_address(given_address)
    check_installed()
    check_reachable(address)
    own_address, hosts = _inventory(address)
    needs = plan_nodes(*counts, engine, hosts)
    sizes = dict.fromkeys((need.role, need.size) for need in needs)
    roles = [need.role for need in needs]
    remark = "asking Ray for nodes: " + "; ".join(f"{roles.count(r)} {r}, with {size}" for r, size in sizes)
    if server.cluster_key_file is None:
        remark += ". Their key was made for this run: to add nodes by hand, give --cluster-key-file."
    return RayNodes(address, needs, node_timeout_s, remark), reachable_by(hosts, own_address, server)


def reachable_by(hosts: list[Host], own_address: str, server: ServerOptions) -> ServerOptions:
    if "control_host" not in server.model_fields_set:
        server = server.model_copy(update={"control_host": own_address})
    elif any(host.address != own_address for host in hosts) and _is_loopback(server.control_host):
        raise SetupError(
            f"--control-host {server.control_host} is loopback, which Ray's other hosts cannot reach. "
            f"Leave it out to use {own_address}."
        )
    if server.cluster_key_file is None:
        key_file = file_in_memory(secrets.token_hex(32).encode())
        server = server.model_copy(update={"cluster_key_file": key_file})
    return server


def _is_loopback(host: str) -> bool:
    try:
        return is_loopback(host)
    except OSError:
        return False  # binding it gives the error


def _inventory(address: str) -> tuple[str, list[Host]]:
    """In a child, because Ray takes over signals and ends a process that has lost its head."""
    child = Child("Ray's inventory", [address], module="splitserve.launch.ray.inventory")
    try:
        while select.select([child.link], [], [], _SURVEY_S)[0]:
            if (news := child.read_news()) is None:
                raise SetupError(f"Cannot join Ray at {address}: the process that tried {child.reap()}.")
            for kind, detail in news:
                if kind == "error":
                    raise SetupError(detail)
                own_address, hosts = json.loads(detail)
                return own_address, [Host(*host) for host in hosts]
        raise SetupError(
            f"Ray at {address} did not answer in {_SURVEY_S:g} s. Check it with `ray status`, and that this "
            "host has joined it with `ray start`."
        )
    finally:
        child.process.kill()
        child.process.wait()
        child.link.close()
