"""An initiator and a target with VRAM, as processes, containers or hosts.

They load the fake driver from FAKE_CUDA_DIR, by default build/fake_cuda. Where that has none they
load the machine's, and share its first GPU.
"""

import contextlib
import functools
import itertools
import json
import os
import select
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
from network_hosts import ENVIRONMENT, TIMEOUT_S, why_unavailable

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[2] / "build"
FAKE_CUDA = Path(os.environ.get("FAKE_CUDA_DIR", BUILD / "fake_cuda")).absolute()
PYTHONS = {"kvferry": sys.executable, "nixl": BUILD / "nixl/bin/python"}
KIB, MIB = 1 << 10, 1 << 20

# What the target does not share with the initiator.
DEPLOYMENTS = {
    "same": set(),
    "net": {"net"},
    "pid": {"pid"},
    "both": {"net", "pid"},
    "hosts": {"net", "pid", "host"},
}

_seeds = itertools.count(1)


def _search_path(name, *first):
    """Absolute, since entering a mount namespace changes the working directory."""
    folders = [*first, *filter(None, os.environ.get(name, "").split(":"))]
    return {name: ":".join(map(os.path.abspath, folders))} if folders else {}


AGENT_ENVIRONMENT = {
    **ENVIRONMENT,
    **_search_path("LD_LIBRARY_PATH", FAKE_CUDA),
    **_search_path("PYTHONPATH"),
    "KVFERRY_CPUS": "2",
}
LOOPBACK = {"UCX_NET_DEVICES": "lo", "KVFERRY_TCP_INTERFACES": "lo"}


@functools.cache
def driver_is_fake():
    command = [sys.executable, HERE / "route_driver.py"]
    probe = subprocess.run(command, env=AGENT_ENVIRONMENT, capture_output=True, text=True)
    assert not probe.returncode, f"run `make build/fake_cuda/libcuda.so.1`\n{probe.stderr}"
    return probe.stdout.strip() == "fake"


def eventually(condition):
    give_up = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


class AgentError(Exception):
    """An exception in an agent's process."""

    def __init__(self, kind, text):
        super().__init__(f"{kind}: {text}")
        self.kind = kind


class Agent:
    """A process of route_agent.py, with the methods of its class there."""

    def __init__(self, stack, command, environment):
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, text=True
        )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def __getattr__(self, method):
        def call(*arguments):
            self.send(method, *arguments)
            return self.receive()

        return call

    def send(self, *method_and_arguments):
        print(json.dumps(method_and_arguments), file=self._process.stdin, flush=True)

    def receive(self):
        assert select.select([self._process.stdout], [], [], 2 * TIMEOUT_S)[0], "the agent hangs"
        line = self._process.stdout.readline()
        assert line, "the agent has died"
        answer = json.loads(line)
        if "error" in answer:
            raise AgentError(*answer["error"])
        return answer["result"]

    def kill(self):
        os.kill(self.pid(), signal.SIGKILL)
        self._process.wait()


class Pair:
    def __init__(self, initiator, target):
        self.initiator, self.target = initiator, target

    def on_both(self, *method_and_arguments):
        self.initiator.send(*method_and_arguments)
        self.target.send(*method_and_arguments)
        return self.initiator.receive(), self.target.receive()

    def introduce(self):
        self.initiator.meet(*self.target.describe())

    def deregister(self):
        """At the target, which tries again after BUSY."""

        def succeeds():
            try:
                self.target.deregister()
            except AgentError as error:
                if error.kind != "BusyError":
                    raise
                return False
            return True

        eventually(succeeds)

    def move(self, operation, block):
        """Moves the whole buffer and checks it. Returns the route and its reason, and on the fake
        driver how far each counter rose on the two sides together."""
        source, destination = self.initiator, self.target
        if operation == "READ":
            source, destination = destination, source
        sent, overwritten = next(_seeds), next(_seeds)
        source.fill(sent)
        destination.fill(overwritten)
        before = self.on_both("counters")
        outcome = self.initiator.move(operation, block)
        after = self.on_both("counters")
        assert destination.received(sent, overwritten, block), outcome
        assert source.holds(sent), outcome
        for name in before[0]:
            outcome[name] = sum(side[name] for side in after) - sum(side[name] for side in before)
        if before[0]:
            outcome["through_host"] = max(outcome["bytes_to_host"], outcome["bytes_from_host"])
        return outcome

    def why_legacy_handles_fail(self):
        """Asks the driver itself, with no library between. None if they work."""
        seed = next(_seeds)
        self.target.fill(seed)
        try:
            assert self.initiator.finds_behind(self.target.legacy_handle(), seed)
        except AgentError as error:
            if error.kind != "CudaError":
                raise
            return str(error)
        return None


