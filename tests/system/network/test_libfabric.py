"""The LIBFABRIC backend between hosts, on the `tcp` provider of each libfabric at hand."""

import signal
import sys
import time

import pytest
from libfabric_hosts import APART, NEWEST, command
from members import Member
from network_agent import POOL_BYTES

on_each_release = pytest.mark.parametrize("release", [{}, NEWEST], ids=["debian", "newest"])
LARGE = {"POOL_MIB": "64"}
IMPATIENT = {"KVFERRY_STALL_TIMEOUT_MS": "1000"}


def libfabric(**options):
    return {"LIBFABRIC": {"num_workers": "1", **options}}


def start(initiator, target, **variables):
    reader = Member(initiator, "reader", "LIBFABRIC", **APART, **variables)
    owner = Member(target, "owner", "LIBFABRIC", **APART, **variables)
    reader("meet", *owner.rendezvous)
    return reader, owner


def lay_cables(network, initiator, target, count):
    return [
        network.connect(initiator, f"10.0.{n}.1/24", target, f"10.0.{n}.2/24")
        for n in range(1, count + 1)
    ]


def start_slow_read(network, initiator, target, **variables):
    ((_, far),) = lay_cables(network, initiator, target, 1)
    target.run(*f"tc qdisc add dev {far} root tbf rate 100mbit burst 64k latency 50ms".split())
    reader, owner = start(initiator, target, **variables, **LARGE)
    owner("set_pool", 1)
    reader("post", "read", "never")
    while target.sent(far)["bytes"] < 1 << 20:
        time.sleep(0.01)
    return reader, owner


@on_each_release
@pytest.mark.parametrize("operation", ["read", "write"])
def test_a_rail_that_falls_silent_costs_a_retransmission(
    network, initiator, target, release, operation
):
    cables = lay_cables(network, initiator, target, 2)
    reader, owner = start(initiator, target, **release, **LARGE)
    source, destination = (owner, reader) if operation == "read" else (reader, owner)
    for seed in range(3):
        if seed == 2:
            ends = [
                (target, far) if operation == "read" else (initiator, near) for near, far in cables
            ]
            assert all(host.sent(name)["bytes"] > POOL_BYTES for host, name in ends)
            target.ip(f"address flush dev {cables[0][1]}")
        checksum = source("fill", seed)
        reader("post", operation, str(seed))
        assert "LIBFABRIC over tcp" in reader("finish")["reason"]
        assert destination("checksum") == checksum
    reader("flush", 10)
    assert owner("receive") == ["0", "1", "2"]


@on_each_release
def test_a_death_on_another_host_is_seen_though_children_live(network, initiator, target, release):
    lay_cables(network, initiator, target, 1)
    reader, owner = start(initiator, target, **release, KVFERRY_STALL_TIMEOUT_MS="60000")
    assert reader("write", 1) is None
    owner("leave_children")
    owner.process.kill()
    owner.process.wait()
    assert "no path leads to the peer" in reader("write", 2)


@on_each_release
def test_an_owner_that_freezes_under_a_read_fails_it(network, initiator, target, release):
    """Closing the endpoint under a get that is half done would crash libfabric 1.17."""
    reader, owner = start_slow_read(network, initiator, target, **release, **IMPATIENT)
    owner.process.send_signal(signal.SIGSTOP)
    assert "no progress" in reader("finish")["error"]


def test_an_owner_that_dies_within_a_frame_fails_the_read_on_rxm(network, initiator, target):
    """rxm, which verbs needs too, hangs or crashes if it holds part of a segmented message."""
    rxm = {
        "KVFERRY_LIBFABRIC_PROVIDER": "tcp;ofi_rxm",
        "KVFERRY_LIBFABRIC_DIRECT_THRESHOLD": "0",
        "FI_OFI_RXM_SAR_LIMIT": "524288",  # or frames on tcp are too long to be segmented
    }
    reader, owner = start_slow_read(network, initiator, target, **NEWEST, **rxm)
    owner.process.kill()
    assert "no path leads to the peer" in reader("finish")["error"]


