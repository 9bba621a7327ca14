"""The ways that KV blocks cross between nodes, one file each."""
