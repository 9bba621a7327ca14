"""Hosts as network namespaces on a bridge of their own, with no route to anywhere else."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess

import psutil
import pytest

_CLONE_NEWNET = 0x40000000


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def _enter(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


class Hosts(contextlib.ExitStack):
    """One namespace for each name, for the length of a `with` block. Skips the test if none can be made."""

    def __init__(self, *names):
        super().__init__()
        self._names = names
        self._tag = f"splitserve-{secrets.token_hex(4)}"

    def __enter__(self):
        if os.geteuid() != 0 or shutil.which("ip") is None:
            pytest.skip("network namespaces need root and iproute2's `ip`")
        with contextlib.ExitStack() as made:
            try:
                self._add("switch", made)
                self._run("switch", "link add hub up type bridge")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot make a network namespace with a bridge: {error.stderr.strip()}")
            for name in self._names:
                self._add(name, made)
                self._run("switch", f"link add to-{name} type veth peer eth0 netns {self._tag}-{name}")
                self._run("switch", f"link set to-{name} master hub up")
                self._run(name, f"address add {self.address(name)}/24 dev eth0")
                self._run(name, "link set eth0 up")
            self.push(made.pop_all())
        return self

    def address(self, name):
        return f"10.77.0.{self._names.index(name) + 1}"

    def prefix(self, name):
        """What runs a command on that host."""
        return ["ip", "netns", "exec", f"{self._tag}-{name}"]

    def processes(self, name):
        """Those that were started on that host, and their descendants."""
        found = []
        for pid in map(int, _ip("netns", "pids", f"{self._tag}-{name}").split()):
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return [process for process in found if process.pid != os.getpid()]  # which may be `inside`

    def power_off(self, name):
        """Its processes end, and nobody is told."""
        self.cut_off(name)
        while processes := self.processes(name):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    @contextlib.contextmanager
    def inside(self, name):
        """This thread is on that host, and so are the sockets and threads that it makes meanwhile."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self._tag}-{name}") as host:
            _enter(host)
            try:
                yield
            finally:
                _enter(home)

    def separate(self, *names):
        """These hosts lose each other, and keep the rest. Packets vanish: nobody is told."""
        for name in names:
            self._run("switch", f"link set to-{name} type bridge_slave isolated on")

    def cut_off(self, name):
        self._run("switch", f"link set to-{name} nomaster")

    def heal(self):
        for name in self._names:
            self._run("switch", f"link set to-{name} master hub")
            self._run("switch", f"link set to-{name} type bridge_slave isolated off")

    def _add(self, name, made):
        _ip("netns", "add", f"{self._tag}-{name}")
        made.callback(_ip, "netns", "delete", f"{self._tag}-{name}")
        self._run(name, "link set lo up")

    def _run(self, name, command):
        _ip("-netns", f"{self._tag}-{name}", *command.split())
