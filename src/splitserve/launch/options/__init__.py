"""A server's flags, and the keys and certificates that they name."""
