"""The cluster as `GET /cluster` shows it."""

from dataclasses import asdict
from typing import Any

from coordinator.cluster import Cluster
from coordinator.forecast import Outlook
from coordinator.registry import Member


def describe_cluster(cluster: Cluster) -> dict[str, Any]:
    members = sorted(cluster.registry.members.values(), key=lambda m: (len(m.id), m.id))
    nodes = [_describe_node(member, cluster.now) for member in members if member.costs]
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
    dispatcher, options, ready = cluster.dispatcher, cluster.options, cluster.registry.ready()
    limits = {
        name: getattr(options, f"slo_{name}") for name in ("ttft_ms", "tpot_ms", "itl_ms", "percentile")
    }
    return {
        "nodes": nodes,
        "links": links,
        "requests": dispatcher.requests,
        "queued": len(cluster.waiting.queue),
        "queued_background": len(cluster.waiting.background),
        "failed_transfers": dispatcher.failed_transfers,
        "failovers": dispatcher.failovers,
        "resumed": cluster.resumed,
        "moved": dispatcher.moved,
        "history_fetches": dispatcher.history_fetches,
        "role_switches": cluster.roles.switches,
        "placement": "adaptive" if options.adaptive else "split",
        "slo": limits if options.slo else None,
        "demand": {role: round(count, 3) for role, count in cluster.demand.nodes(ready).items()},
        "nodes_wanted": cluster.demand.nodes_wanted(ready),
    }


def _describe_node(member: Member, now: float) -> dict[str, Any]:
    assert member.stats is not None
    outlook = Outlook(member, now)
    return {
        "id": member.id,
        "role": member.role,
        "role_pinned": member.pinned,
        "state": member.state,
        "pid": member.info.pid,
        **asdict(member.stats),
        "block_size": member.info.block_size,
        "threads": member.threads,
        "tensor_parallel_size": member.info.sharding.tensor,
        "pipeline_parallel_size": member.info.sharding.pipeline,
        "max_num_seqs": member.info.max_num_seqs,
        "block_bytes": member.info.block_bytes,
        "kernels": member.info.revision.get("kernels"),
        "cost_model": asdict(member.cost),
        "own_threads": member.info.threads,
        "spare": member.spare,
        "backlog_s": round(outlook.reading_ends_s(0, member.load.pace_s), 3),
        "decode_step_s": round(outlook.decode_s(max(member.load.decoding, 1)), 5),
    }
