"""The nodes that are bought for failures, beyond those that the SLO needs."""

from dataclasses import replace

from splitserve.simulation.deployment import Deployment


def with_spares(deployment: Deployment, asked: int | None) -> Deployment:
    """Any `asked` nodes of each cluster may then fail. None means one, but none on a single CPU host."""
    spares = int(not deployment.shares_a_host) if asked is None else asked
    groups = deployment.groups
    if not spares:
        return deployment
    if deployment.shares_a_host:  # a spare is another host, and each then runs one node
        hosts = groups[0]._replace(role="mixed", nodes=1 + spares)
        return Deployment((hosts,), "adaptive", clusters=deployment.clusters)
    if len(groups) == 1 or deployment.placement == "adaptive":
        fewest = min(groups, key=lambda group: group.nodes)
        return deployment.with_counts([group.nodes + spares * (group is fewest) for group in groups])
    reader, writer = groups
    if reader.device is not writer.device:  # neither card would do the other's work
        return deployment.with_counts([group.nodes + spares for group in groups])
    wider = max(groups, key=lambda group: group.tensor_parallel_size)
    return replace(deployment, groups=(reader, wider._replace(role="mixed", nodes=spares), writer))
