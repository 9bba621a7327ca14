"""A short-lived child of the launcher: it tells this host's address in Ray, and what each host has free."""

import argparse
import json

import ray

from splitserve.launch.ray.connection import connect, live_hosts
from splitserve.process.launcher_link import launcher_link


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("address")
    parser.add_argument("--launcher-fd", type=int, required=True)
    given = parser.parse_args()
    with launcher_link(given.launcher_fd, "ray") as launcher:
        assert launcher
        connect(given.address)
        launcher.tell("ready", json.dumps([ray.util.get_node_ip_address(), live_hosts()]))


if __name__ == "__main__":
    main()
