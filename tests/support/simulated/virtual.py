"""Clusters on a virtual clock, with the speed of one CPU core for each node."""

import random

from splitserve.coordinator.options import ClusterOptions
from splitserve.simulation.virtual.cluster import Arrival, VirtualCluster
from splitserve.simulation.virtual.node import NodeSpec

from .loads import LIMITS, ONE_CORE, arrivals


def virtual(*roles, slo=LIMITS, node=None, **options):
    usual = {"costs": {1: ONE_CORE}, "blocks": 2048, "block_bytes": 368_640, "gigabytes_per_s": 5.0}
    specs = [NodeSpec(role, **usual | (node or {})) for role in roles]
    return VirtualCluster(specs, ClusterOptions(**slo | options))


def fresh(prompt=200, output=20, at_s=0.0, **settings):
    return Arrival.of(at_s, random.choices(range(3, 256), k=prompt), output, **settings)


def poisson(mix, nodes, seconds):
    """As many nodes' worth of requests."""
    return arrivals([mix], nodes, seconds)


def computed(world):
    return [node.scheduler.prompt_tokens_computed for node in world.nodes.values()]


def members(world):
    return sorted(world.cluster.registry.ready(), key=lambda member: member.id)
