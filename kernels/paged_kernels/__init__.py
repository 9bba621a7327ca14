"""Kernels for paged inference behind one interface."""
