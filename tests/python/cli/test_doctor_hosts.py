"""`kvferry doctor` between two hosts, which are network namespaces."""

import os
import re
from pathlib import Path

import pytest
from doctor_report import MEASURED, Doctor, examine, make_network, shell

FAKE_CUDA = os.environ.get("FAKE_CUDA_DIR", str(Path(__file__).parents[3] / "build/fake_cuda"))
SECRET = "0123456789abcdef0123456789abcdef"
# The namespaces share a kernel, so they would try shared memory first, and warn.
APART = {"KVFERRY_SAME_HOST": "0"}
ROUTES = "--only routes"
CALL = f"{ROUTES} --connect 10.0.1.2"


@pytest.fixture
def network():
    with make_network() as network:
        yield network


@pytest.fixture
def hosts(network):
    caller, listener = network.add_host(), network.add_host()
    network.connect(caller, "10.0.1.1/24", listener, "10.0.1.2/24")
    return caller, listener


def listen(host, flags="", **variables):
    if "KVFERRY_SECRET" not in variables:
        variables.setdefault("KVFERRY_LISTEN_ADDRESS", "10.0.1.2")
    doctor = Doctor(host, f"{ROUTES} --listen {flags}", **APART, **variables)
    doctor.port = doctor.read_until(r"listening on port (\d+),")[1]
    return doctor


def meet(hosts, flags, **variables):
    listener = listen(hosts[1], flags, **variables)
    return examine(hosts[0], f"{CALL} {flags}", **APART, **variables), listener.report()


def test_healthy_hosts_try_every_route_both_ways(hosts):
    for report in meet(hosts, "--strict", KVFERRY_SECRET=SECRET):
        assert report.status == 0, report.text
        report.expect(
            "ok",
            "has the same secret",
            *(f"^UCX: relay, {MEASURED} .*TCP to 10.0.1.{end}:.*of UCX" for end in (1, 2)),
            *(f"^TCP: relay, {MEASURED} .*TCP to 10.0.1.{end}:" for end in (1, 2)),
            *(f"^SPRAY: relay, {MEASURED} .*UDP to 10.0.1.{end}:" for end in (1, 2)),
            "both hosts have kvferry",
            "both hosts have UCX",
            "the MTU is 1500 at both ends",
        )


def test_gpu_memory_is_tried_when_both_have_a_gpu(hosts):
    for report in meet(hosts, "--backend TCP", LD_LIBRARY_PATH=FAKE_CUDA, KVFERRY_CUDA_IPC="0"):
        report.expect("ok", *(f"TCP, GPU memory: relay, .*10.0.1.{end}:" for end in (1, 2)))


def test_unequal_mtus_are_told_on_both_sides(hosts):
    hosts[0].ip("link set near1 mtu 9000")
    caller, listener = meet(hosts, "--backend TCP")
    caller.expect_only("WARN", "9000 from near1 to 10.0.1.2, but 1500 on its far1.*-> Give both")
    listener.expect_only("WARN", "1500 from far1 to 10.0.1.1, but 9000 on its near1")
    assert (caller.status, listener.status) == (0, 0)


def test_a_switch_that_drops_large_packets_is_found(network):
    caller, listener, switch = (network.add_host() for _ in range(3))
    switch.ip("link add name bridge up type bridge")
    for number, host in enumerate((caller, listener), start=1):
        near, far = network.connect(host, f"10.0.1.{number}/24", switch)
        # Segments that are not cut yet would pass any MTU.
        host.ip(f"link set {near} mtu 9000 gso_max_segs 1")
        switch.ip(f"link set {far} master bridge")
    for report in meet((caller, listener), "--backend TCP --timeout 2"):
        assert report.status == 1
        report.expect("FAIL", "TCP: 512 bytes pass, but 2048 do not.*drops large packets")
        report.expect("ok", "the MTU is 9000 at both ends")


def test_a_firewall_that_opens_only_the_listeners_port(hosts):
    hosts[0].ip("rule add pref 10 ipproto tcp dport 1-18599 prohibit")
    hosts[0].ip("rule add pref 11 ipproto tcp dport 18601-65534 prohibit")
    caller, listener = meet(hosts, "--backend TCP --timeout 2")
    caller.expect_only("FAIL", "^TCP: .*10.0.1.2.*-> Let TCP through")
    listener.expect_only("FAIL", "^TCP: .*no progress.*while connecting.*-> Let TCP through")
    caller.expect("note", "with no route, the hosts cannot be compared")


