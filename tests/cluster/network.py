"""Hosts, each a network namespace, on a bridge that leads nowhere else. It needs root, on Linux."""

import contextlib
import ctypes
import os
import signal
import subprocess

SUBNET = "10.77.0"
SERVICE = f"{SUBNET}.100"  # where workers connect. Each host has its own idea of where that leads
_HUB = f"{SUBNET}.254"


def _run(command):
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "can't enter the network namespace")


class Host:
    def __init__(self, name, address):
        self.name, self.address = name, address

    @contextlib.contextmanager
    def entered(self):
        """This thread is on the host, and the threads and processes that it starts stay there."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as there:
            _enter(there)
            try:
                yield
            finally:
                _enter(home)

    def run(self, command):
        _run(f"ip netns exec {self.name} {command}")

    def route(self, servers):
        """As a proxy does, send new connections to these hosts in turn. Old ones stay put."""
        rules = ["*nat"]
        for n, server in enumerate(servers):
            turn = f"-m statistic --mode nth --every {len(servers) - n} --packet 0"
            rules.append(f"-A OUTPUT -d {SERVICE} {turn} -j DNAT --to-destination {server.address}")
        command = ["ip", "netns", "exec", self.name, "iptables-restore"]
        subprocess.run(command, input="\n".join([*rules, "COMMIT\n"]), text=True, check=True)

    def remove(self):
        # Such as a state transfer that a killed server had under way.
        for pid in _run(f"ip netns pids {self.name}").split():
            if int(pid) != os.getpid():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        _run(f"ip netns delete {self.name}")


class Network(contextlib.ExitStack):
    """In its block, the caller is on the host that has the bridge, and can reach every other."""

    def __enter__(self):
        self._count = 0
        with contextlib.ExitStack() as stack:
            stack.push(super().__exit__)
            self._hub = self._namespace("hub", _HUB)
            self._hub.run("ip link add hub type bridge")
            self._hub.run(f"ip address add {_HUB}/24 dev hub")
            self._hub.run("ip link set hub up")
            self.enter_context(self._hub.entered())
            stack.pop_all()
        return self

    def add_host(self):
        self._count += 1
        host, port = self._namespace(self._count, f"{SUBNET}.{self._count}"), f"port{self._count}"
        self._hub.run(f"ip link add {port} type veth peer name eth0 netns {host.name}")
        self._hub.run(f"ip link set {port} master hub up")
        host.run(f"ip address add {host.address}/24 dev eth0")
        host.run("ip link set eth0 up")
        return host

    def _namespace(self, name, address):
        host = Host(f"looper-{os.getpid()}-{name}", address)
        _run(f"ip netns add {host.name}")
        self.callback(host.remove)
        host.run("ip link set lo up")
        return host


@contextlib.contextmanager
def partition(*sides):
    """Silently drop all that passes between hosts of different sides."""
    rules = [
        (host, ",".join(far.address for other in sides if other is not side for far in other))
        for side in sides
        for host in side
    ]
    for host, sources in rules:
        host.run(f"iptables -A INPUT -s {sources} -j DROP")
    try:
        yield
    finally:
        for host, sources in rules:
            host.run(f"iptables -D INPUT -s {sources} -j DROP")
