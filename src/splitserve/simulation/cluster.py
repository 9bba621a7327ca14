from splitserve.simulation.virtual.cluster import *  # noqa: F403  # TEMPORARY
