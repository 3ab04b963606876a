import gc
import pickle
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

from kvferry import nixl
from kvferry.nixl import _bindings, nixlAgent, nixlAgentConfig, nixlRegDList, nixlXferDList
from probes import until
from remote import POOL_BYTES, pattern


def new_agent(name, **config):
    return nixl.nixl_agent(name, nixl.nixl_agent_config(**{"backends": ["TCP"], **config}))


def loopback_request(agent, pool):
    address = pool.ctypes.data
    agent.register_memory([(address, POOL_BYTES, 0, "")], "DRAM")
    local = agent.prep_xfer_dlist("", [(address, 8, 0)], "DRAM")
    target = agent.prep_xfer_dlist(agent.name, [(address + 8, 8, 0)], "DRAM")
    return agent.make_prepped_xfer("WRITE", local, [0], target, [0])


def test_a_transfer_with_the_low_level_calls_alone(remote, pool):
    low = nixlAgent(
        "low", nixlAgentConfig(True, False, 0, _bindings.NIXL_THREAD_SYNC_RW, 1, 0, 1, True)
    )
    params, mem_types = low.getPluginParams("TCP")
    backend = low.createBackend("TCP", params)
    assert low.getBackendParams(backend) == (params, mem_types)
    regions = nixlRegDList(nixl.DRAM_SEG, [(pool.ctypes.data, POOL_BYTES, 0, "")])
    assert low.registerMem(regions, [backend]) == nixl.NIXL_SUCCESS
    theirs = np.array([(remote.address, POOL_BYTES, 0, POOL_BYTES, 1)])
    name = low.loadRemoteMD(remote.metadata)
    local = low.prepXferDlist(regions.trim())
    target = low.prepXferDlist(name, nixl.DRAM_SEG, descs=theirs, backend=[backend])
    request = low.makeXferReq(
        nixl.NIXL_READ, local, [0], remote_indices=[0], remote_side=target, backend=[backend]
    )
    assert low.postXferReq(notif_msg="read", reqh=request) in (0, 1)
    until(lambda: low.getXferStatus(request) == nixl.NIXL_SUCCESS)

    assert np.array_equal(pool, pattern())
    assert remote.call("receive", 30).message == b"read"
    assert low.getXferTelemetry(request).totalBytes == POOL_BYTES
    assert low.queryXferBackend(request) == backend
    assert low.releaseXferReq(request) == low.releasedDlistH(local) == nixl.NIXL_SUCCESS
    nothing = nixlXferDList(nixl.DRAM_SEG)
    statuses = [low.checkRemoteMD(name, nothing), low.invalidateRemoteMD(name)]
    statuses += [low.checkRemoteMD(name, nothing), low.invalidateRemoteMD(name)]
    assert statuses == [nixl.NIXL_SUCCESS] * 2 + [nixl.NIXL_ERR_NOT_FOUND] * 2


def test_get_notifs_gives_a_merged_copy():
    low = new_agent("echo").agent
    low.genNotif("echo", "new")
    old = {"echo": [b"old"]}
    merged = until(lambda: (result := low.getNotifs(old)) != old and result)
    assert (merged, old) == ({"echo": [b"old", b"new"]}, {"echo": [b"old"]})


