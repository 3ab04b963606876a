import ctypes
import gc
import os
import pickle
import resource
import sys
import time
from subprocess import PIPE, Popen

import numpy as np
import pytest

import kvferry
from kvferry.nixl import _utils
from probes import run_script
from remote import POOL_BYTES, on_every_route, pattern


def is_mapped(address):
    with open("/proc/self/maps") as maps:
        return any(line.startswith(f"{address:x}-") and "memfd:kvferry" in line for line in maps)


@pytest.mark.parametrize("nbytes", [1, 4097, (2 << 20) + 5])
def test_it_is_zeroed_writable_and_freed_with_its_last_user(nbytes):
    memory = kvferry.allocate(nbytes)
    array = np.frombuffer(memory, np.uint8)
    address = array.ctypes.data
    assert (len(memory), address % 4096, array.any()) == (nbytes, 0, False)
    memory[-1:] = b"\x07"
    del memory
    assert array[-1] == 7
    assert is_mapped(address)
    del array
    gc.collect()
    assert not is_mapped(address)


def test_bad_sizes_are_refused_at_once():
    for nbytes in (0, -1):
        with pytest.raises(kvferry.InvalidError, match=f"{nbytes} bytes"):
            kvferry.allocate(nbytes)
    for nbytes in (1 << 46, 1 << 70):
        with pytest.raises(MemoryError, match=f"{nbytes} bytes"):
            kvferry.allocate(nbytes)
    with pytest.raises(TypeError):
        kvferry.allocate(1.5)


@on_every_route
def test_one_allocated_side_is_enough_on_one_host(route, agent, peer, remote):
    array = np.frombuffer(kvferry.allocate(POOL_BYTES), np.uint8)
    with agent.register(array), agent.read(array, peer, remote.span()) as request:
        request.wait(30)
        assert request.report().route == ("relay" if route.name == "relay" else "mapped")
    assert np.array_equal(array, pattern())


def test_a_request_may_mix_allocated_and_other_memory(agent, peer, remote, pool):
    half = POOL_BYTES // 2
    array = np.frombuffer(kvferry.allocate(half), np.uint8)
    blocks = kvferry.Blocks([(array.ctypes.data, half, 0), (pool.ctypes.data, half, 0)])
    with agent.register(array):
        request = agent.read(blocks, peer, remote.blocks(half))
        request.wait(30)
    assert "two copies" in request.report().route_reason
    assert np.array_equal(np.concatenate([array, pool[:half]]), pattern())


def test_requests_that_need_no_answer_do_not_stall(route):
    theirs, ours = kvferry.allocate(16 << 20), bytearray(16 << 20)
    with (
        kvferry.Agent("target", backends=["TCP"]) as target,
        kvferry.Agent("initiator", backends=["TCP"], stall_timeout=0.5) as agent,
    ):
        target.register(theirs)
        agent.register(ours)
        peer = agent.add_peer(target.metadata())
        requests = [agent.read(ours, peer, kvferry.Blocks.of(theirs)) for _ in range(32)]
        end = time.monotonic() + 1.2
        while time.monotonic() < end:
            for request in requests:
                request.wait(30)
                request.repost()
        for request in requests:
            request.wait(30)
            assert request.report().route == "mapped"


def test_a_refused_allocation_leaves_the_others_mapped(agent, peer, remote):
    def route_into(memory):
        with agent.read(memory, peer, remote.span()) as request:
            request.wait(30)
            assert memory == pattern().tobytes()
            return request.report().route

    first, second = kvferry.allocate(POOL_BYTES), kvferry.allocate(POOL_BYTES)
    with agent.register(first, second):
        assert route_into(first) == "mapped"
        limits = resource.prlimit(remote.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(remote.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        assert route_into(second) == "shared_memory"
        assert route_into(first) == "mapped"


def test_a_peer_that_has_become_another_program_holds_up_no_deregistration(route):
    script = """
import os, pickle, sys, kvferry
metadata, blocks = pickle.load(sys.stdin.buffer)
agent, ours = kvferry.Agent("initiator", backends=["TCP"]), bytearray(4096)
agent.register(ours)
request = agent.read(ours, agent.add_peer(metadata), blocks)
request.wait(30)
print(request.report().route, flush=True)
os.execvp("cat", ["cat"])
"""
    memory = kvferry.allocate(4096)
    with (
        kvferry.Agent("target", backends=["TCP"]) as agent,
        Popen([sys.executable, "-c", script], stdin=PIPE, stdout=PIPE, bufsize=0) as peer,
    ):
        registration = agent.register(memory)
        peer.stdin.write(pickle.dumps((agent.metadata(), kvferry.Blocks.of(memory))))
        assert peer.stdout.readline() == b"mapped\n"
        peer.stdin.write(b"cat runs\n")
        assert peer.stdout.readline() == b"cat runs\n"
        registration.close()


def test_memory_that_is_freed_too_early_lasts_until_it_is_deregistered(agent, peer, remote):
    address = _utils.malloc_passthru(POOL_BYTES)
    raw = (ctypes.c_char * POOL_BYTES).from_address(address)
    with agent.register(raw):
        _utils.free_passthru(address)
        agent.read(raw, peer, remote.span()).wait(30)
        assert ctypes.string_at(address, POOL_BYTES) == pattern().tobytes()
    assert not is_mapped(address)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_childs_writes_stay_its_own():
    memory = kvferry.allocate(4 << 20)
    memory[0] = 1
    if (child := os.fork()) == 0:
        memory[0] += 1
        os._exit(memory[0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert memory[0] == 1


def test_many_allocations_leave_descriptors_to_the_program():
    script = """
import os, resource, kvferry
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
kept = [kvferry.allocate(100) for _ in range(1000)]
kept[-1][99] = 1
assert len(os.listdir("/proc/self/fd")) < 100
"""
    assert run_script(script).stderr.count("ulimit -n") == 1
