"""`kvferry doctor` on one host: its flags, settings, limits and routes."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from doctor_report import MEASURED, examine, make_network, shell
from installed_command import output_of, run

ROOT = Path(__file__).parents[3]
FAKE_CUDA = os.environ.get("FAKE_CUDA_DIR", str(ROOT / "build/fake_cuda"))


@pytest.fixture
def host():
    with make_network() as network:
        yield network.add_host()


def test_every_section_is_there_and_every_route_is_tried(host):
    report = examine(host, "")
    assert report.status == 0
    assert re.findall(r"\n\n([A-Z].*)", report.text) == [
        *("Settings", "UCX", "Installation", "RDMA NICs", "GPUs", "Cores and NUMA"),
        *("Network", "Limits"),
        "Routes on this host",
    ]
    report.expect(
        "ok",
        r"UCX 1\.\d+.*libucp",
        "transports: .*tcp",
        f"within an agent: self, {MEASURED}",
        f"between processes: shared_memory, {MEASURED}",
        *(
            f"{name} to this host: relay, {MEASURED} .*; .*{name} "
            for name in ("UCX", "TCP", "SPRAY")
        ),
    )
    report.expect("WARN", "only loopback is up.*-> Bring an interface up")


def test_strict_fails_on_a_warning(host):
    assert examine(host, "--only network").status == 0
    assert examine(host, "--only=network --strict").status == 1


def test_bytes_that_come_back_changed_are_a_failure(host, tmp_path):
    source, library = Path(__file__).with_name("misdirect.c"), tmp_path / "misdirect.so"
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", f"-I{ROOT / 'include'}"]
    subprocess.run(["cc", *flags, source, "-o", library, "-ldl"], check=True)
    report = examine(host, "--only routes --backend tcp", LD_PRELOAD=str(library))
    assert report.status == 1
    report.expect("FAIL", "TCP to this host: 131072 bytes were written, and came back changed")


def test_interfaces_that_answer_arp_for_each_other_are_noted(host):
    host.network.connect(host, "10.0.7.1/24", host, "10.0.7.2/24")
    examine(host, "--only network").expect("note", "shares a subnet with.*arp_ignore=1")
    shell(host, "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore")
    assert not examine(host, "--only network").has("note", "shares a subnet")


def test_a_detour_is_told_with_its_cause(host):
    report = examine(host, "--only ucx,routes --backend UCX", UCX_TLS="tcp")
    report.expect_only(
        "WARN",
        "UCX_TLS leaves out shared memory.*-> Unset UCX_TLS",
        "between processes: relay.*UCX_TLS excludes shared memory.*could be shared_memory",
    )


@pytest.mark.parametrize(
    ("variables", "verdict", "route"),
    [({}, "ok", "cuda_ipc"), ({"KVFERRY_CUDA_IPC": "0"}, "WARN", "shared_memory")],
)
def test_gpu_memory_is_tried_where_there_is_a_gpu(host, variables, verdict, route):
    flags = "--only gpu,routes --backend TCP"
    report = examine(host, flags, LD_LIBRARY_PATH=FAKE_CUDA, **variables)
    report.expect("ok", r"the driver is for CUDA 1\d\.\d", "GPU 0: ")
    report.expect(verdict, f"between processes, GPU memory: {route}, {MEASURED}")


def test_a_range_of_one_port_is_enough_and_a_bad_one_fails(host):
    pod = {"KVFERRY_PORT_RANGE": "7000", "KVFERRY_ADVERTISE_ADDRESS": "10.0.0.1:31000"}
    report = examine(host, "--only routes", **pod)
    report.expect_only("FAIL")
    report.expect("ok", "between processes", "TCP to this host", "SPRAY to this host")
    for name in pod:
        examine(host, "--only routes --backend TCP", **pod | {name: "x"}).expect_only("FAIL", name)


def test_a_backend_that_cannot_start_is_a_failure(host):
    report = examine(host, "--only routes --backend TCP,PIGEON", KVFERRY_TCP_INTERFACES="absent0")
    assert report.status == 1
    report.expect("FAIL", "TCP cannot start.*absent0", "PIGEON cannot start")


@pytest.mark.parametrize(
    ("name", "value", "verdict", "finding"),
    [
        ("KVFERRY_SAMEHOST", "0", "WARN", "KVFERRY_SAMEHOST is set, but kvferry has no such"),
        ("KVFERRY_TCP_STREAM", "8", "WARN", "KVFERRY_TCP_STREAM is set, but"),
        ("KVFERRY_TCP_STREAMS", "8", "ok", "KVFERRY_TCP_STREAMS=8"),
        ("KVFERRY_SAME_HOST", "Off", "WARN", "within this host through the network.*-> Unset"),
        ("KVFERRY_STALL_TIMEOUT_MS", "soon", "FAIL", "no agent can start.*'soon'"),
        ("KVFERRY_SECRET", "short", "WARN", "short enough to guess"),
        ("NIXL_CONFIG_FILE", "/absent.cfg", "FAIL", "cannot read the settings in /absent.cfg"),
        ("NIXL_ETCD_ENDPOINTS", "127.0.0.1:2379", "FAIL", "NIXL_ETCD_ENDPOINTS does not answer"),
        ("KVFERRY_UCX", "/absent", "FAIL", "UCX is unavailable.*no libucp.so.0"),
        ("UCX_TLS", "^tcp", "WARN", "UCX_TLS leaves out TCP"),
        ("UCX_NET_DEVICES", "lo,mlx5_9:1", "WARN", "names mlx5_9:1, which this host lacks"),
        ("UCX_NET_DEVICES", "lo", "WARN", "names only loopback"),
        ("UCX_TCP_CONN_NB", "n", "WARN", "block the others.*-> Unset UCX_TCP_CONN_NB"),
    ],
)
def test_a_setting_is_judged(host, name, value, verdict, finding):
    # The library's warnings count whatever the log's level.
    report = examine(host, "--only settings,ucx", KVFERRY_LOG_LEVEL="ERROR", **{name: value})
    report.expect(verdict, finding)
    assert len(report.all("WARN") + report.all("FAIL")) == (verdict != "ok"), report.text
    assert report.status == (verdict == "FAIL")


def test_it_knows_every_setting_that_the_library_reads(host):
    source = (ROOT / "src/base/settings_table.c").read_text()
    names = set(re.findall(r'\{"(KVFERRY_\w+)"', source))
    assert "KVFERRY_SECRET" in names
    report = examine(host, "--only settings", **dict.fromkeys(names, ""))
    assert not report.has("WARN", "no such setting"), report.text


def test_values_forge_no_line_and_secrets_stay_hidden(host):
    hidden = "correct-horse-battery-staple"
    variables = {"KVFERRY_SECRET": hidden, "KVFERRY_OBJ_SECRET_KEY": hidden}
    report = examine(host, "--only settings", NIXL_X="a\n  FAIL  \x1b[2J", **variables)
    assert hidden not in report.text
    report.expect("ok", r"KVFERRY_SECRET=\(hidden\)", r"NIXL_X=a\?  FAIL  \?\[2J")


def test_low_limits_are_told_with_their_cures(host):
    shell(host, "mount -t tmpfs -o size=1m tmpfs /dev/shm")
    shell(host, "echo 4096 16384 65536 > /proc/sys/net/ipv4/tcp_rmem")
    shell(host, "echo 128 > /proc/sys/net/core/somaxconn")
    report = examine(host, "--only limits", under="prlimit --nofile=200")
    report.expect(
        "WARN",
        "open files are limited to 200.*ulimit -n",
        "tcp_rmem lets a TCP buffer grow to 64 KiB.*sysctl -w",
        "/dev/shm has 1 MiB free.*--shm-size",
    )
    report.expect("note", "somaxconn is 128")


def test_help_names_the_exit_statuses():
    assert re.match(r"Usage: kvferry doctor.*exit status", output_of("doctor --help"), re.DOTALL)


@pytest.mark.parametrize(
    ("flags", "culprit"),
    [
        ("now", "'now'"),
        ("--fast", "--fast is not supported"),
        ("--connect", "--connect needs a value"),
        ("--connect --strict", "--connect needs a value"),
        ("--connect=", "needs a value"),
        ("--connect 127.0.0.1:http", "'http'"),
        ("--connect 127.0.0.1 --port 0", "not 0"),
        ("--connect 127.0.0.1 --listen", "different hosts"),
        ("--listen --port 65536", "'65536'"),
        ("--listen --only ucx", "must include routes"),
        ("--bind 127.0.0.1", "--bind needs --listen"),
        ("--port 1", "need --listen or --connect"),
        ("--timeout 0", "--timeout"),
        ("--only ucx,luck", "'luck'"),
        ("--backend ,", "--backend"),
    ],
)
def test_a_bad_command_line_is_refused_by_name(flags, culprit):
    result = run(f"doctor {flags}")
    assert (result.returncode, result.stdout) == (2, "")
    (complaint,) = result.stderr.splitlines()
    assert culprit in complaint
