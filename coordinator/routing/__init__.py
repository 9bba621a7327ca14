"""Whether a request is taken, when it is placed, and where."""
