"""A Ray cluster whose hosts are network namespaces.

Ray asks cloud metadata addresses as it starts. So no test imports it, and every process that does runs in a
namespace with no route out, under the settings that turn those requests off.
"""

import importlib.util
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from splitserve.kernels.disk_cache import cache_folder

from .namespaces import Hosts
from .processes import START_S, Command


class RayHosts(Hosts):
    """The first host is the head. None runs Ray until it is told to `join`."""

    def __enter__(self):
        if importlib.util.find_spec("ray") is None:
            pytest.skip("needs the extra `ray`")
        super().__enter__()
        # Not pytest's folder, whose path leaves no room for the names of Ray's sockets.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        for name in self._names:
            self.callback(self.power_off, name)
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.head = f"{self.address(self._names[0])}:6379"
        self._environment = {
            "HOME": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ADDRESS": "",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "XDG_CACHE_HOME": str(cache_folder().parent),
        }
        return self

    def join(self, name, cpus, gpus=0):
        head = ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
        flags = head if name == self._names[0] else [f"--address={self.head}"]
        flags += [f"--node-ip-address={self.address(name)}", f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
        flags += [f"--object-store-memory={80 << 20}"]
        command = [*self.prefix(name), sys.executable, "-m", "ray.scripts.scripts", "start", *flags]
        with tempfile.TemporaryFile("w+") as log:  # Ray's daemons would hold a pipe open
            environment = os.environ | self._environment
            started = subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=START_S)
            log.seek(0)
            assert started.returncode == 0, log.read()

    def serve(self, model, *flags):
        usual = [f"--ray={self.head}", "--served-model-name=m", "--transport=zmq"]
        prefix = self.prefix(self._names[0])
        return Command("serve", model, *usual, *flags, env=self._environment, prefix=prefix)
