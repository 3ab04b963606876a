import pickle

import numpy as np
import pytest

from kvferry import nixl
from kvferry.nixl import nixl_mem_t, nixlRegDList, nixlXferDList

HIGH = 2**63 + 8


@pytest.fixture(scope="module")
def agent():
    return nixl.nixl_agent("lists", nixl.nixl_agent_config(backends=[]))


def test_tuples_and_arrays_give_equal_lists(agent):
    tuples = [(HIGH, np.int64(16), 1), (64, 8, np.uint8(0))]
    array = np.array([[HIGH, 16, 1], [64, 8, 0]], np.uint64)
    descs = agent.get_xfer_descs(tuples, "cuda")
    assert descs == agent.get_xfer_descs(array.view(np.int64), "VRAM")
    assert descs == agent.get_reg_descs(array, "VRAM").trim()
    assert descs != agent.get_xfer_descs(array, "DRAM")
    assert (list(descs), descs.getType()) == (tuples, nixl_mem_t.VRAM_SEG)
    assert agent.get_xfer_descs(descs) is descs


def test_editing_a_list():
    descs = nixlRegDList(nixl_mem_t.FILE_SEG, 1)
    descs.addDesc((1, 2, 3, "path"))
    descs.append((4, 5, 6, b"\0"))
    descs[0] = (7, 8, 9, "")
    assert descs.index((1, 2, 3, "path")) == 1
    descs.remDesc(1)
    assert list(descs) == [(7, 8, 9, b""), (4, 5, 6, b"\0")]
    with pytest.raises(IndexError):
        descs[2]
    with pytest.raises(nixl.nixlNotFoundError):
        descs.index((1, 2, 3, "path"))
    descs.clear()
    assert (descs.isEmpty(), descs.descCount(), bool(descs)) == (True, 0, True)


@pytest.mark.parametrize(
    ("descs", "mem_type", "cause"),
    [
        ([(1, 2)], "DRAM", "tuples of 3"),
        ([[1, 2, 3]], "DRAM", "tuples of 3"),
        ([(1, 2, 3)], None, "mem_type"),
        (np.zeros((2, 5), int), "DRAM", "N x 3"),
        (nixlRegDList(nixl_mem_t.DRAM_SEG), None, "nixlRegDList"),
    ],
)
def test_unusable_input_gives_none_and_a_reason(agent, caplog, descs, mem_type, cause):
    assert agent.get_xfer_descs(descs, mem_type) is None
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("descs", "mem_type", "error", "cause"),
    [
        ([], "DRAM", IndexError, "empty"),
        ([(1, 2, 3)], "TAPE", KeyError, "TAPE"),
        ([(1, -2, 3)], "DRAM", RuntimeError, "-2"),
        ([(1, 2, 3), (1, 2)], "DRAM", ValueError, "descriptor 1"),
        (np.zeros((2, 3), np.int32), "DRAM", ValueError, "int32"),
        (np.zeros((3, 2), int).T, "DRAM", ValueError, "contiguous"),
    ],
)
def test_malformed_input_raises(agent, descs, mem_type, error, cause):
    with pytest.raises(error, match=cause):
        agent.get_xfer_descs(descs, mem_type)


@pytest.mark.parametrize(
    "descs",
    [
        nixlXferDList(nixl_mem_t.DRAM_SEG),
        nixlXferDList(nixl_mem_t.DRAM_SEG, np.zeros((0, 3), int)),
        nixlXferDList(nixl_mem_t.VRAM_SEG, [(HIGH, 8, 1)]),
        nixlRegDList(nixl_mem_t.OBJ_SEG, [(0, 8, 1, "key"), (8, 8, 1, b"")]),
    ],
)
def test_serialized_lists_come_back_and_truncated_ones_do_not(agent, descs):
    data = agent.get_serialized_descs(descs)
    assert agent.deserialize_descs(data) == pickle.loads(data) == descs
    state = descs.__getstate__()
    damaged = [data[:cut] for cut in range(len(data))]
    damaged += [pickle.dumps(state[:cut]) for cut in range(len(state))]
    for blob in damaged:
        with pytest.raises(nixl.nixlMismatchError):
            agent.deserialize_descs(blob)


def test_none_stands_for_no_list(agent):
    assert agent.get_serialized_descs(None) == pickle.dumps(None)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert agent.deserialize_descs(pickle.dumps(None, protocol)) is None
    with pytest.raises(nixl.nixlMismatchError):
        agent.deserialize_descs(pickle.dumps([None]))


def test_deserializing_calls_nothing(agent, capsys):
    class Chatty:
        def __reduce__(self):
            return print, ("unpickled",)

    with pytest.raises(nixl.nixlMismatchError):
        agent.deserialize_descs(pickle.dumps(Chatty()))
    assert capsys.readouterr().out == ""
