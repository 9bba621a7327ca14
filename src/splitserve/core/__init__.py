"""Sequences, blocks and the step scheduler. Pure: no tensors, sockets, threads or clocks."""
