from splitserve.simulation.virtual.node import NodeSpec as NodeSpec  # TEMPORARY
