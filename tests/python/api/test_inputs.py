"""What the typed API takes as memory, blocks, indices and settings, and what it refuses."""

import array
import ctypes
import mmap
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvferry
from kvferry import Blocks, InvalidError
from remote import POOL_BYTES, TIMEOUT_S, Remote, pattern


@pytest.fixture
def lists(agent, pool):
    """A local and a target list over the pool's first bytes, which hold 0 to 255."""
    pool[:256] = np.arange(256)
    return (
        agent.prepare(Blocks.of(pool[256:512], block_bytes=1)),
        agent.prepare(Blocks.of(pool[:256], block_bytes=1), peer=agent.name),
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(64),
        lambda: mmap.mmap(-1, 64),
        lambda: array.array("d", [0] * 8),
        lambda: (ctypes.c_int32 * 16)(),
        lambda: memoryview(bytearray(100))[36:],
        lambda: np.zeros((2, 4, 4), np.float16),
        lambda: np.zeros(8, "datetime64[s]"),
    ],
)
def test_writable_buffers_receive_data(agent, pool, make):
    pool[:64] = np.arange(64)
    buffer = make()
    with agent.register(buffer):
        agent.read(buffer, agent.name, Blocks.of(pool[:64])).wait(TIMEOUT_S)
    received = buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(buffer)
    assert received == bytes(range(64))


@pytest.mark.parametrize(
    "make",
    [
        lambda file: file.read(),
        lambda file: mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ),
        lambda file: np.memmap(file, mode="r"),
    ],
)
def test_read_only_buffers_can_be_registered_for_reading(agent, pool, tmp_path, make):
    (tmp_path / "weights").write_bytes(bytes(range(64)))
    with (tmp_path / "weights").open("rb") as file:
        buffer = make(file)
    with agent.register(buffer, read_only=True):
        agent.read(pool[:64], agent.name, Blocks.of(buffer)).wait(TIMEOUT_S)
        agent.write(buffer, agent.name, Blocks.of(pool[64:128])).wait(TIMEOUT_S)
        for local in (buffer, Blocks.of(buffer)):
            with pytest.raises(InvalidError, match="read-only"):
                agent.read(local, agent.name, Blocks.of(pool[128:192]))
        with pytest.raises(InvalidError, match="read-only"):
            agent.write(pool[128:192], agent.name, Blocks.of(buffer))
    assert bytes(pool[:128]) == 2 * bytes(buffer) == 2 * bytes(range(64))


def test_read_only_view_of_writable_memory_is_not_read_into(agent, pool):
    with pytest.raises(InvalidError, match="read-only"):
        agent.read(memoryview(pool[:8]).toreadonly(), agent.name, Blocks.of(pool[8:16]))


class GpuArray:
    def __init__(self, **changes):
        usual = {"shape": (2, 3), "typestr": "<f4", "data": (4096, False), "version": 3}
        self.__cuda_array_interface__ = usual | changes


@pytest.mark.parametrize(
    ("buffer", "error", "cause"),
    [
        (b"frozen", InvalidError, "read-only"),
        (np.frombuffer(b"frozen", np.uint8), InvalidError, "read-only"),
        (np.zeros(8)[::2], InvalidError, "not contiguous"),
        (np.zeros((2, 3)).T, InvalidError, "not contiguous"),
        (memoryview(bytearray(8))[::2], InvalidError, "not contiguous"),
        (np.array([None]), InvalidError, "Python objects"),
        (GpuArray(), kvferry.BackendError, "CUDA|not GPU memory"),
        (GpuArray(data=(4096, True)), InvalidError, "read-only"),
        (GpuArray(strides=(4, 8)), InvalidError, "not contiguous"),
        (GpuArray(strides=(4,)), InvalidError, "malformed"),
        (GpuArray(typestr="what"), InvalidError, "malformed"),
        (GpuArray(data=None), InvalidError, "malformed"),
        (GpuArray(shape=(-2, -3)), InvalidError, "shape"),
        (GpuArray(mask=GpuArray()), InvalidError, "mask"),
        ([1, 2], TypeError, "not list"),
    ],
)
def test_unsafe_memory_is_refused(agent, buffer, error, cause):
    with pytest.raises(error, match=cause):
        agent.register(buffer)


