"""Admission, placement, handoff and failover, behind the HTTP API."""
