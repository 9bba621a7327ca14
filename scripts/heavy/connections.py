from support.stalled import stalled_bodies  # noqa: F401
