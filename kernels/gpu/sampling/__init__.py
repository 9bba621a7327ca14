"""Sampling on a GPU, as `kernels/sampling.py` defines it."""
