"""A disaggregated LLM server."""
