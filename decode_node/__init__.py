"""The policy of a node that writes tokens."""
