"""The calls of TensorRT-LLM's Python transfer agent. TensorRT-LLM itself needs a GPU to start."""

import importlib
import importlib.util
import os

import numpy as np
import pytest
from evidence import eventually
from other_process import in_other_process

BLOCKS = 32
BLOCK_BYTES = 24_576
# TensorRT-LLM takes the first of these that it finds, and uses its top-level names.
nixl = importlib.import_module(
    next(filter(importlib.util.find_spec, ("nixl_cu13", "nixl_cu12", "nixl")))
)


class Rank:
    def __init__(self, name, seed):
        config = nixl.nixl_agent_config(enable_prog_thread=True, backends=["UCX"], num_threads=1)
        self.agent = nixl.nixl_agent(name, config)
        self.pool = np.random.default_rng(seed).integers(0, 256, (BLOCKS, BLOCK_BYTES), np.uint8)
        self.agent.register_memory(self.registration())

    def registration(self):
        return self.agent.get_reg_descs([(self.pool.ctypes.data, self.pool.nbytes, 0, "")], "DRAM")

    def metadata(self):
        return self.agent.get_agent_metadata()

    def spans(self, blocks):
        return [(self.pool[block].ctypes.data, BLOCK_BYTES, 0) for block in blocks]

    def contents(self):
        return self.pool.copy()

    def notifications(self):
        return self.agent.get_new_notifs()


@pytest.mark.parametrize(("operation", "counted_as"), [("WRITE", "written"), ("READ", "read")])
def test_transfer(counters, operation, counted_as):
    near_name, far_name = f"context-{operation}", f"generation-{operation}"
    local, remote = [3, 4, 30, 0], [9, 1, 2, 31]
    with in_other_process(Rank, far_name, 1) as far:
        near = Rank(near_name, 2)
        agent = near.agent
        near_expected, far_expected = near.contents(), far.contents()
        agent.add_remote_agent(far.metadata())

        with counters.expect(os.getpid(), far.pid, **{counted_as: len(local) * BLOCK_BYTES}):
            handle = agent.initialize_xfer(
                operation,
                agent.get_xfer_descs(near.spans(local), "DRAM"),
                agent.get_xfer_descs(far.spans(remote), "DRAM"),
                far_name,
                "request 7",
            )
            assert isinstance(handle, nixl.nixl_xfer_handle)
            agent.transfer(handle)
            eventually(lambda: agent.check_xfer_state(handle) == "DONE", "the transfer")

        assert eventually(far.notifications, "the message") == {near_name: [b"request 7"]}
        if operation == "WRITE":
            far_expected[remote] = near_expected[local]
        else:
            near_expected[local] = far_expected[remote]
        assert np.array_equal(near.contents(), near_expected)
        assert np.array_equal(far.contents(), far_expected)

        # The handle is never released, and the list is rebuilt rather than kept.
        agent.remove_remote_agent(far_name)
        agent.deregister_memory(near.registration())
        assert not agent.check_remote_metadata(far_name)
