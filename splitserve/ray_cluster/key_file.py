"""A key that a process's children can read as a file, and that is on no disk."""

import os


def file_in_memory(key: bytes) -> str:
    """Its path. Only this user can open it, and it ends with this process, however that ends."""
    descriptor = os.memfd_create("splitserve-key")
    os.fchmod(descriptor, 0o600)
    os.write(descriptor, key)
    return f"/proc/{os.getpid()}/fd/{descriptor}"
