"""The code that serves, on a virtual clock, with a cost model in place of the kernels."""
