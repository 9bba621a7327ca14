"""Guided decoding on a node: which tokens each sequence's grammar allows next."""
