"""NIXL's default configuration on a host with EFA, as the fake provider plays one."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from kvferry import nixl

FAKE_EFA = Path(__file__).parents[3] / "build" / "fake_efa"
BYTES = 1 << 20
TIMEOUT_S = 60


def open_agent(name, **config):
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(capture_telemetry=True, **config))
    contents = np.frombuffer(os.urandom(BYTES), np.uint8).copy()
    agent.register_memory([(contents.ctypes.data, BYTES, 0, "")], "DRAM")
    return agent, contents


def read_from(peer, theirs, agent, ours):
    """Prints the backend and the route."""
    name = agent.add_remote_agent(peer.get_agent_metadata())
    lists = [agent.get_xfer_descs([(a.ctypes.data, BYTES, 0)], "DRAM") for a in (ours, theirs)]
    handle = agent.initialize_xfer("READ", *lists, name)
    agent.transfer(handle)
    deadline = time.monotonic() + TIMEOUT_S
    while agent.check_xfer_state(handle) != "DONE":
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert np.array_equal(ours, theirs)
    print(agent.query_xfer_backend(handle), agent.get_xfer_telemetry(handle).route)
    agent.release_xfer_handle(handle)


def test_efa_is_the_default_and_a_peer_without_it_is_still_reached(tmp_path):
    assert (FAKE_EFA / "libfabric.so.1").exists(), "run `make build/fake_efa/libfabric.so.1`"
    (tmp_path / "class/infiniband/rdmap79s0").mkdir(parents=True)
    (tmp_path / "bus/pci/drivers/efa/0000:4f:00.0").mkdir(parents=True)
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(FAKE_EFA),
        "KVFERRY_SYSFS": str(tmp_path),
        "KVFERRY_SAME_HOST": "0",
        "KVFERRY_TCP_INTERFACES": "lo",
        "UCX_NET_DEVICES": "lo",
    }
    result = subprocess.run(
        [sys.executable, __file__],
        env=environment,
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT_S,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["LIBFABRIC direct", "UCX relay"]


if __name__ == "__main__":
    reader = open_agent("reader")
    read_from(*open_agent("with-efa"), *reader)
    # The fake is there for each agent of a process, and this list is not the default one.
    read_from(*open_agent("without", backends=["UCX", "TCP"]), *reader)
