"""Measuring a server from outside. Nothing here imports torch."""