def test_one_blocked_backend_leaves_the_others(hosts):
    shell(hosts[1], "ip rule add ipproto udp blackhole")
    for report in meet(hosts, "--backend SPRAY,TCP --timeout 2"):
        assert report.status == 1
        report.expect_only("FAIL", *["^SPRAY: .*-> Let UDP through"] * 2)
        report.expect("ok", f"^TCP: relay, {MEASURED}")
        report.expect("note", "TCP did better than SPRAY")


def test_a_backend_that_the_other_host_lacks(hosts):
    listener = listen(hosts[1], "--backend TCP")
    caller = examine(hosts[0], f"{CALL} --backend SPRAY,TCP", **APART)
    caller.expect_only("WARN", "SPRAY: .*-> The peer lacks this backend")
    assert (caller.status, listener.report().status) == (0, 0)


def test_by_default_the_listener_refuses_other_hosts_and_both_say_why(hosts):
    listener = Doctor(hosts[1], f"{ROUTES} --backend TCP --listen", **APART)
    listener.read_until("Other hosts will be refused.*--bind.*KVFERRY_SECRET")
    report = examine(hosts[0], f"{CALL} --backend TCP", **APART)
    report.expect_only("FAIL", "only its own host.*-> .*KVFERRY_SECRET, or add --bind 10.0.1.2")


def test_only_the_right_secret_gets_through(hosts):
    listener = listen(hosts[1], "--backend TCP", KVFERRY_SECRET=SECRET)
    for variables, cause in [
        ({"KVFERRY_SECRET": SECRET[::-1]}, "different values of KVFERRY_SECRET"),
        ({}, "it has a KVFERRY_SECRET, and the client has none"),
    ]:
        report = examine(hosts[0], f"{CALL} --backend TCP", **APART, **variables)
        report.expect_only("FAIL", f"{cause}.*-> Give both hosts the same KVFERRY_SECRET")
        assert report.status == 1
    assert examine(hosts[0], f"{CALL} --backend TCP", **APART, KVFERRY_SECRET=SECRET).status == 0
    assert listener.report().status == 0


@pytest.mark.parametrize(
    ("flags", "variables"),
    [("--bind fd00::2", {}), ("", {"KVFERRY_LISTEN_ADDRESS": "fd00::2"})],
)
def test_the_listener_is_only_where_it_was_bound(network, hosts, flags, variables):
    network.connect(hosts[0], "fd00::1/64", hosts[1], "fd00::2/64")
    listener = listen(hosts[1], f"--backend TCP --port 0 {flags}", **variables)
    call = f"{ROUTES} --backend TCP --connect"
    report = examine(hosts[0], f"{call} 10.0.1.2:{listener.port} --wait 1", **APART)
    report.expect_only("FAIL", f"refused.*--listen --port {listener.port}.*firewall")
    assert examine(hosts[0], f"{call} [fd00::2]:{listener.port}", **APART).status == 0


def test_a_listener_gives_up_and_a_taken_port_is_told(hosts):
    listen(hosts[1], "--backend TCP")
    examine(hosts[1], f"{ROUTES} --backend TCP --listen").expect_only("FAIL", "18600.*free --port")
    alone = examine(hosts[0], f"{ROUTES} --backend TCP --listen --wait 1")
    alone.expect_only("FAIL", "no doctor got through within 1 s")


def test_a_listener_that_dies_is_noticed(hosts):
    shell(hosts[1], "ip rule add ipproto udp blackhole")
    listener = listen(hosts[1], "--backend SPRAY --timeout 60")
    caller = Doctor(hosts[0], f"{CALL} --backend SPRAY --timeout 1 --wait 1", **APART)
    listener.read_until("the other doctor is there")
    listener.process.kill()
    report = caller.report()
    assert report.status == 1
    assert report.has("FAIL", "did not finish") or report.has("FAIL", "cannot send metadata")


def throttle(host, interface, rate="16mbit"):
    shell(host, f"tc qdisc add dev {interface} root tbf rate {rate} burst 16kb limit 1mb")


