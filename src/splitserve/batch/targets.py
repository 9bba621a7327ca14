"""The server that a batch runs on: one that is started for it, or one that is running."""

import contextlib

from splitserve.batch.local_server import local_server
from splitserve.batch.runner import Target
from splitserve.client.connection import Connection, RefusedError, printable
from splitserve.client.credentials import Credentials
from splitserve.coordinator.settings import ClusterOptions
from splitserve.errors import SetupError
from splitserve.options import EngineOptions

_SEQUENCES_A_NODE = EngineOptions().max_num_seqs
_MOST_BY_DEFAULT = 4096


def started_target(flags: list[str], decoders: int, cluster: ClusterOptions, engine: EngineOptions) -> Target:
    """`flags` are those of `serve`, and `decoders` the nodes of them that write tokens."""
    concurrency = min(_filling(decoders * engine.max_num_seqs), cluster.max_queued_requests)
    return Target(engine.model, concurrency, local_server([*flags, "--", engine.model]))


def running_target(url: str, credentials: Credentials, model: str | None) -> Target:
    connection = Connection(url, credentials)
    listing = connection.get("/v1/models")
    try:
        card = listing["data"][0]
        root = str(card.get("root") or card["id"])
        names = [each.get("id") for each in listing["data"]]
    except (AttributeError, LookupError, TypeError):
        raise connection.unexpected() from None
    if model not in (None, root, *names):
        raise SetupError(f"{connection.url} serves {printable(root)}, not --model {model}.")
    concurrency = _filling(_decoders(connection) * _SEQUENCES_A_NODE)
    return Target(root, concurrency, contextlib.nullcontext(connection))


def _filling(places: int) -> int:
    """A quarter more than can decode, so that prompts are read while others write."""
    return min(places + places // 4 + 1, _MOST_BY_DEFAULT)


def _decoders(connection: Connection) -> int:
    try:
        return sum(node["role"] != "prefill" for node in connection.get("/cluster")["nodes"]) or 1
    except (RefusedError, LookupError, TypeError):  # a gateway may pass on /v1 alone
        return 1
