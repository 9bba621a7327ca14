"""`splitserve traffic`: show or set how new requests are split between revisions."""

from typing import Any
from urllib.parse import quote

from splitserve.client.connection import Connection, printable
from splitserve.client.credentials import Credentials
from splitserve.errors import SetupError


def split_traffic(url: str, words: list[str], credentials: Credentials | None = None) -> None:
    if words != ["auto"] and (odd := [word for word in words if "=" not in word]):
        raise SetupError(f"{odd[0]!r} is not NAME=WEIGHT. Give those, as in default=95 v2=5, or only auto.")
    connection = Connection(url, credentials, admin=bool(words))
    weights = quote(",".join(word.replace("=", ":", 1) for word in words), safe="", errors="replace")
    answer = connection.post(f"/cluster/traffic?weights={weights}") if words else connection.get("/cluster")
    try:
        lines = [_in_words(revision) for revision in answer["revisions"]]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise connection.unexpected() from None
    for line in lines or ["No node has joined."]:
        print(printable(line))


def _in_words(revision: dict[str, Any]) -> str:
    weight = "no weight" if revision["weight"] is None else f"weight {revision['weight']:g}"
    nodes = sum(revision["ready_nodes"].values())
    return (
        f"{revision['name']}: {revision['share'] * 100:.3g}% of new requests ({weight}, ready nodes {nodes})"
    )
