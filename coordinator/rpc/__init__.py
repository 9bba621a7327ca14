"""The local socket by which the API reaches the coordinator. Only token ids cross it, never text."""