def test_blocks_carry_their_memory_type():
    blocks = Blocks.of(GpuArray(shape=(2, 1, 3), strides=(12, 0, 4)), bytearray())
    assert (blocks.mem_type, blocks.rows[0].tolist()) == ("VRAM", [4096, 24, 0])
    assert pickle.loads(pickle.dumps(blocks)).mem_type == "VRAM"
    assert Blocks(blocks.rows, "VRAM").mem_type == "VRAM"
    assert Blocks(blocks.rows).mem_type == "DRAM"
    with pytest.raises(InvalidError, match="'TAPE'"):
        Blocks(blocks.rows, "TAPE")
    with pytest.raises(InvalidError, match="cannot mix"):
        Blocks.of(GpuArray(), bytearray(1))


def test_empty_buffers_are_skipped(agent, pool):
    pool[:4] = 3
    empty = bytearray()
    with agent.register(empty):
        ours, theirs = Blocks.of(empty, pool[8:12]), Blocks.of(empty, pool[:4])
        agent.read(ours, agent.name, theirs).wait(TIMEOUT_S)
    assert pool[8:12].tolist() == [3] * 4


def test_blocks_survive_pickling_and_do_not_copy_arrays():
    rows = np.array([[4096, 8, 0, 16, 5], [8192, 8, 0, 8, 2]])
    assert np.shares_memory(Blocks(rows).rows, rows)
    copy = pickle.loads(pickle.dumps(Blocks(rows)))
    assert (len(copy), copy.rows.tolist()) == (7, rows.tolist())


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: Blocks(np.zeros(6, int)), InvalidError, "N x 3 or N x 5"),
        (lambda: Blocks(np.zeros((2, 3))), InvalidError, "float64"),
        (lambda: Blocks([(1, 2)]), InvalidError, "3 or 5"),
        (lambda: Blocks([(1, 2, 0), (1, 2)]), InvalidError, "descriptor 1"),
        (lambda: Blocks([(1, -2, 0)]), InvalidError, "-2"),
        (lambda: Blocks([(1.5, 2, 0)]), TypeError, "1.5"),
        (lambda: Blocks.of(bytearray(10), block_bytes=4), InvalidError, "no multiple of 4"),
        (lambda: Blocks.of(bytearray(10), block_bytes=0), InvalidError, "above 0"),
    ],
)
def test_malformed_blocks_are_refused(make, error, cause):
    with pytest.raises(error, match=cause):
        make()


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
@pytest.mark.parametrize("step", [1, 2, -1])
def test_index_arrays_of_any_type_and_stride(lists, pool, dtype, step):
    local, target = lists
    indices = np.arange(128 if dtype == "i1" else 256).astype(dtype)[::step]
    local.read(range(len(indices)), target, indices).wait(TIMEOUT_S)
    assert pool[256 : 256 + len(indices)].tolist() == indices.tolist()


@pytest.mark.parametrize(
    ("indices", "error", "cause"),
    [
        ([256], InvalidError, "256"),
        ([-1], InvalidError, "-1"),
        (np.array([-1], np.int32), InvalidError, "-1"),
        (np.array([2**32]), InvalidError, "4294967296"),
        ([2**64], ValueError, "out of range"),
        ([0, 1], InvalidError, "1 local indices .* 2 remote"),
        (np.array([0.5]), ValueError, "whole number"),
        (np.array([np.nan]), ValueError, "whole number"),
        (np.array([True]), TypeError, "integers"),
        (np.array([1], ">i4"), TypeError, "native"),
        (np.zeros((1, 1), int), ValueError, "one dimension"),
        (["1"], TypeError, r"remote_indices\[0\]"),
        ({1}, TypeError, "not set"),
    ],
)
def test_bad_indices_are_refused_and_move_nothing(lists, pool, indices, error, cause):
    local, target = lists
    with pytest.raises(error, match=cause):
        local.read([0], target, indices)
    assert not pool[256:].any()
    local.read([0], target, [9]).wait(TIMEOUT_S)
    assert pool[256] == 9


