"""The search for the cheapest deployment that meets an SLO."""
