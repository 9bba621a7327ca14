"""`splitserve status`: the cluster's nodes and links."""

import json
from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from splitserve.client.connection import Connection, printable
from splitserve.client.credentials import Credentials

_COUNTERS = {"moved": "moved by drains", "failovers": "failed over", "failed_transfers": "failed in transfer"}


def show_status(url: str, as_json: bool, credentials: Credentials | None = None) -> None:
    connection = Connection(url, credentials)
    cluster = connection.get("/cluster")
    try:
        nodes, links = cluster["nodes"], cluster["links"]
        summary = f"{connection.url}: {cluster['requests']:,} requests, {cluster['queued']:,} queued"
        counts = [f"{cluster[name]:,} {words}" for name, words in _COUNTERS.items() if cluster.get(name)]
        warnings = [
            _text(f"Warning: {link['from']} to {link['to']}: {link['warning']}", "yellow")
            for link in links
            if link.get("warning")
        ]
        tables = [_nodes(nodes), _kv_cache(nodes)] if nodes else []
        tables += [_links(links)] if links else []
    except (AttributeError, LookupError, TypeError, ValueError):
        raise connection.unexpected() from None
    if as_json:
        print(json.dumps(cluster, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(summary if nodes else f"{summary}. No node has joined.")
    if counts:
        console.print(f"Sequences so far: {', '.join(counts)}")
    for table in tables:
        console.print()
        console.print(table)
    for warning in warnings:
        console.print(warning)


def _nodes(nodes: list[dict[str, Any]]) -> Table:
    """Two tables describe the nodes, so that each fits in 80 columns."""
    table = _table(
        "Nodes", ["Node", "Role", "State"], ["PID", "Running", "Waiting", "Prompt tokens", "Generated"]
    )
    for node in nodes:
        counts = (node[name] for name in ("running", "waiting", "prompt_tokens_computed", "tokens_generated"))
        table.add_row(
            _text(node["id"]),
            _text(node["role"]),
            _state(node["state"]),
            _text(node["pid"]),
            *(f"{count:,}" for count in counts),
        )
    return table


def _kv_cache(nodes: list[dict[str, Any]]) -> Table:
    table = _table(
        "KV cache", ["Node"], ["Blocks", "In use", "Cached", "Free", "Quarantined", "Sent", "Received"]
    )
    for node in nodes:
        blocks = (node["blocks"][name] for name in ("total", "in_use", "cached", "free", "quarantined"))
        table.add_row(
            _text(node["id"]),
            *(f"{count:,}" for count in blocks),
            filesize.decimal(node["kv_bytes_sent"]),
            filesize.decimal(node["kv_bytes_received"]),
        )
    return table


def _links(links: list[dict[str, Any]]) -> Table:
    table = _table("Links", ["From", "To", "Transport", "State"], ["GB/s"])
    for link in links:
        speed = link["gigabytes_per_s"]
        medium = f" ({link['medium']})" if link.get("medium") else ""
        table.add_row(
            _text(link["from"]),
            _text(link["to"]),
            _text(f"{link['transport']}{medium}"),
            _state(link["state"]),
            "-" if speed is None else f"{speed:.2f}",
        )
    return table


def _table(title: str, words: list[str], numbers: list[str]) -> Table:
    table = Table(
        title=title,
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0),
    )
    for heading in words + numbers:
        table.add_column(heading, justify="left" if heading in words else "right", overflow="fold")
    return table


def _text(value: object, style: str = "") -> Text:
    return Text("-" if value is None else printable(str(value)), style)


def _state(state: str) -> Text:
    return _text(state, "green" if state in ("ready", "up") else "yellow")
