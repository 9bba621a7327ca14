"""What the operator sees: metrics, recent latency against the SLO, and the bottleneck."""
