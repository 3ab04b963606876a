"""Network namespaces that stand in for hosts. They are joined only to each other."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

TIMEOUT_S = 120
AGENT = Path(__file__).resolve().with_name("network_agent.py")
KINDS = ["--net", "--mount"]
UNSHARE = ["unshare", *KINDS] + (["--user", "--map-root-user"] if os.geteuid() else [])
# UCX looks for interfaces in /sys, which shows the namespace that mounted it.
BOOT = "mount -t sysfs sysfs /sys && ip link set lo up"
ENTER_USER = ["--user", "--preserve-credentials"] if os.geteuid() else []
ENVIRONMENT = {
    **{k: v for k, v in os.environ.items() if not k.startswith(("UCX_", "KVFERRY_", "NIXL_"))},
    "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin",
    "OPENBLAS_NUM_THREADS": "1",
}


def why_unavailable():
    probe = [*UNSHARE, "sh", "-c", f"{BOOT} && ip link add name near type veth peer name far"]
    try:
        result = subprocess.run(probe, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        return str(error)
    return result.stderr.strip() if result.returncode else None


def why_no_xdp():
    is_root = os.geteuid() == 0 and "4294967295" in Path("/proc/self/uid_map").read_text()
    return "" if is_root else "XDP needs root, outside any user namespace"


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.first_host = None
        self.cables = 0

    def start(self, command, **options):
        """Starts a process that ends with its input, and returns it with its first line."""
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, **options)
        self.enter_context(process)
        self.callback(process.kill)
        line = process.stdout.readline()
        assert line, f"{command} ended at once"
        return process, line

    @contextlib.contextmanager
    def scope(self):
        """Ends the processes that were started meanwhile."""
        earlier = self.pop_all()
        try:
            yield
        finally:
            self.close()
            self.enter_context(earlier)

    def add_host(self):
        # All share one user namespace, or a cable could not be handed from one to another.
        unshare = self.first_host.inside("unshare", *KINDS) if self.first_host else UNSHARE
        command = [*unshare, "sh", "-c", f"{BOOT} && echo ready && exec cat"]
        process, _ = self.start(command, env=ENVIRONMENT)
        host = Host(self, process.pid)
        self.first_host = self.first_host or host
        return host

    def connect(self, near, near_address, far, far_address=None):
        """Lays a cable, and returns its interfaces' names."""
        self.cables += 1
        names = f"near{self.cables}", f"far{self.cables}"
        near.ip(f"link add name {names[0]} type veth peer name {names[1]} netns {far.pid}")
        for host, name, address in (near, names[0], near_address), (far, names[1], far_address):
            if address:
                host.ip(f"address add {address} dev {name}" + (" nodad" if ":" in address else ""))
            host.ip(f"link set {name} up")
        for host, name in zip((near, far), names, strict=True):
            host.await_carrier(name)
        return names


class Host:
    def __init__(self, network, pid):
        self.network = network
        self.pid = pid

    def inside(self, *command):
        return ["nsenter", f"--target={self.pid}", *KINDS, *ENTER_USER, *command]

    def attempt(self, *command, **variables):
        """Runs a command to its end, which may be a failure."""
        return subprocess.run(
            self.inside(*command),
            env=ENVIRONMENT | variables,
            input="",
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            check=False,
        )

    def run(self, *command, **variables):
        result = self.attempt(*command, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def ip(self, arguments):
        return self.run("ip", *arguments.split())

    def await_carrier(self, interface):
        """The kernel reports it up to a second late, and UCX passes over a link without one."""
        deadline = time.monotonic() + TIMEOUT_S
        while " state UP " not in self.ip(f"link show {interface}"):
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def add_dead_end(self, address):
        """Adds an interface that is up, and swallows whatever is sent through it."""
        self.network.connect(self, address, self)

    def sent(self, interface):
        (link,) = json.loads(self.ip(f"-json -statistics link show {interface}"))
        return link["stats64"]["tx"]

    def sockets(self):
        """Each that listens, as its address with any %interface, its port, and tcp or udp."""
        text = subprocess.check_output(self.inside("ss", "-Hlntu"), env=ENVIRONMENT, text=True)
        for protocol, _, _, _, local, _ in map(str.split, text.splitlines()):
            address, port = local.rsplit(":", 1)
            yield address.replace("[", "").replace("]", ""), int(port), protocol

    def listening(self):
        return sorted({(address, protocol) for address, _, protocol in self.sockets()})

    def refusal(self, backends, **variables):
        """What a target that cannot start prints."""
        result = self.attempt(sys.executable, AGENT, json.dumps(backends), **variables)
        assert result.returncode == 1, (backends, variables)
        return result.stderr.splitlines()[-1]

    def serve(self, backends, **variables):
        """Starts a target, and returns what an initiator needs to know of it."""
        command = self.inside(sys.executable, AGENT, json.dumps(backends))
        return self.network.start(command, env=ENVIRONMENT | variables)[1]

    def move(self, rendezvous, backends, **variables):
        """Writes to the target and reads it back. Returns the route or the error, and the log."""
        result = self.attempt(sys.executable, AGENT, json.dumps(backends), rendezvous, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout.splitlines()[-1]) | {"log": result.stderr}