def test_bad_requests_are_refused(agent, pool, lists):
    local, target = lists
    ours = Blocks.of(pool[:8])
    with pytest.raises(kvferry.NotFoundError):
        agent.read(bytearray(8), agent.name, ours)
    with pytest.raises(kvferry.NotFoundError, match="nobody"):
        agent.read(ours, "nobody", ours)
    with pytest.raises(kvferry.NotFoundError, match="PIGEON"):
        agent.read(ours, agent.name, ours, backend="PIGEON")
    with pytest.raises(InvalidError):
        agent.read(pool[:4], agent.name, ours)
    with pytest.raises(InvalidError, match="end of memory"):
        agent.read(ours, agent.name, Blocks([(8, 8, 0, 2**63, 3)]))
    with pytest.raises(InvalidError):
        target.read([0], local, [0])
    with pytest.raises(TypeError, match="must be Blocks"):
        agent.prepare(pool)
    with pytest.raises(TypeError, match="notification"):
        local.read([0], target, [0], notify=7)
    with pytest.raises(ValueError, match="timeout"):
        agent.receive(-1)


def test_damaged_metadata_is_refused(agent):
    with kvferry.Agent("other", backends=["TCP"]) as other:
        blob = agent.metadata()
        for damaged in (b"", blob[:-1], blob[:-1] + bytes([blob[-1] ^ 1])):
            with pytest.raises(kvferry.MismatchError):
                other.add_peer(damaged)
        assert other.add_peer(blob) == "local"


@pytest.mark.parametrize(
    ("name", "options", "error", "cause"),
    [
        ("", {}, InvalidError, "name"),
        ("a\0b", {}, ValueError, "NUL"),
        ("x" * 256, {}, kvferry.LimitError, "255"),
        (7, {}, TypeError, "not int"),
        ("a", {"backends": "TCP"}, TypeError, "list of names"),
        ("a", {"backends": []}, InvalidError, "empty"),
        ("a", {"backends": ["PIGEON"]}, kvferry.NotFoundError, "PIGEON"),
        ("a", {"backends": {"TCP": {"colour": 1}}}, kvferry.BackendError, "colour"),
        ("a", {"stall_timeout": 0}, InvalidError, "stall_timeout"),
    ],
)
def test_bad_agent_settings_are_refused(name, options, error, cause):
    with pytest.raises(error, match=cause):
        kvferry.Agent(name, **options)


def test_listed_backends_start_with_their_listed_defaults():
    usable = {
        backend.name: {option.name: option.default for option in backend.options}
        for backend in kvferry.backends()
        if backend.unavailable is None
    }
    assert usable["TCP"]
    with kvferry.Agent("listed", backends=usable) as listed, kvferry.Agent("default") as default:
        assert set(listed.backends) == set(usable)
        assert set(default.backends) == {"TCP", "UCX"} & set(usable)


def test_any_pick_from_any_strided_list_reads_what_numpy_would():
    source, pool = pattern(), np.zeros(POOL_BYTES, np.uint8)
    runs = st.tuples(st.integers(0, 1 << 20), st.integers(0, 5000), st.integers(1, 40))

    @settings(max_examples=150, derandomize=True, database=None, deadline=None)
    @given(st.integers(1, 9000), st.lists(runs, min_size=1, max_size=5), st.data())
    def check(size, layout, data):
        rows = [(remote.address + at, size, 0, size + gap, count) for at, gap, count in layout]
        starts = [at + i * (size + gap) for at, gap, count in layout for i in range(count)]
        picks = data.draw(st.lists(st.integers(0, len(starts) - 1), min_size=1, max_size=200))
        slots = data.draw(st.permutations(range(len(picks))))
        expected = np.zeros((len(picks) + 1, size), np.uint8)
        expected[slots] = [source[starts[pick] :][:size] for pick in picks]
        landing = pool[: expected.size]
        landing[:] = 0
        local = agent.prepare(Blocks.of(landing, block_bytes=size))
        local.read(slots, agent.prepare(Blocks(rows), peer=peer), picks).wait(TIMEOUT_S)
        assert np.array_equal(landing, expected.ravel())

    with Remote("TCP") as remote, kvferry.Agent("local", backends=["TCP"]) as agent:
        agent.register(pool)
        peer = agent.add_peer(remote.metadata)
        check()
