"""Traffic to replay or simulate: recorded traces, and named workloads."""
