"""A link between two containers fails, under requests, notifications and a sender's death."""

import subprocess
import time

import pytest
from members import Member
from network_hosts import ENVIRONMENT, TIMEOUT_S

on_each_backend = pytest.mark.parametrize("backend", ["TCP", "SPRAY"])


class Link:
    def __init__(self, network, initiator, target):
        self.initiator, self.target = initiator, target
        self.name, _ = network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")

    def start(self, backend, **variables):
        sender = Member(self.initiator, "sender", backend, **variables)
        receiver = Member(self.target, "receiver", backend)
        sender("meet", *receiver.rendezvous)
        return sender, receiver

    def cut(self):
        """Packets to the target vanish, with no error."""
        self.initiator.ip(f"neighbour replace 10.0.1.2 lladdr 02:00:00:00:00:01 dev {self.name}")

    def mend(self):
        self.initiator.ip(f"neighbour delete 10.0.1.2 dev {self.name}")


@pytest.fixture
def link(network, initiator, target):
    return Link(network, initiator, target)


def test_a_killed_senders_sockets_send_nothing_more(link):
    sender, receiver = link.start("TCP")
    assert sender("write", 1) is None
    link.cut()
    assert "deadline" in sender("write", 2, 0.3)
    sender.process.kill()
    sender.process.wait()
    assert not subprocess.check_output(link.initiator.inside("ss", "-Htan"), env=ENVIRONMENT)
    assert receiver("values") == [1]


@on_each_backend
def test_a_write_is_fenced_by_itself_once_the_link_is_back(link, backend):
    sender, _ = link.start(backend, KVFERRY_STALL_TIMEOUT_MS="2000")
    assert sender("write", 1) is None
    link.cut()
    assert "KVFERRY_STALL_TIMEOUT_MS" in sender("write", 2)
    assert not sender("is_fenced")
    link.mend()
    deadline = time.monotonic() + TIMEOUT_S
    while not sender("is_fenced"):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@on_each_backend
def test_the_handshake_after_a_fallback_from_shared_memory_times_out(link, backend):
    link.cut()
    sender, _ = link.start(backend, KVFERRY_STALL_TIMEOUT_MS="300")
    assert "while connecting" in sender("write", 1)


@on_each_backend
def test_notifications_outlast_a_link_that_is_down(link, backend):
    sender, receiver = link.start(backend, KVFERRY_STALL_TIMEOUT_MS=str(TIMEOUT_S * 1000))
    link.initiator.ip(f"link set {link.name} down")
    sender("notify", "during")
    assert not sender("flush", 0.5)
    link.initiator.ip(f"link set {link.name} up")
    sender("notify", "after")
    assert sender("flush", None)
    assert receiver("receive") == ["during", "after"]
