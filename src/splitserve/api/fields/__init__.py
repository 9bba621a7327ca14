"""Request fields and headers that several dialects share."""
