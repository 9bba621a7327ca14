"""`splitserve serve --ray`: nodes on the hosts of a Ray cluster.

`nodes` runs in the launcher, which never imports Ray. Its children do: one for the `inventory`, and then the
`driver`. That has one `actor` for each node, whose `node_supervisor` runs the node's process. Ray carries
neither tokens nor KV.
"""
