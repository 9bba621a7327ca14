"""The commands that change a running cluster: `splitserve drain`, `role` and `traffic`."""

import time
from typing import Any
from urllib.parse import quote

from splitserve.client.connection import Connection
from splitserve.client.credentials import Credentials
from splitserve.client.terminal import printable
from splitserve.errors import SetupError

_POLL_S = 0.1


def drain_node(
    url: str, node_id: str, *, force: bool, wait: bool, credentials: Credentials | None = None
) -> None:
    """Have a node pass its sequences on and exit."""
    connection = Connection(url, credentials, admin=True)
    path = f"/cluster/nodes/{_escaped(node_id)}/drain?force={str(force).lower()}"
    with connection.parsing():
        before = connection.get("/cluster")
        pid = int(connection.post(path)["pid"])
        print(f"{printable(node_id)} (pid {pid}) is draining.", flush=True)
        if wait:
            started = time.monotonic()
            after = _wait_until_gone(connection, node_id, pid)
            print(f"It left the cluster after {time.monotonic() - started:.1f} s. {_outcome(before, after)}")


def set_role(url: str, node_id: str, role: str, credentials: Credentials | None = None) -> None:
    """Pin a node to a role, or with auto hand the choice back."""
    connection = Connection(url, credentials, admin=True)
    node = connection.post(f"/cluster/nodes/{_escaped(node_id)}/role?role={_escaped(role)}")
    with connection.parsing():
        held = "pinned there" if node["role_pinned"] else "not pinned"
        print(printable(f"{node['id']} is a {node['role']} node, and is {held}."))


def split_traffic(url: str, words: list[str], credentials: Credentials | None = None) -> None:
    """Show or set how new requests are split between revisions."""
    if words != ["auto"] and (odd := [word for word in words if "=" not in word]):
        raise SetupError(f"{odd[0]!r} is not NAME=WEIGHT. Give those, as in default=95 v2=5, or only auto.")
    connection = Connection(url, credentials, admin=bool(words))
    weights = _escaped(",".join(word.replace("=", ":", 1) for word in words))
    answer = connection.post(f"/cluster/traffic?weights={weights}") if words else connection.get("/cluster")
    with connection.parsing():
        lines = [_traffic_of(revision) for revision in answer["revisions"]]
    print(printable("\n".join(lines) or "No node has joined."))


def _escaped(text: str) -> str:
    return quote(text, safe="", errors="replace")


def _wait_until_gone(connection: Connection, node_id: str, pid: int) -> Any:
    """Another process may take the id as soon as this one has left."""
    while True:
        cluster = connection.get("/cluster")
        states = [node["state"] for node in cluster["nodes"] if (node["id"], node["pid"]) == (node_id, pid)]
        if not states:
            return cluster
        if states != ["draining"]:
            raise SetupError(f"{printable(node_id)} has joined again instead of leaving. Drain it once more.")
        time.sleep(_POLL_S)


def _outcome(before: dict[str, Any], after: dict[str, Any]) -> str:
    moved, *lost = (max(after[name] - before[name], 0) for name in ("moved", "failovers", "failed_transfers"))
    recomputed = sum(lost)
    ready = sum(node["state"] == "ready" for node in after["nodes"])
    return f"Sequences moved with their KV: {moved:,}. Computed again: {recomputed:,}. Nodes ready: {ready}."


def _traffic_of(revision: dict[str, Any]) -> str:
    weight = "no weight" if revision["weight"] is None else f"weight {revision['weight']:g}"
    nodes = sum(revision["ready_nodes"].values())
    return (
        f"{revision['name']}: {revision['share'] * 100:.3g}% of new requests ({weight}, ready nodes {nodes})"
    )