def test_deregistering_stops_a_get_that_is_under_way(network, initiator, target):
    """The provider checks a key only as a get begins, and a frozen reader leaves one half done."""
    reader, owner = start_slow_read(network, initiator, target, **NEWEST)
    reader.process.send_signal(signal.SIGSTOP)
    owner("deregister")
    owner("set_pool", 2)
    reader.process.send_signal(signal.SIGCONT)
    assert "deregistered" in reader("finish")["error"]
    assert reader("values") == [0, 1]
    reader("notify", "still connected")
    reader("flush", 10)
    assert owner("receive") == ["still connected"]


def test_interfaces_and_the_port_range_confine_it(network, initiator, target):
    (unused, _), (near, far) = lay_cables(network, initiator, target, 2)
    rendezvous = target.serve(libfabric(interfaces=far), **APART, KVFERRY_PORT_RANGE="7000-7001")
    assert list(target.sockets()) == [("10.0.2.2", 7000, "tcp")]
    outcome = initiator.move(rendezvous, libfabric(), **APART, KVFERRY_TCP_INTERFACES=near)
    assert f"on {near}" in outcome["reason"]
    assert initiator.sent(unused)["bytes"] < POOL_BYTES / 20
    error = target.refusal(libfabric(interfaces=far), KVFERRY_PORT_RANGE="7000-7000")
    assert "KVFERRY_PORT_RANGE" in error


def test_peers_that_cannot_meet_say_why(network, initiator, target):
    lay_cables(network, initiator, target, 1)
    rendezvous = target.serve(libfabric(provider="udp;ofi_rxd"), **APART)
    with pytest.raises(AssertionError, match="peer uses libfabric's provider 'udp;ofi_rxd'"):
        initiator.move(rendezvous, libfabric(), **APART)
    rendezvous = target.serve(libfabric(interfaces="lo"), **APART)
    assert "only on its loopback" in initiator.move(rendezvous, libfabric(), **APART)["error"]


def test_what_cannot_be_had_is_refused_by_name(target, tmp_path):
    error = target.refusal(libfabric(provider="no_such"))
    assert "no provider 'no_such'" in error
    assert "tcp" in error.split("it has")[1]
    assert "'mlx9'" in target.refusal(libfabric(devices="mlx9"))
    variable = "NIXL_LIBFABRIC_MAX_BW_PER_DRAM_SEG"
    assert variable in target.refusal(libfabric(), **{variable: "fast"})
    small = {"FI_OFI_RXM_BUFFER_SIZE": "4096", **NEWEST}
    assert "a frame needs 4504" in target.refusal(libfabric(provider="tcp;ofi_rxm"), **small)
    (tmp_path / "libfabric.so.1").write_text("not a library")
    assert "Install libfabric" in target.refusal(libfabric(), LD_LIBRARY_PATH=str(tmp_path))
    assert "Unavailable" in command(target, "info", LD_LIBRARY_PATH=str(tmp_path))


@on_each_release
def test_shm_starts_beside_the_files_of_a_dead_process_with_our_id(target, release):
    """As in a restarted container. An exec keeps the id, and closes no endpoint."""
    twice = f"""import os, sys, kvferry
agent = kvferry.Agent("a", backends={libfabric(provider="shm")})
print(len(os.listdir("/dev/shm")), flush=True)
if len(sys.argv) == 1:
    os.execv(sys.executable, [*sys.orig_argv, "again"])"""
    own_shm = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"
    first, second = map(int, target.run(*own_shm, sys.executable, "-c", twice, **release).split())
    assert second == 2 * first > 0


def test_the_command_shows_it(target):
    assert "lo (provider tcp of libfabric 2." in command(target, "info", **NEWEST)
    assert "LIBFABRIC over tcp" in command(target, "doctor --only routes --backend LIBFABRIC")
    line = "bench --backend=LIBFABRIC --check_consistency --num_iter=16 --op_type=READ"
    output = command(target, f"{line} --start_block_size=65536 --max_block_size=1048576", **NEWEST)
    assert "relay" in output
    assert "direct" in output
