"""The `Backend` across a local socket, so that the API can run in processes that outlive the coordinator."""
