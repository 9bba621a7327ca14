"""A key that a process's children can read as a file, and that is on no disk."""

import os


def key_in_memory(key: bytes) -> int:
    """A descriptor. Only this user can open the file, and it ends with its last holder, however that ends."""
    descriptor = os.memfd_create("splitserve-key")
    os.fchmod(descriptor, 0o600)
    os.write(descriptor, key)
    return descriptor


def key_flag(descriptor: int) -> str:
    """For a child that inherits it."""
    return f"--cluster-key-file=/proc/self/fd/{descriptor}"


def file_in_memory(key: bytes) -> str:
    """A path that holds for as long as this process lives."""
    return f"/proc/{os.getpid()}/fd/{key_in_memory(key)}"
