"""`splitserve drain`: have a node pass its sequences on and exit."""

import time
from typing import Any
from urllib.parse import quote

from splitserve.client.connection import Connection, printable
from splitserve.client.credentials import Credentials
from splitserve.errors import SetupError

_POLL_S = 0.1


def drain_node(
    url: str, node_id: str, *, force: bool, wait: bool, credentials: Credentials | None = None
) -> None:
    connection = Connection(url, credentials, admin=True)
    path = f"/cluster/nodes/{quote(node_id, safe='', errors='replace')}/drain?force={str(force).lower()}"
    try:
        before = connection.get("/cluster")
        pid = int(connection.post(path)["pid"])
        print(f"{printable(node_id)} (pid {pid}) is draining.", flush=True)
        if wait:
            started = time.monotonic()
            after = _wait_until_gone(connection, node_id, pid)
            print(f"It left the cluster after {time.monotonic() - started:.1f} s. {_outcome(before, after)}")
    except (LookupError, TypeError, ValueError):
        raise connection.unexpected() from None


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
