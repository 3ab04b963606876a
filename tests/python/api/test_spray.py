"""SPRAY's names and settings, and requests at the far end of its range."""

import time

import numpy as np
import pytest

import kvferry
from kvferry.nixl import nixl_agent, nixl_agent_config

MIB = 1 << 20
UDP = {"SPRAY": {"wire": "udp"}}


@pytest.fixture(autouse=True)
def apart(monkeypatch):
    monkeypatch.setenv("KVFERRY_SAME_HOST", "0")
    monkeypatch.setenv("KVFERRY_SPRAY_INTERFACES", "lo")


def rows(pool, offsets, length):
    table = np.zeros((len(offsets), 3), np.uint64)
    table[:, 0], table[:, 1] = pool.ctypes.data + offsets, length
    return kvferry.Blocks(table)


def read(ours, theirs, pool, source, blocks=None):
    """Returns the request's report. Without blocks, it moves the whole source."""
    with (
        kvferry.Agent("reader", backends=ours) as reader,
        kvferry.Agent("owner", backends=theirs) as owner,
        reader.register(pool),
        owner.register(source),
    ):
        local, remote = blocks or (pool, rows(source, np.zeros(1, int), source.nbytes))
        with reader.read(local, reader.add_peer(owner.metadata()), remote) as request:
            request.wait(120)
            return request.report()


def reason_between(ours, theirs):
    pool, source = np.zeros(MIB, np.uint8), np.full(MIB, 3, np.uint8)
    report = read(ours, theirs, pool, source)
    assert (pool == 3).all()
    assert report.backend == "SPRAY"
    return report.route_reason


def test_three_gigabytes_arrive_intact_in_one_request():
    block, count = 32 << 10, 98_304
    random = np.random.default_rng(3)
    source = random.integers(0, 1 << 63, 8 * MIB, np.uint64)
    pool = np.zeros((count, block // 8), np.uint64)
    starts = random.integers(0, len(source) - block // 8, count)
    blocks = rows(pool, np.arange(count) * block, block), rows(source, starts * 8, block)
    assert pool.nbytes == 3 << 30
    assert read(UDP, UDP, pool, source, blocks).route == "relay"
    for row, start in zip(pool, starts, strict=True):
        assert np.array_equal(row, source[start : start + len(row)])


def test_uccl_is_another_name_for_it():
    assert "SPRAY over" in reason_between(["UCCL"], ["SPRAY"])
    with pytest.raises(kvferry.Error, match="already has backend SPRAY"):
        kvferry.Agent("twice", backends=["SPRAY", "uccl"])


def test_nixl_programs_find_it_as_uccl():
    agents = [nixl_agent(name, nixl_agent_config(backends=[])) for name in ("near", "far")]
    pools = [np.full(MIB, value, np.uint8) for value in (1, 2)]
    lists = []
    for agent, pool in zip(agents, pools, strict=True):
        assert "num_cpus" in agent.get_plugin_params("UCCL")
        agent.create_backend("UCCL", {"num_cpus": "2", "in_python": "1"})
        agent.register_memory([(pool.ctypes.data, MIB, 0, "")], "DRAM", backends=["UCCL"])
        lists.append(agent.get_xfer_descs([(pool.ctypes.data, MIB, 0)], "DRAM"))
    near, far = agents
    assert near.get_backend_mem_types("UCCL") == ["DRAM_SEG", "VRAM_SEG"]
    near.add_remote_agent(far.get_agent_metadata())
    handle = near.initialize_xfer("WRITE", *lists, "far", b"done", backends=["UCCL"])
    near.transfer(handle)
    deadline = time.monotonic() + 60
    while not far.check_remote_xfer_done("near", b"done", backends=["UCCL"]):
        assert time.monotonic() < deadline
    assert (pools[1] == 1).all()
    assert near.query_xfer_backend(handle) == "UCCL"


def test_num_cpus_sets_the_workers():
    def metadata_bytes(options):
        with kvferry.Agent("agent", backends={"UCCL": options}) as agent:
            return len(agent.metadata())

    assert metadata_bytes({"num_cpus": "3"}) == metadata_bytes({"num_workers": "3"})
    assert metadata_bytes({"num_cpus": "3"}) > metadata_bytes({})


def test_the_initiator_picks_the_controller_and_the_fewer_paths_count():
    ours = {"SPRAY": {"wire": "udp", "cc": "eqds", "paths": "200"}}
    assert "5 paths, eqds" in reason_between(ours, {"SPRAY": {"cc": "timely", "paths": "5"}})


def test_uccl_variables_stand_in_for_options_that_were_not_given(monkeypatch):
    monkeypatch.delenv("KVFERRY_SPRAY_INTERFACES")
    monkeypatch.setenv("UCCL_SOCKET_IFNAME", "=lo")
    monkeypatch.setenv("UCCL_P2P_TRANSPORT", "tcp")
    monkeypatch.setenv("UCCL_P2P_RDMA_CC", "timely")
    monkeypatch.setenv("UCCL_PORT_ENTROPY", "7")
    assert "7 paths, timely" in reason_between(["UCCL"], ["UCCL"])
    given = {"UCCL": {"paths": "64", "cc": "swift"}}
    assert "64 paths, swift" in reason_between(given, given)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("UCCL_P2P_TRANSPORT", "cxi"),
        ("UCCL_P2P_RDMA_CC", "cubic"),
        ("UCCL_PORT_ENTROPY", "0"),
        ("UCCL_CHUNK_SIZE_KB", "big"),
        ("UCCL_RCMODE", "2"),
        ("UCCL_P2P_RDMA_SL", "16"),
        ("UCCL_IB_PCI_RELAXED_ORDERING", "3"),
        ("UCCL_SOCKET_IFNAME", "nowhere"),
        ("KVFERRY_SPRAY_CC", "reno"),
        ("KVFERRY_SPRAY_PATHS", "257"),
    ],
)
def test_a_bad_variable_is_refused_by_name(monkeypatch, variable, value):
    monkeypatch.delenv("KVFERRY_SPRAY_INTERFACES")
    monkeypatch.setenv(variable, value)
    with pytest.raises(kvferry.Error, match=variable):
        kvferry.Agent("agent", backends=["SPRAY"])


def test_queue_pairs_that_cannot_be_had_are_an_error():
    with pytest.raises(kvferry.BackendError, match="cannot use any RDMA NIC"):
        kvferry.Agent("agent", backends={"SPRAY": {"wire": "uc", "devices": "no_such_nic"}})
