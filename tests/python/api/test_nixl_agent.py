import time

import numpy as np
import pytest

from kvferry import _core, nixl
from kvferry.nixl import nixl_agent, nixl_agent_config
from probes import peak_allocation, run_script, until
from remote import POOL_BYTES, TIMEOUT_S, Remote, on_every_route, pattern

BLOCK = 4096


def new_agent(name, backend="TCP", **config):
    return nixl_agent(name, nixl_agent_config(backends=[backend], **config))


def finish(agent, handle):
    until(lambda: agent.check_xfer_state(handle) == "DONE")


def whole(agent, pool, remote, operation="READ", **arguments):
    return agent.initialize_xfer(
        operation=operation,
        local_descs=agent.get_xfer_descs([(pool.ctypes.data, POOL_BYTES, 0)], "DRAM"),
        remote_descs=agent.get_xfer_descs([(remote.address, POOL_BYTES, 0)], "DRAM"),
        remote_agent=agent.add_remote_agent(remote.metadata),
        **arguments,
    )


@pytest.fixture
def agent(route, pool):
    agent = new_agent("local", route.backend, capture_telemetry=True)
    agent.register_memory([(pool.ctypes.data, POOL_BYTES, 0, "")], "DRAM")
    yield agent
    agent.agent._core.close()


@on_every_route
def test_pull_as_vllm_does(agent, remote, pool, route):
    name = agent.add_remote_agent(remote.metadata)
    assert name == b"remote"
    agent.make_connection(name)
    count = POOL_BYTES // BLOCK
    plain = np.array([(pool.ctypes.data + i * BLOCK, BLOCK, 0) for i in range(count)])
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", plain, "DRAM")
    far = agent.prep_xfer_dlist(name, np.array([(remote.address, BLOCK, 0, BLOCK, count)]), "cpu")
    order = np.arange(count, dtype=np.int32)
    handle = agent.make_prepped_xfer("READ", local, order, far, order[::-1], notif_msg="done")
    assert agent.transfer(handle) in ("PROC", "DONE")
    finish(agent, handle)

    assert np.array_equal(pool.reshape(count, -1), pattern().reshape(count, -1)[::-1])
    assert remote.call("receive", TIMEOUT_S).message == b"done"
    figures = agent.get_xfer_telemetry(handle)
    assert (figures.totalBytes, figures.descCount) == (POOL_BYTES, count)
    assert 0 < figures.postDuration <= figures.xferDuration
    assert 0 < figures.startTime <= time.monotonic_ns() // 1000
    duration, margin, method = agent.estimate_xfer_cost(handle)
    assert (duration > 0, margin >= 0, method) == (True, True, "ANALYTICAL_BACKEND")
    assert (agent.query_xfer_backend(handle), figures.route) == route
    agent.release_xfer_handle(handle)
    agent.release_dlist_handle(local)
    handle.release()
    with pytest.raises(nixl.nixlNotAllowedError, match="released"):
        agent.check_xfer_state(handle)


def test_only_prepared_requests_merge(agent, pool):
    rows = [(pool.ctypes.data + 8 * i, 8, 0) for i in range(4)]
    sides = [agent.prep_xfer_dlist(name, rows, "DRAM") for name in ("", "local")]
    halves = [agent.get_xfer_descs(half, "DRAM") for half in (rows[:2], rows[2:])]
    handles = [
        agent.make_prepped_xfer("WRITE", sides[0], [0, 1], sides[1], (2, 3)),
        agent.make_prepped_xfer("WRITE", sides[0], [0, 1], sides[1], (2, 3), skip_desc_merge=True),
        agent.initialize_xfer("WRITE", *halves, "local"),
    ]
    for handle in handles:
        agent.transfer(handle)
        finish(agent, handle)
    assert [agent.get_xfer_telemetry(handle).descCount for handle in handles] == [1, 2, 2]


def test_message_given_to_transfer_replaces_the_attached_one(agent, remote, pool):
    handle = whole(agent, pool, remote, "WRITE", notif_msg=b"first")
    for message in (b"", b"second", b""):
        agent.transfer(handle, message)
        finish(agent, handle)
    received = [remote.call("receive", TIMEOUT_S).message for _ in range(3)]
    assert received == [b"first", b"second", b"second"]
    assert not remote.call("contents").any()


