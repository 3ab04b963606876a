"""Processes that are started apart, and meet by ASIO or through a real etcd."""

import json
import signal
import socket
import subprocess
from contextlib import ExitStack

import pytest
from installed_command import COMMAND, TIMEOUT_S, environment
from network_hosts import ENVIRONMENT, Network, why_unavailable
from store_servers import ETCD, Etcd, reserve_port

ONE_ROW = (
    "bench --backend=TCP --num_iter=16 --max_block_size=4096 --check_consistency --blocking"
    " --format=json"
)
ENDLESS = "--warmup_iter=2000000000 --format=csv"


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(flags, host=None, **variables):
            command = [COMMAND, *f"{ONE_ROW} {flags}".split()]
            process = subprocess.Popen(
                host.inside(*command) if host else command,
                env=(ENVIRONMENT if host else environment(KVFERRY_LISTEN_ADDRESS="127.0.0.1"))
                | {"KVFERRY_SAME_HOST": "0", **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture(scope="module")
def etcd():
    server = Etcd()
    server.start()
    yield server
    server.close()


@pytest.fixture
def port():
    with reserve_port() as holder:
        yield holder.getsockname()[1]


@pytest.fixture
def asio(port):
    return f"--runtime_type=ASIO --asio_port={port}"


@pytest.fixture
def by_etcd(etcd, tmp_path):
    return f"--etcd_endpoints=http://{etcd.endpoint} --benchmark_group={tmp_path.name}"


@pytest.fixture(params=["asio", "by_etcd"])
def meeting(request):
    return request.getfixturevalue(request.param)


def waiting(process):
    assert any("waiting for" in line for line in process.stderr)
    return process


def only_row(*processes):
    outputs = [process.communicate(timeout=TIMEOUT_S) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    (printed,) = [stdout for stdout, _ in outputs if stdout]
    (row,) = json.loads(printed)
    return row


def complaint(process, status=1):
    assert process.wait(TIMEOUT_S) == status
    return process.stderr.read()


def test_the_first_to_come_is_the_initiator(start, meeting):
    first, second = waiting(start(meeting)), start(meeting)
    assert "joined as target" in complaint(second, status=0)
    assert only_row(first)["limit_kind"] == "socket"


def test_a_peer_that_never_comes(start, meeting):
    assert "within 1 s (--peer_timeout)" in complaint(start(f"{meeting} --peer_timeout=1"))


def test_different_flags_are_named_on_both_sides(start, meeting):
    for process in [start(f"{meeting} --op_type={op}") for op in ("READ", "WRITE")]:
        text = complaint(process, status=2)
        assert "--op_type=READ" in text
        assert "--op_type=WRITE" in text


@pytest.mark.parametrize(
    ("victim", "blow"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (0, signal.SIGSTOP)]
)
def test_a_peer_that_dies_or_freezes(start, asio, victim, blow):
    timeout = "--peer_timeout=3" if blow == signal.SIGSTOP else ""
    processes = waiting(start(f"{asio} {ENDLESS}")), start(f"{asio} {ENDLESS} {timeout}")
    assert processes[0].stdout.readline().startswith("version")
    processes[victim].send_signal(blow)
    assert ["initiator", "target"][victim] in complaint(processes[1 - victim])


def test_a_stranger_at_the_port_is_passed_over(start, asio, port):
    first = waiting(start(asio))
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert only_row(first, start(asio))["block_size"] == 4096


def test_a_port_that_another_program_holds(start):
    with socket.create_server(("127.0.0.1", 0)) as other:
        flags = f"--runtime_type=ASIO --asio_port={other.getsockname()[1]} --peer_timeout=1"
        assert "no kvferry bench answered" in complaint(start(flags))


def test_four_that_start_at_once_find_their_ranks_and_leave_no_keys(start, etcd, by_etcd, tmp_path):
    flags = f"{by_etcd} --num_initiator_dev=2 --num_target_dev=2"
    row = only_row(*[start(flags) for _ in range(4)])
    assert row["aggregate_gb_per_s"] > row["gb_per_s"]
    assert not [key for key in etcd.entries() if tmp_path.name in key and key.endswith("metadata")]


def test_keys_of_a_crashed_run_do_not_confuse_the_next(start, etcd, by_etcd, tmp_path):
    crashed = waiting(start(by_etcd))
    crashed.kill()
    crashed.wait()
    assert any(tmp_path.name in key for key in etcd.entries())
    assert only_row(start(by_etcd), start(by_etcd))["block_size"] == 4096


def test_groups_keep_runs_apart(start, by_etcd):
    runs = {op: f"{by_etcd}-{op} --op_type={op}" for op in ("READ", "WRITE")}
    firsts = {op: waiting(start(flags)) for op, flags in runs.items()}
    for op, flags in runs.items():
        assert only_row(firsts[op], start(flags))["op_type"] == op


def test_an_etcd_that_is_down(start, port):
    text = complaint(start(f"--etcd_endpoints=127.0.0.1:{port}"))
    assert "cannot use --etcd_endpoints" in text


@pytest.mark.parametrize(("runtime", "address"), [("ASIO", ""), ("ETCD", ""), ("ETCD", "0.0.0.0")])
def test_two_hosts(start, runtime, address, tmp_path):
    if why := why_unavailable():
        pytest.skip(f"cannot make network namespaces: {why}")
    with Network() as network:
        near, far = network.add_host(), network.add_host()
        network.connect(near, "10.9.0.1/24", far, "10.9.0.2/24")
        flags = "--runtime_type=ASIO --asio_address=10.9.0.1"
        if runtime == "ETCD":
            url = "http://10.9.0.2:2379"
            flags = f"--etcd_endpoints={url}"
            urls = [f"--{kind}-client-urls={url}" for kind in ("listen", "advertise")]
            command = far.inside(ETCD, f"--data-dir={tmp_path}/etcd", *urls)
            server = network.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
            network.callback(server.kill)
            assert any(b"serving" in line for line in server.stderr)
        row = only_row(
            *[start(flags, host, KVFERRY_LISTEN_ADDRESS=address) for host in (far, near)]
        )
    assert (row["route"], row["limit_kind"]) == ("relay", "socket")
