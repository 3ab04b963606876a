"""In each environment, every route works or gives an error that names the cure."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

TIMEOUT_S = 120
ROUTES = {
    "shared_memory": "shared_memory",
    "tcp": "relay",
    "ucx": "relay",
    "spray": "relay",
    "posix": "storage",
}
NETWORK_ROUTES = [route for route in ROUTES if route != "posix"]
ENVIRONMENT = {
    **{k: v for k, v in os.environ.items() if not k.startswith(("UCX_", "KVFERRY_", "NIXL_"))},
    "UCX_NET_DEVICES": "lo",
    "KVFERRY_UCX_OWN_TCP": "0",
    "KVFERRY_TCP_INTERFACES": "lo",
    "KVFERRY_SPRAY_INTERFACES": "lo",
    "KVFERRY_SPRAY_WIRE": "udp",
    "OPENBLAS_NUM_THREADS": "1",
}
UNSHARE = ["unshare"] + (["--map-root-user"] if os.geteuid() else [])
OWN_PIDS_AND_IPC = [*UNSHARE, "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"]
FILL_SHM = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && echo >/dev/shm/full && exec "$@"'
FULL_DEV_SHM = [*UNSHARE, "--mount", "sh", "-c", FILL_SHM, "sh"]


class Tenant:
    """Its methods are the functions of tenant.py."""

    def __init__(self, launcher, log):
        self._log = log
        command = [*launcher, sys.executable, Path(__file__).with_name("tenant.py")]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, text=True, env=ENVIRONMENT
        )

    def ask(self, name, *arguments):
        print(json.dumps([name, *arguments]), file=self.process.stdin, flush=True)

    def has_answered(self):
        return bool(select.select([self.process.stdout], [], [], 0.01)[0])

    def answer(self):
        line = self.process.stdout.readline()
        assert line, self.log()
        return json.loads(line)

    def __getattr__(self, name):
        def call(*arguments):
            self.ask(name, *arguments)
            return self.answer()

        return call

    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def invite(self, route):
        return None if route == "posix" else self.serve(route)

    def exit(self):
        self.process.stdin.close()
        return self.process.wait(TIMEOUT_S)

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(launcher=()):
            if launcher:
                probe = subprocess.run([*launcher, "true"], capture_output=True, text=True)
                if probe.returncode:
                    pytest.skip(f"cannot make namespaces: {probe.stderr}")
            tenant = Tenant(launcher, stack.enter_context(tempfile.TemporaryFile()))
            stack.enter_context(tenant.process)
            stack.callback(tenant.process.kill)
            return tenant

        yield start


def expect_every_route_to_work(initiator, target):
    for route, reported in ROUTES.items():
        outcome = initiator.move(route, target.invite(route))
        assert outcome.get("route") == reported, (route, outcome)
    assert (initiator.exit(), target.exit()) == (0, 0)


@pytest.mark.parametrize(
    "confinement",
    [
        "drop_root",
        "pin_to_one_core",
        "forbid_locked_memory",
        "deny_io_uring",
        "deny_pidfds",
        "interrupt_constantly",
    ],
)
def test_every_route_works_between_confined_processes(start, confinement):
    initiator, target = start(), start()
    initiator.confine(confinement)
    target.confine(confinement)
    expect_every_route_to_work(initiator, target)


@pytest.mark.parametrize("launcher", [OWN_PIDS_AND_IPC, FULL_DEV_SHM], ids=["pid_ipc", "dev_shm"])
def test_every_route_works_between_containers(start, launcher):
    expect_every_route_to_work(start(launcher), start(launcher))


def test_telemetry_in_a_full_dev_shm_names_the_cure(start, tmp_path):
    tenant = start([*FULL_DEV_SHM[:1], "--net", *FULL_DEV_SHM[1:]])
    tenant.set_variables({"NIXL_TELEMETRY_ENABLE": "y", "NIXL_TELEMETRY_EXPORTER": "prometheus"})
    assert "NIXL_TELEMETRY_MULTIPROC_DIR" in tenant.move("posix", None)["error"]
    tenant.set_variables(
        {"NIXL_TELEMETRY_EXPORTER": "prometheus_mp", "NIXL_TELEMETRY_MULTIPROC_DIR": str(tmp_path)}
    )
    assert tenant.move("posix", None)["route"] == "storage"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_every_route_works_between_two_users(start):
    initiator, target = start(), start()
    initiator.confine("drop_root")
    expect_every_route_to_work(initiator, target)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_progress_threads_leave_a_pinned_callers_core(start):
    tenant = start()
    tenant.confine("pin_to_one_core")
    tenant.serve("tcp")
    assert set(tenant.cpus_of_progress_threads()) == {len(os.sched_getaffinity(0))}


def test_without_io_uring_files_say_what_they_use_and_insisting_names_the_cure(start):
    tenant = start()
    tenant.confine("deny_io_uring")
    assert "thread pool, since io_uring is denied" in tenant.move("posix", None)["reason"]
    assert "engine=threads" in tenant.move("posix", None, {"engine": "uring"})["error"]


@pytest.mark.parametrize("route", ROUTES)
def test_too_few_files_name_the_limit(start, route):
    initiator, target = start(), start()
    rendezvous = target.invite(route)
    initiator.move(route, rendezvous)  # loads the plugin
    # In the gap, SPRAY only opens one socket after another.
    counts = [*range(12), *range(64, 96)] if route == "spray" else range(96)
    for count in counts:
        outcome = initiator.move_with_few_files(count, route, rendezvous)
        if outcome.get("route") == ROUTES[route]:
            break
        assert "ulimit -n" in outcome.get("error", outcome.get("reason")), (count, outcome)
    else:
        pytest.fail("it never had enough")
    assert initiator.exit() == 0


def move_while_the_target_lacks_files(initiator, target, count):
    """Returns when the move has ended, or the target has named the limit, with its new log."""
    logged = len(target.log())
    target.allow_more_files(count)
    initiator.ask("move_to_the_last_met")
    while not initiator.has_answered() and "ulimit -n" not in target.log()[logged:]:
        assert target.process.poll() is None, target.log()
    target.allow_all_files()
    return target.log()[logged:]


@pytest.mark.parametrize("route", ["shared_memory", "tcp", "ucx", "spray"])
def test_a_target_with_too_few_files_names_the_limit_and_recovers(start, route):
    initiator, target = start(), start()
    rendezvous = target.serve(route)
    for count in [0, 1, 2, 3, 0]:  # the peers of earlier rounds stay connected
        initiator.meet(route, rendezvous)
        log = move_while_the_target_lacks_files(initiator, target, count)
        assert initiator.answer().get("route") == ROUTES[route] or "ulimit -n" in log, (count, log)
        assert "route" in initiator.move_to_the_last_met()


@pytest.mark.parametrize("count", [1, 2])
def test_ucx_recovers_after_lacking_files_for_the_whole_of_its_first_connection(start, count):
    initiator, target = start(), start()
    rendezvous = target.serve("ucx")
    initiator.meet("ucx", rendezvous | {"port": None})
    target.allow_more_files(count)
    outcome = initiator.move_to_the_last_met()
    target.allow_all_files()
    assert "route" in outcome or "ulimit -n" in target.log(), outcome
    initiator.meet("ucx", rendezvous)
    assert "UCX over tcp" in initiator.move_to_the_last_met()["reason"]


@pytest.mark.parametrize("has_handlers", [False, True])
def test_agents_leave_every_signal_as_it_was(start, has_handlers):
    tenant = start()
    if has_handlers:
        tenant.handle_signals()
    before = tenant.signal_handling()
    for route, reported in ROUTES.items():
        assert tenant.move(route, tenant.invite(route))["route"] == reported
    assert tenant.signal_handling() == before


def test_ucx_keeps_the_signal_that_the_user_gives_it(start):
    tenant = start()
    tenant.set_variables({"UCX_DEBUG_SIGNO": "SIGUSR2"})
    before = tenant.signal_handling()
    tenant.serve("ucx")
    after = tenant.signal_handling()
    assert [key for key in before if before[key] != after[key]] == [str(signal.SIGUSR2.value)]


def test_a_forked_child_uses_its_own_agent_and_leaves_the_parent_working(start):
    initiator, target = start(), start()
    for route, reported in ROUTES.items():
        child, parent = initiator.move_around_a_fork(route, target.invite(route))
        assert all("ClosedError" in text and "fork" in text for text in child["refusals"]), child
        assert (child.get("route"), child["exit_status"]) == (reported, 0), child
        assert parent["route"] == reported


def test_ctrl_c_ends_each_wait_and_the_request_goes_on(start):
    initiator, target = start(), start()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for route in NETWORK_ROUTES:
            initiator.meet(route, target.serve(route))
            initiator.move_to_the_last_met()
            with target.frozen():
                outcomes = initiator.press_ctrl_c_during_waits(silent.getsockname()[1])
            assert outcomes == ["KeyboardInterrupt: "] * 3
            assert initiator.finish_request()["route"] == ROUTES[route]


@pytest.mark.parametrize("target_is_frozen", [False, True])
def test_the_interpreter_exits_cleanly_with_requests_in_flight(start, target_is_frozen):
    initiator, target, successor = start(), start(), start()
    rendezvous_by_route = {route: target.invite(route) for route in ROUTES}
    for route, rendezvous in rendezvous_by_route.items():
        initiator.meet(route, rendezvous)
        assert initiator.move_to_the_last_met()["route"] == ROUTES[route]
    with target.frozen() if target_is_frozen else contextlib.nullcontext():
        initiator.start_requests(32)
        assert initiator.exit() == 0
    assert "Traceback" not in initiator.log()
    for route, rendezvous in rendezvous_by_route.items():
        assert successor.move(route, rendezvous)["route"] == ROUTES[route]
