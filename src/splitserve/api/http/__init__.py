"""Connections and bodies, each with a bound on its time and its bytes."""
