"""GPU memory through NIXL's Python interface and its C wrapper."""

import ctypes
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from fake_cuda import (
    BLOCK,
    BLOCKS,
    SIZE,
    TIMEOUT_S,
    GpuArray,
    Remote,
    Tensor,
    on_fake_cuda,
    pattern,
    word,
)

import kvferry
from kvferry import nixl


def until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def new_agent(backend="TCP"):
    config = nixl.nixl_agent_config(backends=[backend], capture_telemetry=True)
    return nixl.nixl_agent("local", config)


def run(agent, handle):
    agent.transfer(handle)
    until(lambda: agent.check_xfer_state(handle) == "DONE")
    return agent.get_xfer_telemetry(handle).route


@pytest.mark.parametrize("name", ["VRAM", "cuda"])
@on_fake_cuda
def test_tuples_and_arrays(name):
    agent, array, label = new_agent(), GpuArray(pattern(2)), 5
    regions = agent.register_memory([(array.address, SIZE, label, "")], name)
    with Remote("tensor") as remote:
        peer = agent.add_remote_agent(remote.metadata)
        rows = np.array([(array.address + i * BLOCK, BLOCK, label) for i in range(BLOCKS)])
        local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", rows, name)
        target = agent.prep_xfer_dlist(peer, remote.blocks.rows, name)
        order = np.arange(BLOCKS)
        handle = agent.make_prepped_xfer("READ", local, order, target, order[::-1])
        assert run(agent, handle) == "cuda_ipc"
    assert np.array_equal(array.contents(), pattern(1).reshape(BLOCKS, BLOCK)[::-1].ravel())
    agent.deregister_memory(regions)


@pytest.mark.parametrize("backend", ["TCP", "UCX"])
@on_fake_cuda
def test_tensors(backend):
    agent = new_agent(backend)
    assert agent.get_backend_mem_types(backend) == ["DRAM_SEG", "VRAM_SEG"]
    source, target = Tensor(pattern(1), index=1), Tensor(pattern(2), index=1)
    regions = agent.register_memory([source, target])
    assert regions.getType() == nixl.VRAM_SEG
    assert regions[0] == (source.data_ptr(), SIZE, 1, b"")
    sides = agent.get_xfer_descs(source), agent.get_xfer_descs(target)
    assert run(agent, agent.initialize_xfer("WRITE", *sides, "local")) == "self"
    assert np.array_equal(target.contents(), pattern(1))
    assert agent.get_xfer_descs([source, Tensor(pattern(1), index=0)]) is None


@on_fake_cuda
def test_the_wrong_type_of_memory_is_refused():
    agent, array, host = new_agent(), GpuArray(pattern(1)), pattern(2)
    for address, length, name, error, cause in [
        (host.ctypes.data, SIZE, "VRAM", nixl.nixlBackendError, "not GPU memory"),
        (array.address, SIZE, "DRAM", nixl.nixlInvalidParamError, "register it as VRAM"),
        (array.address, 1 << 30, "VRAM", nixl.nixlInvalidParamError, "past its GPU allocation"),
    ]:
        with pytest.raises(error, match=cause):
            agent.register_memory([(address, length, 0, "")], name)


@on_fake_cuda
def test_a_tensor_outlives_a_busy_deregistration():
    agent, tensor = new_agent(), Tensor(pattern(3), index=1)
    regions, blocks = agent.register_memory(tensor), kvferry.Blocks.of(tensor)
    storage = weakref.ref(tensor.storage)
    del tensor
    with Remote("array") as remote:
        assert remote.call("read", agent.get_agent_metadata(), blocks) == "cuda_ipc"
        with remote.frozen(), pytest.raises(nixl.nixlRepostActiveError, match="mapped"):
            agent.deregister_memory(regions)
        assert storage() is not None
        remote.call("contents")
        agent.deregister_memory(regions)
        assert storage() is None


@on_fake_cuda
def test_the_c_wrapper_passes_vram_through():
    library = ctypes.CDLL(Path(kvferry.__path__[0], "capi", "libnixl_capi.so"))
    vram, read, failed = 1, 0, -2

    def must(name, *arguments):
        assert library[f"nixl_capi_{name}"](*arguments) >= 0, name

    def create(name, *arguments):
        output = word()
        must(name, *arguments, ctypes.byref(output))
        return output

    def one_block(kind, address, *meta):
        descs = create(f"create_{kind}_dlist", vram)
        must(f"{kind}_dlist_add_desc", descs, word(address), word(SIZE), word(0), *meta)
        return descs

    agent, types = create("create_agent", b"local"), word()
    params = create("get_plugin_params", agent, b"TCP", ctypes.byref(types))
    create("create_backend", agent, b"TCP", params)
    assert create("mem_list_get", types, word(1)).value == vram

    array, host = GpuArray(pattern(2)), pattern(3)
    mistaken = one_block("reg", host.ctypes.data, b"", word(0))
    assert library.nixl_capi_register_mem(agent, mistaken, None) == failed
    regions = one_block("reg", array.address, b"", word(0))
    must("register_mem", agent, regions, None)
    with Remote("array") as remote:
        create("load_remote_md", agent, remote.metadata, word(len(remote.metadata)))
        sides = one_block("xfer", array.address), one_block("xfer", int(remote.blocks.rows[0, 0]))
        request = word()
        must("create_xfer_req", agent, read, *sides, b"remote", ctypes.byref(request), None)
        must("post_xfer_req", agent, request, None)
        until(lambda: library.nixl_capi_get_xfer_status(agent, request) == 0)
    assert np.array_equal(array.contents(), pattern(1))
    must("deregister_mem", agent, regions, None)
    must("destroy_agent", agent)
