"""The server that a batch runs on: one that is started for it, or one that is running."""

import contextlib
import re
import secrets
import subprocess
from collections.abc import Iterator

from splitserve.batch.runner import Target
from splitserve.client.connection import Connection, RefusedError
from splitserve.client.credentials import Credentials
from splitserve.client.terminal import printable
from splitserve.errors import SetupError
from splitserve.launch.child import Child
from splitserve.launch.ready_message import ANNOUNCED_URL
from splitserve.launch.specs import ServeSpec
from splitserve.options import EngineOptions

_SEQUENCES_A_NODE = EngineOptions().max_num_seqs
_MOST_BY_DEFAULT = 4096
_STOP_S = 15.0


@contextlib.contextmanager
def private_server(spec: ServeSpec) -> Iterator[Connection]:
    """On a free port, with a key that keeps this machine's other users out. It shares our log."""
    key = secrets.token_hex(16)
    server = spec.server.model_copy(update={"port": 0, "api_key": (key,)})
    child = Child(spec.model_copy(update={"server": server}), stdout=subprocess.DEVNULL)
    try:
        yield Connection(re.findall(ANNOUNCED_URL, child.wait_until_ready())[0], Credentials(api_key=key))
    finally:
        child.interrupt()
        child.close(_STOP_S)


def started_target(spec: ServeSpec) -> Target:
    _, decode, mixed = spec.counts
    places = ((decode or 0) + (mixed or 0) or 1) * spec.engine.max_num_seqs
    concurrency = min(_filling(places), spec.cluster.max_queued_requests)
    return Target(spec.engine.model, concurrency, private_server(spec))


def running_target(url: str, credentials: Credentials, model: str | None) -> Target:
    connection = Connection(url, credentials)
    listing = connection.get("/v1/models")
    with connection.parsing():
        card = listing["data"][0]
        root = str(card.get("root") or card["id"])
        names = [each.get("id") for each in listing["data"]]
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