def test_states_of_a_request(agent, remote, pool):
    handle = whole(agent, pool, remote)
    with pytest.raises(nixl.nixlNotPostedError, match=r"^NIXL_ERR_NOT_POSTED: \w"):
        agent.check_xfer_state(handle)
    remote.pause()
    assert agent.transfer(handle) == "PROC"
    assert peak_allocation(lambda: agent.check_xfer_state(handle)) == 0
    for call in (agent.transfer, agent.get_xfer_telemetry):
        with pytest.raises(nixl.nixlRepostActiveError):
            call(handle)
    remote.kill()
    with pytest.raises(nixl.nixlRemoteDisconnectError, match="remote"):
        finish(agent, handle)
    assert not agent.check_remote_metadata("remote")
    agent.release_xfer_handle(handle)

    with Remote("TCP") as restarted:
        handle = whole(agent, pool, restarted)
        agent.transfer(handle)
        finish(agent, handle)
    assert np.array_equal(pool, pattern())


def test_a_live_peers_namesake_is_not_allowed(agent, remote, pool):
    handle = whole(agent, pool, remote)
    with pytest.raises(nixl.nixlNotAllowedError, match="still alive"):
        agent.add_remote_agent(new_agent("remote").get_agent_metadata())
    agent.transfer(handle)
    finish(agent, handle)
    assert np.array_equal(pool, pattern())


def test_stall_is_a_disconnect(remote, pool, monkeypatch):
    monkeypatch.setenv("KVFERRY_STALL_TIMEOUT_MS", "200")
    agent = new_agent("impatient")
    agent.register_memory(np.array([(pool.ctypes.data, POOL_BYTES, 0)]), "DRAM")
    remote.pause()
    agent.transfer(handle := whole(agent, pool, remote))
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        finish(agent, handle)


def test_notifications_are_grouped_kept_and_consumed(agent):
    sender = new_agent("sender")
    sender.add_remote_agent(agent.get_agent_metadata())
    assert agent.get_new_notifs() == {}
    for message in (b"a-1", "b-2", b"last"):
        sender.send_notif("local", message, backend="TCP")
    until(lambda: agent.check_remote_xfer_done(b"sender", b"la"))
    assert agent.update_notifs() == {"sender": [b"a-1", b"b-2"]}
    assert not agent.check_remote_xfer_done("sender", b"2")
    assert agent.check_remote_xfer_done("sender", "2", tag_is_prefix=False)
    assert agent.notifs == {"sender": [b"a-1"]}

    many = [b"%d" % number for number in range(2000)]
    for message in many:
        agent.send_notif("local", message)
    received = []
    until(lambda: received.extend(agent.get_new_notifs().get("local", [])) or len(received) >= 2000)
    assert received == many


@pytest.mark.parametrize("route", ["ucx"], indirect=True)
def test_notifications_by_other_backends_wait_their_turn(route):
    sender, receiver = (nixl_agent(name, instantiate_all=True) for name in ("sender", "receiver"))
    sender.add_remote_agent(receiver.get_agent_metadata())
    for backend in ("UCX", "TCP"):
        sender.send_notif("receiver", backend, backend)
    assert until(lambda: receiver.get_new_notifs(["TCP"])) == {"sender": [b"TCP"]}
    assert until(receiver.get_new_notifs) == {"sender": [b"UCX"]}


def test_partial_metadata(agent, pool):
    extra = np.zeros(64, np.uint8)
    registered = agent.register_memory([(extra.ctypes.data, 64, 0, b"")], "DRAM")
    other = new_agent("other")
    with pytest.raises(nixl.nixlNotFoundError):
        other.add_remote_agent(agent.get_partial_agent_metadata(registered))
    other.add_remote_agent(
        agent.get_partial_agent_metadata(nixl.nixlRegDList(nixl.nixl_mem_t.DRAM_SEG))
    )
    assert other.check_remote_metadata("local")
    assert not other.check_remote_metadata("local", registered.trim())
    other.add_remote_agent(agent.get_partial_agent_metadata(registered))
    assert other.check_remote_metadata("local", registered.trim())
    for name in ("local", "local", "other"):
        other.remove_remote_agent(name)
    assert not other.check_remote_metadata("local")
    agent.deregister_memory(registered)
    with pytest.raises(nixl.nixlNotFoundError):
        agent.deregister_memory(registered)


