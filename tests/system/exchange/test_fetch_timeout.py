"""Fetching a peer that starts later, or never."""

import contextlib
import math
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from store_servers import TIMEOUT_S, Etcd, reserve_port

import kvferry


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    for name in ("NIXL_ETCD_ENDPOINTS", "NIXL_TCPSTORE_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KVFERRY_TCP_INTERFACES", "lo")
    monkeypatch.setenv("KVFERRY_FETCH_TIMEOUT_MS", "1")


def agent(name, **more):
    return kvferry.Agent(name, backends=["TCP"], **more)


@pytest.mark.parametrize("timeout", [TIMEOUT_S, math.inf])
def test_a_fetch_outlasts_the_default_until_the_listener_starts(timeout):
    with reserve_port() as holder, ThreadPoolExecutor() as threads, agent("early") as early:
        at = holder.getsockname()
        with pytest.raises(kvferry.DisconnectedError, match=rf"127\.0\.0\.1:{at[1]}.*refused"):
            early.fetch("late", at=at)
        fetching = threads.submit(early.fetch, "late", at=at, timeout=timeout)
        time.sleep(0.2)
        assert not fetching.done()
        with agent("late", listen=at):
            fetching.result()


def test_a_fetch_waits_for_etcd_and_then_for_the_key(monkeypatch):
    with contextlib.closing(Etcd()) as etcd:
        monkeypatch.setenv(etcd.setting, etcd.endpoint)
        with ThreadPoolExecutor() as threads, agent("early") as early, agent("late") as late:
            fetching = threads.submit(early.fetch, "late", timeout=TIMEOUT_S)
            etcd.start()
            time.sleep(0.3)
            assert not fetching.done()
            late.publish()
            fetching.result()


def test_a_silent_listener_gets_no_more_than_the_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent, agent("early") as early:
        with pytest.raises(kvferry.DisconnectedError, match="did not answer within 1000 ms"):
            early.fetch("late", at=silent.getsockname(), timeout=0.1)
        for wrong in -1, math.nan:
            with pytest.raises(ValueError, match="timeout must be"):
                early.fetch("late", at=silent.getsockname(), timeout=wrong)


def test_ctrl_c_ends_a_fetch_that_has_no_limit():
    ctrl_c = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with reserve_port() as holder, agent("early") as early:

        def fetch_until_interrupted():
            ctrl_c.start()
            early.fetch("late", at=holder.getsockname(), timeout=math.inf)

        with pytest.raises(KeyboardInterrupt):
            fetch_until_interrupted()
    signal.signal(signal.SIGINT, before)


def test_errors_name_all_that_was_tried(monkeypatch):
    with reserve_port() as first, reserve_port() as second:
        ports = [one.getsockname()[1] for one in (first, second)]
        monkeypatch.setenv(Etcd.setting, ",".join(f"127.0.0.1:{port}" for port in ports))
        with agent("early") as early:
            with pytest.raises(
                kvferry.DisconnectedError, match=rf"tried .*127\.0\.0\.1:{ports[0]}"
            ):
                early.fetch("late", at=("localhost", ports[0]), timeout=0)
            with pytest.raises(kvferry.DisconnectedError) as failure:
                early.fetch("late", timeout=0)
    assert all(f"etcd at http://127.0.0.1:{port}" in str(failure.value) for port in ports)
