"""The CPU back end. `native/` is the Numba source; the rest compiles it, caches it and calls it."""
