"""What each node reserves, and which host it should go to."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from splitserve.errors import SetupError
from splitserve.launch.layout import roles_of
from splitserve.options import EngineOptions
from splitserve.protocol.messages import Role

_MOST_CPUS_FOR_A_GPU = 4


class Host(NamedTuple):
    id: str
    """Ray's."""
    address: str
    cpus: int
    gpus: int
    """Both count what nobody has reserved."""
    has_gpus: bool = False


class NodeBundle(NamedTuple):
    """What one node reserves, all on one host."""

    name: str
    role: Role
    cpus: int
    gpus: int

    @property
    def size(self) -> str:
        return _amount(self.cpus, self.gpus)


def plan_nodes(
    prefill: int | None, decode: int | None, mixed: int | None, engine: EngineOptions, hosts: list[Host]
) -> list[NodeBundle]:
    """Every rank gets as many CPUs as any other, so that a node fits wherever one of its width did."""
    on_gpus = _on_gpus(engine, hosts)

    def bundles(roles: list[Role], cpus_a_rank: int) -> list[NodeBundle]:
        widths = [(role, engine.ranks_of(role)) for role in roles]
        return [
            NodeBundle(f"node-{index}", role, engine.threads or cpus_a_rank * ranks, ranks * on_gpus)
            for index, (role, ranks) in enumerate(widths)
        ]

    def fit(nodes: list[NodeBundle]) -> bool:
        return len(spread(nodes, hosts)) == len(nodes)

    if prefill is None and decode is None and mixed is None:
        roles = roles_of(1, 1, 0)
        alike = engine.ranks_of("prefill") == engine.ranks_of("decode") == engine.ranks_of("mixed")
        if alike and not fit(bundles(roles, 1)):
            roles = roles_of(0, 0, 1)
    else:
        roles = roles_of(prefill or 0, decode or 0, mixed or 0)
    least = bundles(roles, 1)
    places = spread(least, hosts)
    if left_out := [bundle for bundle in least if bundle not in places]:
        raise SetupError(
            f"Ray has room for {len(places)} of {len(least)} nodes: {left_out[0].name} needs "
            f"{left_out[0].size} on one host. {describe_room(hosts)} Add hosts, or ask for fewer or smaller "
            "nodes."
        )
    ranks = Counter(host for bundle, host in places.items() for _ in range(engine.ranks_of(bundle.role)))
    most = min(host.cpus // count for host, count in ranks.items())
    most = min(most, _MOST_CPUS_FOR_A_GPU) if on_gpus else most
    return next(filter(fit, (bundles(roles, cpus) for cpus in range(most, 1, -1))), least)


def spread(
    bundles: Sequence[NodeBundle], hosts: Sequence[Host], placed: Sequence[tuple[Role, str]] = ()
) -> dict[NodeBundle, Host]:
    """Each goes where there are fewest nodes, and then fewest of its role. One with no room is left out.

    `placed` has the role and the host's id of each node that already has its place.
    """
    cpus, gpus = {host: host.cpus for host in hosts}, {host: host.gpus for host in hosts}
    nodes, peers = Counter(host for _, host in placed), Counter(placed)
    places = {}
    for bundle in sorted(bundles, key=lambda bundle: (-bundle.gpus, -bundle.cpus)):
        if roomy := [host for host in hosts if cpus[host] >= bundle.cpus and gpus[host] >= bundle.gpus]:
            host = places[bundle] = min(
                roomy, key=lambda h: (nodes[h.id], peers[bundle.role, h.id], -cpus[h])
            )
            cpus[host] -= bundle.cpus
            gpus[host] -= bundle.gpus
            nodes[host.id] += 1
            peers[bundle.role, host.id] += 1
    return places


def describe_room(hosts: Sequence[Host]) -> str:
    roomiest = sorted(hosts, key=lambda host: (-host.gpus, -host.cpus))[:4]
    shown = "; ".join(f"{_amount(host.cpus, host.gpus)} on {host.address}" for host in roomiest)
    others = len(hosts) - len(roomiest)
    return f"Free: {shown or 'nothing'}{f'; no more on {others} others' if others else ''}."


def _on_gpus(engine: EngineOptions, hosts: list[Host]) -> bool:
    if engine.device.startswith("cuda:"):
        raise SetupError(f"--device {engine.device} cannot go with --ray, which picks the cards. Give cuda.")
    if engine.device == "auto":
        return engine.kernels != "cpu" and any(host.has_gpus for host in hosts)
    return engine.device == "cuda"


def _amount(cpus: int, gpus: int) -> str:
    text = f"{cpus} CPU{'s' * (cpus != 1)}"
    return f"{gpus} GPU{'s' * (gpus != 1)} and {text}" if gpus else text
