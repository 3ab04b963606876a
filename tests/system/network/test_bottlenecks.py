"""A request's report names what was done to the link or to the target."""

import contextlib
import signal
import subprocess
import time

import pytest
from members import Member
from network_hosts import ENVIRONMENT, TIMEOUT_S

MIB = 1 << 20
PHASES = ["queued_ns", "connecting_ns", "wire_ns", "peer_ns", "gpu_ns"]
both_ways = pytest.mark.parametrize("operation", ["read", "write"])
on_each_backend = pytest.mark.parametrize("backend", ["TCP", "SPRAY"])


class Pair:
    def __init__(self, network, initiator, target):
        self.hosts = initiator, target
        self.names = network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")

    def start(self, backend, operation, **variables):
        self.operation = operation
        variables |= {"KVFERRY_SAME_HOST": "0"}
        self.initiator = Member(self.hosts[0], "initiator", backend, **variables)
        self.target = Member(self.hosts[1], "target", backend, **variables)
        self.initiator("meet", *self.target.rendezvous)
        self.move(4096)

    def run(self, side, *command):
        subprocess.run(self.hosts[side].inside(*command), env=ENVIRONMENT, check=True)

    def limit_rate(self, mbit):
        for side, name in enumerate(self.names):
            bucket = f"tbf rate {mbit}mbit burst 16kb latency 2s"
            self.run(side, "tc", "qdisc", "add", "dev", name, "root", *bucket.split())

    def lose_a_tenth(self):
        rule = "numgen inc mod 10 == 0 drop"
        chain = f"chain in {{ type filter hook input priority 0; {rule}; }}"
        for side in 0, 1:
            self.run(side, "nft", f"table inet loss {{ {chain}; }}")

    @contextlib.contextmanager
    def target_stopped(self):
        self.target.process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(0.02)
            yield
        finally:
            self.target.process.send_signal(signal.SIGCONT)

    def post(self, length, count=1):
        self.initiator("post_many", self.operation, count, length)

    def report(self):
        report = self.initiator("report")
        assert sum(report[phase] for phase in PHASES) == report["elapsed_ns"]
        return report

    def await_report(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition(report := self.report()):
            assert time.monotonic() < deadline, report
            time.sleep(0.02)
        return report

    def finish(self):
        assert "error" not in self.initiator("finish")
        report = self.report()
        assert report["elapsed_ns"] == report["transfer_ns"]
        assert report["bytes_done"] == report["nbytes"]
        return report

    def move(self, length):
        self.post(length)
        return self.finish()


@pytest.fixture
def pair(network, initiator, target):
    return Pair(network, initiator, target)


@both_ways
@on_each_backend
def test_a_rate_limit(pair, backend, operation):
    pair.start(backend, operation)
    pair.limit_rate(16)
    report = pair.move(3 * MIB // 2)
    assert report["bottleneck_kind"] == "rate", report["bottleneck"]
    assert "B/s" in report["bottleneck"]


@both_ways
@on_each_backend
def test_loss(pair, backend, operation):
    pair.start(backend, operation, POOL_MIB="12")
    pair.lose_a_tenth()
    for _ in range(20):
        report = pair.move(12 * MIB)
        # With next to no RTT, recovery may cost less than a busy machine's waits for a CPU.
        if report["wire_ns"] >= report["elapsed_ns"] / 5:
            break
    assert report["bottleneck_kind"] == "loss", report["bottleneck"]
    assert 0.03 < report["retransmitted_packets"] / report["sent_packets"] < 0.5
    assert f"{report['retransmitted_packets']} of {report['sent_packets']}" in report["bottleneck"]


@both_ways
@on_each_backend
def test_a_target_that_seldom_runs(pair, backend, operation):
    pair.start(backend, operation)
    with pair.target_stopped():
        pair.post(3 * MIB)
        time.sleep(0.4)
    while not pair.report()["transfer_ns"]:
        with pair.target_stopped():
            time.sleep(0.1)
        time.sleep(0.002)
    report = pair.finish()
    assert report["bottleneck_kind"] == "peer", report["bottleneck"]


@both_ways
def test_a_pause_of_the_target_is_not_taken_for_copying(pair, operation):
    """As when a CPU quota runs out. The request is so large that its speed stays high."""
    pair.start("TCP", operation, POOL_MIB="64")
    pair.move(64 * MIB)
    # On a busy machine the copy takes longer, so the pause grows until it is most of the time.
    for pause_s in 0.1, 0.15, 0.3, 0.6, 1.2, 2.4:
        with pair.target_stopped():
            pair.post(64 * MIB)
            time.sleep(pause_s)
        report = pair.finish()
        if report["peer_ns"] > 0.6 * report["elapsed_ns"]:
            break
    assert report["bottleneck_kind"] == "peer", report["bottleneck"]


@both_ways
def test_a_stopped_target_is_named_before_and_after_it_answers(pair, operation):
    pair.start("TCP", operation)
    with pair.target_stopped():
        pair.post(4096)
        running = pair.await_report(lambda report: report["peer_ns"] > 700e6)
    assert (running["bottleneck_kind"], running["bytes_done"]) == ("peer", 0)
    report = pair.finish()
    assert report["bottleneck_kind"] == "peer", report["bottleneck"]
    assert report["peer_ns"] > 600e6


@both_ways
def test_a_full_queue(pair, operation):
    pair.start("TCP", operation)
    pair.limit_rate(40)
    pair.post(8192, count=500)
    report = pair.finish()
    assert report["bottleneck_kind"] == "queue", report["bottleneck"]
    assert "earlier requests" in report["bottleneck"]


@both_ways
def test_a_healthy_link_is_blamed_for_nothing(pair, operation):
    pair.start("TCP", operation)
    for length, fast_ns, kinds in (4096, 1e6, {"none"}), (4 * MIB, 4e6, {"none", "copy"}):
        reports = [pair.move(length) for _ in range(20)]
        fastest = min(reports, key=lambda report: report["elapsed_ns"])
        if fastest["elapsed_ns"] >= fast_ns:  # this machine is short of CPU
            kinds |= {"none", "copy", "peer", "queue", "network"}
        assert fastest["bottleneck_kind"] in kinds, fastest