def test_bad_calls_raise_nixls_classes(agent, pool):
    rows = [(pool.ctypes.data, 8, 0)]
    descs = agent.get_xfer_descs(rows, "DRAM")
    local, target = agent.prep_xfer_dlist("", descs), agent.prep_xfer_dlist("local", descs)
    pick = agent.make_prepped_xfer
    for error, cause, call in [
        (KeyError, "COPY", lambda: pick("COPY", None, None, None, None)),
        (KeyError, "GDS", lambda: pick("READ", local, [0], target, [0], backends=["GDS"])),
        (TypeError, "remote_xfer_side", lambda: pick("READ", local, [0], None, [0])),
        (nixl.nixlInvalidParamError, "42949", lambda: pick("READ", local, [2**32], target, [0])),
        (nixl.nixlInvalidParamError, "", lambda: pick("READ", local, [], target, [])),
        (nixl.nixlInvalidParamError, "", lambda: pick("READ", target, [0], local, [0])),
        (TypeError, "local_descs", lambda: agent.initialize_xfer("READ", rows, descs, "local")),
        (TypeError, "not a request", lambda: agent.transfer(local)),
        (TypeError, "handle", lambda: agent.transfer(None)),
        (TypeError, "mem_type", lambda: agent.prep_xfer_dlist("", rows)),
        (ValueError, "mem_type", lambda: agent.prep_xfer_dlist("", np.ones((1, 5), int))),
        (TypeError, "dereg_list", lambda: agent.deregister_memory(descs)),
        (nixl.nixlNotFoundError, "nobody", lambda: agent.prep_xfer_dlist("nobody", descs)),
        (nixl.nixlNotFoundError, "nobody", lambda: agent.send_notif("nobody", b"")),
        (nixl.nixlNotFoundError, "", lambda: agent.register_memory([(0, 8, 3, "")], "FILE")),
        (nixl.nixlMismatchError, "", lambda: agent.add_remote_agent(b"garbage")),
        (nixl.nixlNotFoundError, "PIGEON", lambda: agent.create_backend("PIGEON")),
        (nixl.nixlInvalidParamError, "TCP", lambda: agent.create_backend("TCP")),
        (TypeError, "strings", lambda: agent.create_backend("UCX", {"num_workers": 2})),
        (ValueError, "name", lambda: nixl_agent("")),
        (TypeError, "must be a nixl_thread_sync_t", lambda: nixl_agent_config(sync_mode=1)),
    ]:
        with pytest.raises(error) as caught:
            call()
        assert cause in str(caught.value)


def test_what_is_not_offered_says_so(agent):
    for call in [
        lambda: agent.query_memory([(0, 0, 0, "path")], "TCP", "FILE"),
        lambda: agent.prep_mem_view(agent.get_remote_descs([(0, 8, 0, "remote")], "DRAM")),
        lambda: agent.release_mem_view(1),
    ]:
        with pytest.raises(nixl.nixlNotSupportedError, match="does not offer"):
            call()


def test_a_report_needs_neither_telemetry_nor_the_end(remote, pool):
    agent = new_agent("quiet")
    registered = agent.register_memory([(pool.ctypes.data, POOL_BYTES, 0, "")], "DRAM")
    handle = whole(agent, pool, remote)
    with remote.paused():
        assert agent.transfer(handle) == "PROC"
        running = agent.get_xfer_report(handle)
    assert (running.bytes_done, running.transfer_ns) == (0, 0)
    finish(agent, handle)
    ended = agent.get_xfer_report(handle)
    assert ended.bytes_done == POOL_BYTES
    assert 0 < running.elapsed_ns < ended.elapsed_ns
    assert ended.bottleneck.endswith(".")
    agent.deregister_memory(registered)