def pretend(host, folder, files):
    """Shows those texts in place of files in /sys."""
    for number, (path, text) in enumerate(files.items()):
        (folder / f"{host.pid}-{number}").write_text(f"{text}\n")
        shell(host, f"mount --bind {folder}/{host.pid}-{number} /sys/class/net/{path}")


def own(report, verdict):
    """The route tests with that verdict that this host ran itself."""
    ours = report.text.split("Reported by the other host")[0]
    return [one for one in report.all(verdict) if "MB/s" in one and one in ours]


def test_a_route_far_below_its_links_speed_is_a_warning_either_way(hosts):
    throttle(hosts[0], "near1")  # the caller's WRITEs, and the listener's READs
    for report, end in zip(meet(hosts, "--backend TCP --strict"), ("near1", "far1"), strict=True):
        (warning,) = own(report, "WARN")
        verdict, bottleneck, advice = warning.splitlines()
        assert re.search(rf"0\.[012]% of the 10 Gbit/s of {end}; that is too slow$", verdict)
        assert " ms " in bottleneck
        assert "tc qdisc" in advice
        assert report.status == 1


@pytest.mark.parametrize("backend", ["TCP", "SPRAY"])
def test_the_slower_end_of_the_link_that_was_taken_counts(network, hosts, tmp_path, backend):
    network.connect(hosts[0], "10.0.2.1/24", hosts[1], "10.0.2.2/24")
    pretend(hosts[0], tmp_path, {"near1/speed": 10, "near2/speed": 400_000})
    pretend(hosts[1], tmp_path, {"far2/speed": 100})
    throttle(hosts[0], "near2", "100mbit")
    flags, setting = f"--backend {backend} --strict", f"KVFERRY_{backend}_INTERFACES"
    waiting = listen(hosts[1], flags, **{setting: "far2"})
    caller = examine(hosts[0], f"{CALL} {flags}", **APART, **{setting: "near2"})
    listener = waiting.report()
    assert own(caller, "ok")[0].endswith("of the 0.1 Gbit/s of the other host's far2")
    assert own(listener, "ok")[0].endswith("of the 0.1 Gbit/s of far2")
    assert (caller.status, listener.status) == (0, 0)


def test_a_link_that_one_request_cannot_fill_is_no_warning(hosts, tmp_path):
    for host, end in zip(hosts, ("near1", "far1"), strict=True):
        pretend(host, tmp_path, {f"{end}/speed": 400_000})
    for report in meet(hosts, "--backend TCP --strict"):
        report.expect("ok", "% of the 400 Gbit/s of")
        assert report.status == 0, report.text


@pytest.mark.parametrize(
    ("mbits", "words"),
    [(-1, "near1 tells no speed; that is too slow"), (10, "too slow(\n.*)?\n.*The link itself")],
    ids=["unknown", "10 Mbit"],
)
def test_a_crawl_is_a_warning_on_any_link(hosts, tmp_path, mbits, words):
    for host, end in zip(hosts, ("near1", "far1"), strict=True):
        pretend(host, tmp_path, {f"{end}/speed": mbits})
    throttle(hosts[0], "near1", "10mbit")
    listen(hosts[1], "--backend TCP")
    Doctor(hosts[0], f"{CALL} --backend TCP", **APART).read_until(f"WARN  TCP: relay.*{words}")


def test_a_lucky_request_does_not_excuse_a_lossy_link(hosts):
    hosts[0].ip("link set near1 gso_max_segs 1")
    listen(hosts[1], "--backend TCP --timeout 30")
    chain = "type filter hook input priority 0; numgen random mod 100 < 15 drop;"
    shell(hosts[1], f"nft 'table ip lossy {{ chain input {{ {chain} }}; }}'")
    caller = Doctor(hosts[0], f"{CALL} --backend TCP --timeout 30", **APART)
    verdict, *rates = caller.read_until(r"(\w+) +TCP: .*READ (\d+) MB/s, WRITE (\d+)").groups()
    assert verdict == "WARN" or min(map(int, rates)) >= 4  # whole seconds can be lucky


def test_a_crawl_on_loopback_is_a_warning_too(network):
    host = network.add_host()
    host.ip("link set lo mtu 1500")
    throttle(host, "lo")
    report = examine(host, f"{ROUTES} --backend TCP")
    report.expect_only("WARN", r"^TCP to this host: .*\); that is too slow.*-> Look for other load")
