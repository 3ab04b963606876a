"""Two leaves and their spines, made of network namespaces that are joined only to each other.

    a1..aN -- la ==[ s1..s4 ]== lb -- b1..bN      aI is 10.1.I.2 and bI is 10.2.I.2, on eth0

Or two hosts that only cables join.

The namespaces are named in a private /run, so they end with the last process inside them.
"""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.runner.process import DEFAULT_LAUNCH, BenchError

SPINES = ("s1", "s2", "s3", "s4")
LEAVES = ("la", "lb")
NEAR, FAR = "near", "far"
SPINE_MBIT = 250
HOST_MBIT = 1000
MTU = 9000
SWITCH_QUEUE_BYTES = 128 << 10
# A NIC holds its own host back instead of dropping its packets.
HOST_QUEUE_BYTES = 64 << 20
BURST_BYTES = 32 << 10
TIMEOUT_S = 60

_UNSHARE_USER = ["--user", "--map-root-user"] if os.geteuid() else []
_ENTER_USER = ["--user", "--preserve-credentials"] if os.geteuid() else []
_HOLD = "mount -t tmpfs run /run && mount -t tmpfs shm /dev/shm && echo ready && exec cat"


@dataclass(frozen=True)
class Queue:
    """What one port has sent and dropped."""

    bytes: int
    packets: int
    drops: int


def _set(node: str, **settings: int | str) -> str:
    writes = (f"echo {value} >/proc/sys/net/ipv4/{name}" for name, value in settings.items())
    return f"ip netns exec {node} sh -ec '{'; '.join(writes)}'"


def _ip(node: str, *commands: str) -> str:
    return "\n".join([f"ip -n {node} -batch - <<END", *commands, "END"])


def _shape(node: str, port: str, mbit: int, queue_bytes: int = SWITCH_QUEUE_BYTES) -> str:
    bucket = f"tbf rate {mbit}mbit burst {BURST_BYTES} limit {queue_bytes}"
    return f"tc -n {node} qdisc replace dev {port} root {bucket}"


def _node(name: str) -> Iterator[str]:
    yield f"ip netns add {name}"
    yield f"ip -n {name} link set lo up"
    yield _set(name, **{f"conf/{scope}/rp_filter": 0 for scope in ("all", "default")})


def _cable(near: str, far: str, far_port: str, subnet: str) -> Iterator[str]:
    yield (
        f"ip -n {near} link add name {far} mtu {MTU} type veth "
        f"peer name {far_port} mtu {MTU} netns {far}"
    )
    for number, (node, port) in enumerate([(near, far), (far, far_port)], 1):
        yield _ip(
            node,
            f"link set dev {port} addrgenmode none",
            f"address add {subnet}.{number}/24 dev {port}",
            f"link set dev {port} up",
        )


def _leaf(leaf: str, side: int, spine_mbit: int, seed: int) -> Iterator[str]:
    yield from _node(leaf)
    # Policy 3 hashes addresses, protocol and ports, as a switch does. Policy 1 would take a random
    # hash from the sending socket.
    yield _set(leaf, ip_forward=1, fib_multipath_hash_fields="0x37", fib_multipath_hash_policy=3)
    if os.path.exists("/proc/sys/net/ipv4/fib_multipath_hash_seed"):
        yield _set(leaf, fib_multipath_hash_seed=2 * seed + side)
    hops = []
    for number, spine in enumerate(SPINES, 1):
        subnet = f"10.10{side}.{number}"
        yield from _cable(leaf, spine, leaf, subnet)
        yield _shape(leaf, spine, spine_mbit)
        yield _shape(spine, leaf, spine_mbit)
        yield f"ip -n {spine} route add 10.{side}.0.0/16 via {subnet}.1"
        hops.append(f"nexthop via {subnet}.2")
    yield f"ip -n {leaf} route add 10.{3 - side}.0.0/16 {' '.join(hops)}"


def _host(name: str) -> Iterator[str]:
    leaf, subnet = f"l{name[0]}", f"10.{'ab'.index(name[0]) + 1}.{name[1:]}"
    yield from _node(name)
    yield from _cable(leaf, name, "eth0", subnet)
    yield _shape(leaf, name, HOST_MBIT)
    yield _shape(name, "eth0", HOST_MBIT, HOST_QUEUE_BYTES)
    # Otherwise a batch of segments would cross the fabric, and be dropped, as one packet.
    yield f"ip -n {name} link set dev eth0 gso_max_segs 1"
    yield f"ip -n {name} route add default via {subnet}.1 congctl cubic"
    yield _set(name, tcp_no_metrics_save=1)


