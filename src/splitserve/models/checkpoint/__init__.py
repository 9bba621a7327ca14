"""A model's files: fetched, checked and read."""
