"""The cluster as `GET /cluster` shows it."""

from dataclasses import asdict
from typing import Any

from coordinator.cluster import Cluster


def describe_cluster(cluster: Cluster) -> dict[str, Any]:
    nodes = [
        {
            "id": member.id,
            "role": member.info.role,
            "state": member.state,
            "pid": member.info.pid,
            **asdict(member.stats),
            "block_size": member.info.block_size,
        }
        for member in sorted(cluster.registry.members.values(), key=lambda m: (len(m.id), m.id))
        if member.stats is not None
    ]
    links = [
        {
            "from": link.source.id,
            "to": link.target.id,
            "transport": link.transport,
            "state": link.state,
            "gigabytes_per_s": link.gigabytes_per_s and round(link.gigabytes_per_s, 3),
            "medium": link.medium or None,
            "warning": link.failure if link.state == "down" else link.warning,
        }
        for link in cluster.links.by_id.values()
    ]
    dispatcher = cluster.dispatcher
    return {
        "nodes": nodes,
        "links": links,
        "requests": dispatcher.requests,
        "queued": len(dispatcher.queue),
        "failed_transfers": dispatcher.failed_transfers,
        "failovers": dispatcher.failovers,
        "moved": dispatcher.moved,
    }
