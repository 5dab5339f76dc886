"""Hosts in network namespaces, on a bridge that is in one too. The machine's own network is not touched."""

import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from support.zygote import enter_network


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


class Network(ExitStack):
    """Host n has the address 10.99.0.n."""

    def __init__(self, hosts):
        super().__init__()
        self._hosts, self._name = hosts, f"stagewise-{secrets.token_hex(4)}"

    def __enter__(self):
        try:
            self._add("switch")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("this user may not create network namespaces")
        with ExitStack() as undo:
            undo.push(self)
            self.ip("switch", "link add br0 up type bridge")
            for host in self._hosts:
                self._add(host)
                self.ip(host, f"link add eth0 up type veth peer name port{host} netns {self._name}-switch")
                self.ip(host, f"addr add 10.99.0.{host}/24 dev eth0")
                self.ip(host, "link set lo up")
                self.plug(host)
            undo.pop_all()
        return self

    def _add(self, host):
        _ip(f"netns add {self._name}-{host}")
        self.callback(_ip, f"netns delete {self._name}-{host}")

    def ip(self, host, command):
        _ip(f"-n {self._name}-{host} {command}")

    def plug(self, host):
        self.ip("switch", f"link set port{host} up master br0")

    def unplug(self, host):
        """Behind the switch, so that packets just vanish."""
        self.ip("switch", f"link set port{host} nomaster")

    @contextmanager
    def on(self, host):
        home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        enter_network(f"/run/netns/{self._name}-{host}")
        try:
            yield
        finally:
            enter_network(f"/proc/self/fd/{home}")
            os.close(home)