def test_wrong_handles_and_arguments_are_refused(pool):
    agent, other = new_agent("owner"), new_agent("other")
    handle = loopback_request(agent, pool)
    low, number = agent.agent, handle._handle
    unready = nixlAgent.__new__(nixlAgent)
    for error, cause, call in [
        (nixl.nixlNotAllowedError, "another agent", lambda: other.transfer(handle)),
        (nixl.nixlNotAllowedError, "released", lambda: low.getXferStatus(0)),
        (
            nixl.nixlInvalidParamError,
            "backends",
            lambda: low.getNotifs({}, [other.backends["TCP"]]),
        ),
        (TypeError, "not a prepared list", lambda: low.releasedDlistH(number)),
        (TypeError, "must be int", lambda: low.postXferReq(handle)),
        (TypeError, "must be int", lambda: low.postXferReq([])),
        (TypeError, "lacks the argument 'reqh'", lambda: low.postXferReq(notif_msg="")),
        (TypeError, "repeated argument 'reqh'", lambda: low.postXferReq(number, reqh=number)),
        (TypeError, "takes 2", lambda: low.postXferReq(number, "", "")),
        (TypeError, "initialized", lambda: unready.getXferStatus(number)),
        (TypeError, "pickle", lambda: pickle.dumps(handle)),
    ]:
        with pytest.raises(error, match=cause):
            call()
    agent.transfer(handle)
    until(lambda: agent.check_xfer_state(handle) == "DONE")


def test_the_low_level_class_is_looked_up_at_construction():
    with mock.patch.object(_bindings, "nixlAgent", wraps=nixlAgent) as spy:
        new_agent("spied", sync_mode=nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_RW)
    assert spy.call_args.args[1].syncMode == _bindings.NIXL_THREAD_SYNC_RW


def test_calls_go_to_a_replaced_agent(pool):
    agent = new_agent("swapped", backends=[])
    agent.agent = spy = mock.Mock(wraps=nixlAgent("swapped", nixlAgentConfig()))
    agent.create_backend("TCP")
    pool[:8] = 7
    handle = loopback_request(agent, pool)
    agent.transfer(handle)
    until(lambda: agent.check_xfer_state(handle) == "DONE")
    assert (pool[8:16] == 7).all()
    handle = None
    assert {call[0] for call in spy.mock_calls} == {
        *("createBackend", "getBackendParams", "registerMem", "prepXferDlist", "releasedDlistH"),
        *("makeXferReq", "postXferReq", "getXferStatus", "releaseXferReq"),
    }


def test_a_handle_keeps_its_agent_and_releases_once(pool):
    agent = new_agent("short-lived")
    handle, low = loopback_request(agent, pool), weakref.ref(agent.agent)
    del agent
    gc.collect()
    assert repr(handle) == f"nixl_xfer_handle({handle._handle:#x}, released=False)"
    with mock.patch.object(low(), "releaseXferReq", wraps=low().releaseXferReq) as spy:
        handle.release()
        handle.release()
    assert spy.call_count == 1
    del handle, spy
    gc.collect()
    assert low() is None


def test_dropping_a_running_request_cancels_it_aloud(remote, pool):
    agent = new_agent("careless")
    ours = agent.register_memory([(pool.ctypes.data, POOL_BYTES, 0, "")], "DRAM").trim()
    theirs = agent.get_xfer_descs([(remote.address, POOL_BYTES, 0)], "DRAM")
    handle = agent.initialize_xfer("READ", ours, theirs, agent.add_remote_agent(remote.metadata))
    remote.pause()
    assert agent.transfer(handle) == "PROC"
    with pytest.warns(RuntimeWarning, match="dropped"):
        del handle


def test_a_request_runs_no_other_python_and_leaves_nothing_behind(pool):
    agent = new_agent("lean")
    rows = agent.register_memory(
        [(pool.ctypes.data + at, 8, 0, "") for at in (0, 8)], "DRAM"
    ).trim()
    local, target = agent.prep_xfer_dlist("", rows), agent.prep_xfer_dlist("lean", rows)

    def request():
        handle = agent.make_prepped_xfer("READ", local, [0], target, [1])
        agent.transfer(handle)
        while agent.check_xfer_state(handle) != "DONE":
            pass
        agent.release_xfer_handle(handle)

    called = set()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_name))
    request()
    sys.setprofile(None)
    assert called == {
        "request",
        "make_prepped_xfer",
        "transfer",
        "check_xfer_state",
        "release_xfer_handle",
    }
    before = sys.getallocatedblocks()
    for _ in range(2000):
        request()
    assert sys.getallocatedblocks() - before < 200
