"""Two hosts with several cables: which of them TCP takes, and what follows when one dies."""

import subprocess
import time

import pytest
from members import Member
from network_hosts import ENVIRONMENT, TIMEOUT_S

POOL_BYTES = 16 << 20
OPERATIONS = ["read", "write"]


def run(host, *command):
    return subprocess.check_output(host.inside(*command), env=ENVIRONMENT, text=True)


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Cables:
    def __init__(self, network, initiator, target):
        self.network, self.hosts = network, (initiator, target)
        self.names, self.addresses = [], []

    def lay(self, *subnets, mbit=None):
        for subnet in subnets:
            near, far = (f"10.0.{subnet}.{2 * len(self.names) + n}" for n in (1, 2))
            names = self.network.connect(self.hosts[0], f"{near}/24", self.hosts[1], f"{far}/24")
            self.names.append(names)
            self.addresses.append((near, far))
        if mbit:
            self.shape(mbit)

    def shape(self, mbit):
        for names in self.names:
            for host, name in zip(self.hosts, names, strict=True):
                bucket = f"tbf rate {mbit}mbit burst 64k limit 16m"
                run(host, "tc", *f"qdisc replace dev {name} root {bucket}".split())

    def describe(self, side, speeds, nodes=()):
        """A veth tells no other speed than 10 Gbit/s, and no NUMA node."""
        script = ["mount -t tmpfs tmpfs /sys/class"]
        for cable, names in enumerate(self.names):
            folder = f"/sys/class/net/{names[side]}"
            script += [f"mkdir -p {folder}/device", f"echo {speeds[cable]} >{folder}/speed"]
            script += [f"echo {nodes[cable]} >{folder}/device/numa_node"] if nodes else []
        run(self.hosts[side], "sh", "-ec", "\n".join(script))

    def start(self, **variables):
        common = {"KVFERRY_SAME_HOST": "0", "POOL_MIB": str(POOL_BYTES >> 20)}
        self.near = Member(self.hosts[0], "near", "TCP", **common, **variables)
        self.far = Member(self.hosts[1], "far", "TCP", **common)
        self.near("meet", *self.far.rendezvous)
        self.seed = 0

    def carried(self):
        return [
            sum(host.sent(name)["bytes"] for host, name in zip(self.hosts, names, strict=True))
            for names in self.names
        ]

    def post(self, operation):
        self.seed += 1
        source, self.destination = (self.far, self.near)[:: 1 if operation == "read" else -1]
        self.checksum = source("fill", self.seed)
        self.near("post", operation, str(self.seed))

    def finish(self):
        """Expects all of the data, and one notification."""
        outcome = self.near("finish")
        assert "error" not in outcome, outcome
        assert self.near("flush", None)
        assert self.destination("checksum") == self.checksum
        assert self.far("receive") == [str(self.seed)]

    def shares(self, operation):
        before = self.carried()
        self.post(operation)
        self.finish()
        return [(now - then) / POOL_BYTES for now, then in zip(self.carried(), before, strict=True)]

    def used(self, operation="write"):
        return [cable for cable, share in enumerate(self.shares(operation)) if share > 0.1]

    def swallow(self, cable, side):
        """What that side sends through it vanishes, with no error."""
        address, name = self.addresses[cable][1 - side], self.names[cable][side]
        self.hosts[side].ip(f"neighbour replace {address} lladdr 02:00:00:00:00:01 dev {name}")

    def kill(self, cable, how):
        if how == "silently":
            self.swallow(cable, 0)
            self.swallow(cable, 1)
        else:
            side = ["near end down", "far end down"].index(how)
            self.hosts[side].ip(f"link set {self.names[cable][side]} down")

    def mend(self, cable):
        for host, name in zip(self.hosts, self.names[cable], strict=True):
            host.ip(f"link set {name} up")
            host.ip(f"neighbour flush dev {name} nud all")


@pytest.fixture
def cables(network, initiator, target):
    return Cables(network, initiator, target)


def test_the_cable_whose_slower_end_is_fastest_takes_all(cables):
    cables.lay(1, 2, 3, 4)
    cables.describe(0, [-1, 100_000, 25_000, 10_000])
    cables.describe(1, [-1, 10_000, 25_000, 100_000])
    cables.start()
    assert [cables.used(operation) for operation in OPERATIONS] == [[2], [2]]
    cables.start(KVFERRY_TCP_INTERFACES=cables.names[1][0])
    assert cables.used() == [1]


def test_of_fast_nics_those_on_another_numa_node_stay_unused(cables):
    cables.lay(1, 2)
    cables.describe(0, [100_000, 100_000], nodes=[999, -1])
    cables.describe(1, [100_000, 100_000])
    cables.start()
    assert cables.used() == [1]


@pytest.mark.parametrize("subnets", [(1, 2), (1, 1), (1, 2, 3, 4, 5)], ids=str)
def test_equal_cables_all_carry_a_share(cables, subnets):
    cables.lay(*subnets, mbit=200)
    cables.start()
    cables.used()
    for operation in OPERATIONS:
        assert min(cables.shares(operation)) > 0.3 / len(subnets), operation


@pytest.mark.parametrize(
    ("operation", "cable", "how", "subnets"),
    [
        ("read", 0, "silently", (1, 2)),
        ("read", 1, "near end down", (1, 2)),
        ("read", 0, "far end down", (1, 1)),
        ("write", 1, "silently", (1, 1)),
        ("write", 0, "near end down", (1, 2)),
        ("write", 1, "far end down", (1, 2)),
    ],
    ids=str,
)
def test_a_request_outlasts_a_cable_whose_late_bytes_never_land(
    cables, operation, cable, how, subnets
):
    cables.lay(*subnets, mbit=10)
    cables.start()
    cables.post(operation)
    eventually(lambda: cables.carried()[cable] > POOL_BYTES / 64)
    cables.kill(cable, how)
    cables.shape(1000)
    cables.finish()
    assert cables.carried()[1 - cable] > 0.55 * POOL_BYTES, "it died too late to matter"
    cables.post(operation)
    cables.mend(cable)
    cables.finish()


def test_a_write_whose_answer_was_lost_is_neither_sent_nor_announced_again(cables):
    cables.lay(1, 2)
    cables.start()
    cables.near("post", "write", "", 4096)
    cables.near("finish")
    cables.swallow(0, 1)
    cables.near("fill", 1)
    cables.near("post", "write", "landed", 4096)
    eventually(lambda: cables.far("receive") == ["landed"])
    reused = cables.far("fill", 2)
    assert "TCP to 10.0.2.4:" in cables.near("finish")["reason"]
    assert (cables.far("checksum"), cables.far("receive")) == (reused, [])


def test_a_request_outlasts_an_outage_of_all_cables(cables):
    cables.lay(1, 2, mbit=10)
    cables.start()
    cables.post("read")
    eventually(lambda: sum(cables.carried()) > POOL_BYTES / 64)
    for cable in 0, 1:
        cables.kill(cable, "near end down")
    cables.shape(1000)
    time.sleep(2)
    cables.mend(1)
    cables.finish()


def test_a_faster_cable_is_taken_again_once_it_works(cables):
    cables.lay(1, 2, mbit=1000)
    for side in 0, 1:
        cables.describe(side, [10_000, 100_000])
    cables.kill(1, "silently")
    cables.start()
    assert cables.used() == [0]
    cables.mend(1)
    eventually(lambda: cables.used() == [1])
