"""How a process of the cluster logs."""

import logging

_PACKAGES = ("coordinator", "kv_transfer", "paged_engine", "paged_kernels", "splitserve")


def log_to_stderr(process_name: str) -> None:
    name = process_name.replace("%", "%%")
    logging.basicConfig(format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