@pytest.mark.parametrize("setting", ["", "No"])
def test_telemetry_that_nobody_asked_for(agent, pool, monkeypatch, setting):
    monkeypatch.setenv("NIXL_TELEMETRY_ENABLE", setting)
    quiet = new_agent("quiet")
    descs = quiet.register_memory([(pool.ctypes.data, 8, 0, "")], "DRAM").trim()
    with pytest.raises(nixl.nixlNoTelemetryError):
        quiet.get_xfer_telemetry(quiet.initialize_xfer("READ", descs, descs, "quiet"))


def test_a_request_keeps_its_telemetry_when_exporters_are_off(remote, pool, monkeypatch, tmp_path):
    monkeypatch.setenv("NIXL_TELEMETRY_ENABLE", "n")
    monkeypatch.setenv("NIXL_TELEMETRY_DIR", str(tmp_path))
    agent = new_agent("quiet", capture_telemetry=True)
    registered = agent.register_memory([(pool.ctypes.data, POOL_BYTES, 0, "")], "DRAM")
    handle = whole(agent, pool, remote)
    agent.transfer(handle)
    finish(agent, handle)
    agent.deregister_memory(registered)
    assert agent.get_xfer_telemetry(handle).totalBytes == POOL_BYTES
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("polled", [False, True])
def test_releasing_warns_if_it_cancels_an_unpolled_request(agent, remote, pool, caplog, polled):
    handle = whole(agent, pool, remote, "WRITE")
    agent.transfer(handle)
    finish(agent, handle)
    with remote.paused():
        assert agent.transfer(handle) == "PROC"
        if polled:
            assert agent.check_xfer_state(handle) == "PROC"
        agent.release_xfer_handle(handle)
    assert caplog.text.count("without being polled") == (not polled)


def test_unknown_backends_and_parameters_are_passed_over_aloud(caplog):
    agent = new_agent("lenient", "PIGEON")
    assert agent.backends == {}
    with pytest.raises(nixl.nixlInvalidParamError):
        agent.get_agent_metadata()
    params = agent.get_plugin_params("TCP") | {"colour": "blue"}
    agent.create_backend("TCP", params)
    assert agent.get_backend_params("TCP") == params
    assert agent.get_backend_mem_types("TCP") == agent.get_plugin_mem_types("TCP")
    assert agent.get_plugin_mem_types("TCP") == ["DRAM_SEG", "VRAM_SEG"]
    assert (agent.get_plugin_params("PIGEON"), agent.get_plugin_mem_types("PIGEON")) == ({}, [])
    assert "PIGEON" in caplog.text
    assert "colour" in caplog.text


@pytest.mark.parametrize("route", ["ucx"], indirect=True)
def test_default_backend_is_ucx_and_takes_num_threads(route):
    agent = nixl_agent("threaded", nixl_agent_config(num_threads=2))
    assert agent.backend_options == {"UCX": {"num_threads": "2"}}


def test_default_backend_without_ucx_is_tcp(monkeypatch, caplog):
    listing = [
        ("UCX", "", "", "libucp is missing", 1, False),
        ("TCP", "", "", None, 1, False),
        None,
    ]
    monkeypatch.setattr(_core, "backend_describe", listing.__getitem__)
    assert list(nixl_agent("plain").backends) == ["TCP"]
    assert "libucp is missing" in caplog.text


def test_a_backend_that_is_installed_but_unusable(tmp_path, monkeypatch):
    (tmp_path / "libkvferry_plugin_broken.so").write_text("not a library")
    monkeypatch.setenv("KVFERRY_PLUGIN_DIR", str(tmp_path))
    result = run_script("""
        import kvferry.nixl
        (broken,) = [each for each in kvferry.backends() if each.name == "BROKEN"]
        agent = kvferry.nixl.nixl_agent("hopeful", kvferry.nixl.nixl_agent_config(backends=[]))
        print(bool(broken.unavailable), "BROKEN" in agent.get_plugin_list())
        agent.create_backend("BROKEN")
    """)
    assert result.stdout == "True False\n"
    assert "nixlBackendError: NIXL_ERR_BACKEND: backend BROKEN cannot be used" in result.stderr
