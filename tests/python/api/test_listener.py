"""The two APIs' side of metadata exchange. tests/system/exchange covers the exchange itself."""

import socket
import threading

import pytest

import kvferry
from kvferry import nixl
from probes import run_script, until

HOST = "127.0.0.1"


@pytest.fixture
def listener(pool):
    with kvferry.Agent("listener", backends=["TCP"], listen=(HOST, 0)) as listener:
        listener.register(pool)
        yield listener


@pytest.fixture
def caller():
    with kvferry.Agent("caller", backends=["TCP"]) as caller:
        yield caller


def test_fetch_publish_and_withdraw(listener, caller, pool):
    at = (HOST, listener.listen_port)
    mine, unlisted = bytearray(b"mine"), bytearray(4)
    registration = caller.register(mine)
    caller.register(unlisted)
    caller.fetch("listener", at=at)
    caller.write(mine, "listener", kvferry.Blocks.of(pool[:4])).wait(30)
    assert pool[:4].tobytes() == b"mine"

    caller.publish(registration, at=at)
    listener.prepare(kvferry.Blocks.of(mine), peer="caller")
    with pytest.raises(kvferry.NotFoundError):
        listener.prepare(kvferry.Blocks.of(unlisted), peer="caller")
    caller.withdraw(at=at)
    with pytest.raises(kvferry.NotFoundError):
        listener.notify("caller", b"")


def test_failures_reach_the_caller(listener, caller):
    at = (HOST, listener.listen_port)
    assert caller.listen_port is None
    for error, cause, call in [
        (kvferry.NotFoundError, "somebody", lambda: caller.fetch("somebody", at=at)),
        (kvferry.InvalidError, "NIXL_ETCD_ENDPOINTS", caller.publish),
        (kvferry.InvalidError, "host", lambda: caller.publish(at=("", 1))),
        (TypeError, "host and port", lambda: caller.withdraw(at=f"{HOST}:1")),
        (kvferry.BackendError, str(at[1]), lambda: kvferry.Agent("second", listen=at)),
    ]:
        with pytest.raises(error, match=cause):
            call()
    caller.close()
    with pytest.raises(kvferry.ClosedError):
        caller.publish(at=at)


def test_closing_ends_a_fetch_and_frees_the_port(listener, caller):
    port = listener.listen_port
    listener.close()
    with socket.create_server((HOST, port)) as mute:
        closer = threading.Thread(target=lambda: (mute.accept(), caller.close()))
        closer.start()
        with pytest.raises(kvferry.ClosedError):
            caller.fetch("listener", at=(HOST, port))
        closer.join()


def test_nixl_reports_a_late_failure_once(listener):
    agent = nixl.nixl_agent("polling", nixl.nixl_agent_config(backends=["TCP"]))
    agent.fetch_remote_metadata("somebody", HOST, listener.listen_port)
    with pytest.raises(nixl.nixlNotFoundError, match="somebody"):
        until(lambda: agent.check_remote_metadata("somebody"))
    assert agent.check_remote_metadata("somebody") is False
    agent.fetch_remote_metadata("listener", HOST, listener.listen_port)
    until(lambda: agent.check_remote_metadata("listener"))


def test_nixl_listens_on_a_free_port_and_refuses_a_taken_one(caller, monkeypatch):
    monkeypatch.setenv("KVFERRY_LISTEN_ADDRESS", HOST)
    agent = nixl.nixl_agent("first", nixl.nixl_agent_config(True, True, 0, backends=["TCP"]))
    caller.publish(at=(HOST, agent.listen_port))
    assert agent.check_remote_metadata("caller")
    with pytest.raises(RuntimeError, match=str(agent.listen_port)):
        nixl.nixl_agent("second", nixl.nixl_agent_config(True, True, agent.listen_port))


def test_exit_and_fork_with_a_listener():
    result = run_script(f"""
        import os, sys, kvferry
        agent = kvferry.Agent("parent", backends=["TCP"], listen=("{HOST}", 0))
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0
        kvferry.Agent("other", backends=["TCP"]).fetch("parent", at=("{HOST}", agent.listen_port))
    """)
    assert (result.returncode, result.stderr) == (0, "")