def _layout(hosts: list[str], spine_mbit: int, seed: int) -> Iterator[str]:
    for spine in SPINES:
        yield from _node(spine)
        yield _set(spine, ip_forward=1)
    for side, leaf in enumerate(LEAVES, 1):
        yield from _leaf(leaf, side, spine_mbit, seed)
    for host in hosts:
        yield from _host(host)
    # The kernel reports a carrier up to a second late, and UCX passes over a link without one.
    for host in hosts:
        yield f"until ip -n {host} link show eth0 | grep -q 'state UP'; do sleep 0.02; done"


def _drop_rules(share: float) -> str:
    chosen = f"numgen random mod 1000000 < {round(share * 1e6)}" if share < 1 else ""
    chain = f"chain lose {{ type filter hook forward priority 0; {chosen} counter drop; }}"
    return f"flush ruleset\ntable ip faults {{ {chain}; }}\n"


class Fabric:
    def __init__(self, holder: int, hosts: list[str], stack: ExitStack) -> None:
        self.hosts = hosts
        self._stack = stack
        self._enter = ["nsenter", f"--target={holder}", "--net", "--mount", *_ENTER_USER]

    def on(self, node: str, *command: str) -> list[str]:
        """The command line that runs `command` on a node, in our working directory."""
        inside = ["ip", "netns", "exec", node, "env", f"--chdir={os.getcwd()}"]
        return [*self._enter, *inside, *command]

    def run_script(self, *lines: str) -> str:
        try:
            result = subprocess.run(
                [*self._enter, "sh", "-ec", "\n".join(lines)],
                env=DEFAULT_LAUNCH.full_environment(),
                capture_output=True,
                text=True,
                timeout=TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise BenchError(f"configuring the fabric took over {TIMEOUT_S} s") from None
        if result.returncode != 0:
            raise BenchError(f"cannot configure the fabric: {result.stderr.strip()}")
        return result.stdout

    def set_speed(self, spine: str, mbit: int) -> None:
        self.run_script(
            *(_shape(leaf, spine, mbit) for leaf in LEAVES),
            *(_shape(spine, leaf, mbit) for leaf in LEAVES),
        )

    def lose(self, share: float, spines: tuple[str, ...] = SPINES) -> None:
        """Silently drops that share of the packets, in both directions."""
        rules = _drop_rules(share)
        self.run_script(*(f"ip netns exec {spine} nft '{rules}'" for spine in spines))

    def arm_death(self, spine: str) -> Callable[[], None]:
        """Returns a trigger. nft waits for its rules, so that no program starts while we time."""
        command = self.on(spine, "sh", "-c", "echo ready && exec nft -f -")
        nft = self._stack.enter_context(_started(command, "cannot run nft"))

        def kill_spine() -> None:
            nft.communicate(_drop_rules(1), timeout=TIMEOUT_S)
            if nft.returncode != 0:
                raise BenchError(f"nft could not make {spine} drop its packets")

        return kill_spine

    def packets_lost(self) -> int:
        """Those that `lose` and dead spines dropped; `queues` has the overflows."""
        listings = self.run_script(*(f"ip netns exec {one} nft -j list ruleset" for one in SPINES))
        return sum(
            int(step["counter"]["packets"])
            for listing in listings.splitlines()
            for entry in json.loads(listing)["nftables"]
            for step in entry.get("rule", {}).get("expr", [])
            if "counter" in step
        )

    def sent(self, host: str) -> tuple[int, int]:
        """The bytes and packets that have left eth0. Its queue would miss those of AF_XDP."""
        (link,) = json.loads(self.run_script(f"ip -n {host} -s -j link show eth0"))
        return link["stats64"]["tx"]["bytes"], link["stats64"]["tx"]["packets"]

    def queues(self) -> dict[tuple[str, str], Queue]:
        """By node and port. A switch's port is named for the node that it leads to."""
        nodes = [*SPINES, *LEAVES, *self.hosts]
        listings = self.run_script(*(f"tc -n {node} -s -j qdisc show" for node in nodes))
        return {
            (node, qdisc["dev"]): Queue(qdisc["bytes"], qdisc["packets"], qdisc["drops"])
            for node, listing in zip(nodes, listings.splitlines(), strict=True)
            for qdisc in json.loads(listing)
            if qdisc["kind"] == "tbf"
        }


@contextmanager
def _started(command: list[str], failure: str) -> Iterator[subprocess.Popen[str]]:
    """Runs a command that prints a line once it is ready, and ends with its input."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
            env=DEFAULT_LAUNCH.full_environment(),
        )
    except FileNotFoundError as error:
        raise BenchError(f"{failure}: {error}") from None
    with process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise BenchError(f"{failure}: {process.communicate()[1].strip()}")
            yield process
        finally:
            process.kill()


@contextmanager
def _namespaces(hosts: list[str]) -> Iterator[Fabric]:
    hold = ["unshare", "--net", "--mount", *_UNSHARE_USER, "sh", "-c", _HOLD]
    failure = "cannot make namespaces, which needs root or unprivileged user namespaces"
    with ExitStack() as stack:
        yield Fabric(stack.enter_context(_started(hold, failure)).pid, hosts, stack)


@contextmanager
def build_fabric(hosts: list[str], spine_mbit: int = SPINE_MBIT, seed: int = 1) -> Iterator[Fabric]:
    """`hosts` are names like a1 and b3. `seed` varies how the leaves hash flows onto spines."""
    with _namespaces(hosts) as fabric:
        fabric.run_script(*_layout(hosts, spine_mbit, seed))
        yield fabric


@contextmanager
def build_cables(subnets: list[int]) -> Iterator[Fabric]:
    """NEAR and FAR, with a cable of HOST_MBIT for each subnet 10.0.N.0/24. An N may repeat."""
    lines = [*_node(NEAR), *_node(FAR)]
    for index, subnet in enumerate(subnets):
        port = f"eth{index}"
        lines.append(f"ip -n {NEAR} link add name {port} type veth peer name {port} netns {FAR}")
        for number, host in enumerate((NEAR, FAR), 2 * index + 1):
            address = f"address add 10.0.{subnet}.{number}/24 dev {port}"
            lines.append(_ip(host, address, f"link set dev {port} mtu {MTU} up"))
            lines.append(_shape(host, port, HOST_MBIT, HOST_QUEUE_BYTES))
    with _namespaces([NEAR, FAR]) as fabric:
        fabric.run_script(*lines)
        yield fabric


@contextmanager
def build_fast_cable(mtu: int, segments: bool) -> Iterator[Fabric]:
    """NEAR and FAR, joined by an unshaped eth0. Unless it `segments`, GSO batches cross whole."""
    lines = [*_node(NEAR), *_node(FAR)]
    lines.append(f"ip -n {NEAR} link add name eth0 type veth peer name eth0 netns {FAR}")
    for number, host in enumerate((NEAR, FAR), 1):
        link = f"link set dev eth0 mtu {mtu} {'gso_max_segs 1' if segments else ''} up"
        lines.append(_ip(host, f"address add 10.0.1.{number}/24 dev eth0", link))
    with _namespaces([NEAR, FAR]) as fabric:
        fabric.run_script(*lines)
        yield fabric


@contextmanager
def build_long_cable(delay_line: Path, round_trip_us: int) -> Iterator[Fabric]:
    """NEAR is 10.0.1.1 and FAR 10.0.1.2. Only the CPUs limit the cable's speed."""
    with _namespaces([NEAR, FAR]) as fabric:
        fabric.run_script(*_node(NEAR), *_node(FAR))
        command = fabric.on(NEAR, str(delay_line), str(round_trip_us // 2), NEAR, FAR)
        with _started(command, "cannot start the delay line"):
            fabric.run_script(f"ip -n {NEAR} link set dev {FAR} netns {FAR}")
            for number, host in enumerate((NEAR, FAR), 1):
                address = f"address add 10.0.1.{number}/24 dev {host}"
                link = f"link set dev {host} mtu {MTU} txqueuelen 10000 up"
                fabric.run_script(_ip(host, address, link))
            yield fabric
