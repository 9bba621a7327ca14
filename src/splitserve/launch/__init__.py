"""`splitserve serve`: starts the coordinator and the nodes, and keeps them running."""
