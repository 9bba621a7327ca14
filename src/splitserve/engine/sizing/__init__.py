"""What an engine measures as it starts: the room for its KV pool, and the cost of its steps."""
