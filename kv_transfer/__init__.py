"""How messages and KV blocks travel between processes."""
