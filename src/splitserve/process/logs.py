"""How a process of the cluster logs."""

import logging


def log_to_stderr(process_name: str) -> None:
    name = process_name.replace("%", "%%")
    logging.basicConfig(format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("splitserve").setLevel(logging.INFO)