class Site:
    """Two network namespaces with a cable between them. Where those cannot be made, as without
    `ip`, agents keep to loopback, and tests that need the cable are skipped."""

    def __init__(self, network, folder):
        self.folder = folder
        self.near = self.far = None
        self.why_no_cable = why_unavailable()
        if not self.why_no_cable:
            self.near, self.far = network.add_host(), network.add_host()
            self.cable = network.connect(self.near, "10.0.1.1/24", self.far, "10.0.1.2/24")
        elif subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            pytest.skip(f"cannot make namespaces: {self.why_no_cable}")
        (folder / "proc").mkdir()
        (folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
        if driver_is_fake():
            self._add_imex_channel()

    def _add_imex_channel(self):
        """NIXL's UCX looks for one before it sends a fabric handle to another PID namespace."""
        channels = self.folder / "dev/nvidia-caps-imex-channels"
        channels.mkdir(parents=True)
        (channels / "channel0").touch()
        (self.folder / "machine-dev").mkdir()
        for name in "null", "zero", "random", "urandom", "shm":
            (self.folder / "dev" / name).symlink_to(self.folder / "machine-dev" / name)

    def _start(self, stack, library, name, separate, settings):
        gpu = int(name == "target" and driver_is_fake())
        host = self.far if "net" in separate else self.near
        environment = AGENT_ENVIRONMENT | settings
        environment["FAKE_CUDA_PROC"] = str(self.folder / "proc")
        environment["FAKE_CUDA_HOST"] = str(int("host" in separate))
        if library == "nixl":
            environment["UCX_MEMTYPE_CACHE"] = "n"  # the cache needs libcudart
        if host:
            separate = separate - {"net"}
        else:
            environment |= LOOPBACK
        command = ["unshare", "--mount", "sh", HERE / "container.sh", self.folder]
        command += [",".join(separate), PYTHONS[library], HERE / "route_agent.py"]
        command += [library, name, str(gpu)]
        return Agent(stack, host.inside(*command) if host else command, environment)

    @contextlib.contextmanager
    def processes(
        self, deployment, memory, nbytes=4 * MIB, *, library="kvferry", target=None, settings=None
    ):
        """Each has a buffer, and no agent yet. `settings` adds to the environment of both, and
        `target` to the target's."""
        cluster = {"FAKE_CUDA_FABRIC": str(int("fabric" in memory))} | (settings or {})
        with contextlib.ExitStack() as stack:
            separate = DEPLOYMENTS[deployment]
            pair = Pair(
                self._start(stack, library, "initiator", set(), cluster),
                self._start(stack, library, "target", separate, cluster | (target or {})),
            )
            try:
                pair.on_both("allocate", memory, nbytes)
            except AgentError as error:
                if "fabric" in memory and not driver_is_fake():
                    pytest.skip(f"this driver makes no fabric memory: {error}")
                raise
            yield pair

    @contextlib.contextmanager
    def pair(self, deployment, *arguments, **options):
        """As `processes()`, with the buffers registered and the target known to the initiator."""
        if "net" in DEPLOYMENTS[deployment] and self.why_no_cable:
            pytest.skip(f"cannot join network namespaces: {self.why_no_cable}")
        with self.processes(deployment, *arguments, **options) as pair:
            pair.on_both("start")
            pair.introduce()
            yield pair

    def bytes_on_cable(self):
        ends = zip((self.near, self.far), self.cable, strict=True)
        return sum(host.sent(interface)["bytes"] for host, interface in ends)

    @contextlib.contextmanager
    def cable_cut(self):
        """The target's TCP gives up on its peer within seconds, not Linux's quarter of an hour."""
        impatient = self.far.inside("sh", "-c", "echo 3 >/proc/sys/net/ipv4/tcp_retries2")
        subprocess.run(impatient, check=True)
        self.near.ip(f"link set {self.cable[0]} down")
        try:
            yield
        finally:
            self.near.ip(f"link set {self.cable[0]} up")
            for host, interface in zip((self.near, self.far), self.cable, strict=True):
                host.await_carrier(interface)
                host.ip(f"neighbour flush dev {interface}")
