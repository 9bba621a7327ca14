"""Between any two nodes that have NIXL: one-sided writes over RDMA, NVLink, `process_vm_writev` or TCP.

A link is a TCP *side channel* for metadata and notices, and a NIXL agent of its own at each end. Nothing
cancels a write, but destroying an agent closes its path. `incoming.py` says when a link is drained.

UCX checks neither who writes nor where, so it needs a trusted network.
"""
