"""The processes of a node that has several ranks. The node process itself is rank 0, and leads."""
