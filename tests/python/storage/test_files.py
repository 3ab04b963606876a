"""Files that work: every way to them gives the bytes that plain copies would."""

import ctypes
import errno
import os
import resource
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from storing import KIB, MIB, TIMEOUT_S, in_new_process, move, noise, pages, storage_agent

import kvferry
from kvferry import Blocks


@pytest.fixture
def direct_path(tmp_path):
    path = tmp_path / "direct"
    try:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder does not offer O_DIRECT")
    return path


def has_io_uring():
    try:
        storage_agent("POSIX", engine="uring").close()
    except kvferry.BackendError:
        return False
    return True


@pytest.mark.parametrize("engine", ["auto", "threads"])
@pytest.mark.parametrize("direct", [False, True])
def test_any_read_gives_the_files_bytes_or_marks_the_blocks_past_its_end(
    direct_path, engine, direct
):
    contents, memory = noise(3 * MIB + 777), pages(16 * MIB)
    contents.tofile(direct_path)
    numbers = st.integers(0, 2 * MIB) | st.integers(0, 500).map(lambda n: n * 4096)
    block = st.tuples(numbers.map(lambda n: 2 * n), numbers, st.sampled_from([0, 0, 1, 512]))

    with storage_agent("POSIX", engine=engine) as agent:
        agent.register(memory)
        file = agent.register_file(direct_path, direct=direct)

        @settings(derandomize=True, deadline=None, max_examples=25, database=None)
        @given(st.lists(block, min_size=1, max_size=7))
        def check(blocks):
            memory[:] = 0
            starts = [i * (2 * MIB + 4096) + shift for i, (_, _, shift) in enumerate(blocks)]
            local = [
                (memory.ctypes.data + at, b[1], 0) for at, b in zip(starts, blocks, strict=True)
            ]
            remote = [(offset, length, file.id) for offset, length, _ in blocks]
            past = {i for i, (at, n, _) in enumerate(blocks) if n and at + n > contents.size}
            try:
                request = agent.read(Blocks(local), "me", Blocks(remote, "FILE"))
                request.wait(TIMEOUT_S)
                assert not past
            except kvferry.BackendError:
                assert past
            assert request.failures() == dict.fromkeys(past, kvferry.NotFoundError)
            for i, (at, (offset, length, _)) in enumerate(zip(starts, blocks, strict=True)):
                if i not in past:
                    assert np.array_equal(memory[at : at + length], contents[offset:][:length])
                memory[at : at + length] = 0
            assert not memory.any()

        check()


@pytest.mark.parametrize("backend", ["POSIX", "GDS", "GDS_MT"])
@pytest.mark.parametrize("shift", [0, 3])
def test_direct_writes_take_aligned_and_unaligned_memory(direct_path, backend, shift):
    source = noise(12 * MIB + shift)[shift:]
    order = np.random.default_rng(2).permutation(768)
    with storage_agent(backend) as agent:
        file = agent.register_file(direct_path, "write", direct=True)
        remote = Blocks([(2 * i * 16 * KIB, 16 * KIB, file.id) for i in order], "FILE")
        report = move(agent, "write", source, remote, 16 * KIB)
    written = np.fromfile(direct_path, np.uint8).reshape(-1, 16 * KIB)
    assert np.array_equal(written[2 * order], source.reshape(-1, 16 * KIB))
    assert not written[1::2].any()
    way = "alignment" if shift else "io_uring" if has_io_uring() else "thread pool"
    assert (report.route, way in report.route_reason) == ("storage", True), report


@pytest.mark.parametrize(
    ("engine", "length", "way"),
    [
        ("auto", 64 * KIB, "Linux AIO"),
        ("auto", 128 * KIB, "thread pool"),
        ("threads", 4 * KIB, "thread pool"),
    ],
)
def test_a_lone_short_direct_block_starts_in_its_post(direct_path, engine, length, way):
    source, back = noise(length), pages(length)
    with storage_agent("POSIX", engine=engine) as agent:
        remote = agent.register_file(direct_path, "write", direct=True).blocks(length)
        # The kernel refuses to extend a file without waiting, so a thread does that.
        assert "AIO" not in move(agent, "write", source, remote).route_reason
        assert move(agent, "read", back, remote).route_reason.startswith(way)
    assert np.array_equal(back, source)


def test_a_lone_direct_block_ends_with_no_further_call(direct_path):
    source, back = noise(4 * KIB), pages(4 * KIB)
    source.tofile(direct_path)
    with storage_agent("POSIX") as agent:
        file = agent.register_file(direct_path, direct=True)
        registration = agent.register(back)
        for _ in range(3):  # The first finds the page dirty.
            back[:] = 0
            request = agent.read(back, "me", file.blocks(4 * KIB))
            while not np.array_equal(back, source):
                time.sleep(0.001)
            registration.close()  # Only a request that has ended lets go of its memory.
            assert request.done()
            registration = agent.register(back)
        assert request.report().route_reason.startswith("Linux AIO")


def write_a_block_past_the_size_limit(path):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it, but a C program does not.
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    with storage_agent("POSIX") as agent:
        file = agent.register_file(path, "write", direct=True).id
        with pytest.raises(kvferry.BackendError, match="File too large"):
            move(agent, "write", noise(4 * KIB), Blocks([(MIB, 4 * KIB, file)], "FILE"))


def test_a_lone_block_past_the_size_limit_fails_and_raises_no_signal(direct_path):
    noise(2 * MIB).tofile(direct_path)
    in_new_process(write_a_block_past_the_size_limit, direct_path)


def test_a_lone_block_comes_from_the_page_cache_in_its_post_or_else_by_a_thread(direct_path):
    source, back = noise(4 * KIB), pages(4 * KIB)
    source.tofile(direct_path)
    with storage_agent("POSIX") as agent, open(direct_path, "rb") as file:
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError:
            pytest.skip("the temporary folder does not offer RWF_NOWAIT")
        remote = agent.register_file(file).blocks(4 * KIB)
        assert move(agent, "read", back, remote).route_reason == "the page cache, in the post"
        assert np.array_equal(back, source)
        back[:] = 0
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        move(agent, "read", back, remote)
        assert np.array_equal(back, source)


def test_neighbours_in_the_file_become_one_operation_in_any_order(tmp_path):
    source, order = noise(200 * KIB), np.random.default_rng(3).permutation(200)
    with storage_agent("POSIX") as agent:
        file = agent.register_file(tmp_path / "f", "create")
        remote = Blocks([(i * KIB, KIB, file.id) for i in order], "FILE")
        assert move(agent, "write", source, remote, KIB).operations == 1
        back = pages(source.size)
        assert move(agent, "read", back, remote, KIB).operations == 1
    assert np.array_equal(back, source)


def would_wait(file):
    try:
        os.preadv(file.fileno(), [bytearray(1)], 63 * MIB + 512 * KIB, os.RWF_NOWAIT)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def test_what_the_page_cache_lacks_goes_to_the_ring_and_the_rest_does_not(direct_path):
    if not has_io_uring():
        pytest.skip("io_uring is denied")
    contents, memory = noise(64 * MIB), pages(64 * 4 * KIB)
    with direct_path.open("r+b", buffering=0) as opened, storage_agent("POSIX") as agent:
        opened.write(contents)
        remote = Blocks([(0, 4 * KIB, agent.register_file(opened).id, MIB, 64)], "FILE")
        assert move(agent, "read", memory, remote, 4 * KIB).route_reason == "thread pool"
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if not would_wait(opened):
            pytest.skip("this file system keeps its files in memory")
        memory[:] = 0
        reason = move(agent, "read", memory, remote, 4 * KIB).route_reason
    assert np.array_equal(memory.reshape(64, -1), contents.reshape(64, -1)[:, : 4 * KIB])
    assert reason == "io_uring"


def read_with_io_uring_denied(path):
    load_number, if_equal, give, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    io_uring_setup, no_new_privileges, set_seccomp = 425, 38, 22
    steps = [
        (load_number, 0, 0, 0),
        (if_equal, 0, 1, io_uring_setup),
        (give, 0, 0, fail | errno.EPERM),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == libc.prctl(set_seccomp, 2, program) == 0

    memory = pages(32 * KIB)
    with storage_agent("POSIX", use_uring="true") as agent:
        remote = Blocks(
            [(0, 4 * KIB, agent.register_file(path, direct=True).id, 8 * KIB, 8)], "FILE"
        )
        print(move(agent, "read", memory, remote, 4 * KIB).route_reason)
    assert (memory == 7).all()
    with pytest.raises(kvferry.BackendError, match="io_uring is denied"):
        storage_agent("POSIX", engine="uring")


def test_threads_take_over_where_io_uring_is_denied(direct_path):
    direct_path.write_bytes(b"\7" * 64 * KIB)
    said = in_new_process(read_with_io_uring_denied, direct_path)
    assert "thread pool, since io_uring is denied: Operation not permitted" in said


def test_a_write_lands_without_being_polled(tmp_path):
    source, path = noise(8 * MIB), tmp_path / "f"
    with storage_agent("POSIX") as agent:
        agent.register(source)
        request = agent.write(source, "me", agent.register_file(path, "create").blocks(8 * MIB))
        deadline = time.monotonic() + TIMEOUT_S
        while path.read_bytes() != source.tobytes():
            assert time.monotonic() < deadline
        request.wait(TIMEOUT_S)


def test_a_block_device_is_a_file(tmp_path):
    backing, source, back = tmp_path / "disk", noise(MIB), pages(MIB)
    backing.write_bytes(bytes(2 * MIB))
    attach = [shutil.which("losetup") or "false", "--find", "--show", backing]
    device = subprocess.run(attach, capture_output=True, text=True).stdout.strip()
    if not device:
        pytest.skip("no loop device can be made here")
    try:
        with storage_agent("POSIX") as agent:
            disk = agent.register_file(device, "write", direct=True)
            move(agent, "write", source, disk.blocks(MIB, offset=MIB))
            move(agent, "read", back, disk.blocks(MIB, offset=MIB))
            with pytest.raises(kvferry.BackendError, match="past the end"):
                move(agent, "read", pages(MIB), disk.blocks(MIB, offset=MIB + 4096))
            with pytest.raises(kvferry.BackendError, match="No space left"):
                move(agent, "write", source, disk.blocks(MIB, offset=2 * MIB))
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)
    assert back.tobytes() == source.tobytes() == backing.read_bytes()[MIB:]


def test_the_option_sync_makes_done_wait_for_the_disk_and_tells_if_that_fails(tmp_path):
    source = noise(MIB)
    with storage_agent("POSIX", sync="true") as agent:
        move(agent, "write", source, agent.register_file(tmp_path / "f", "create").blocks(MIB))
        with pytest.raises(kvferry.BackendError, match="cannot sync it"):
            move(agent, "write", source, agent.register_file(os.devnull, "write").blocks(MIB))
    assert (tmp_path / "f").read_bytes() == source.tobytes()


def move_ten_gibibytes():
    memory, count = noise(16 * MIB), 640
    with storage_agent("POSIX") as agent:
        agent.register(memory)
        local = Blocks([(memory.ctypes.data, memory.size, 0)] * count)
        remote = agent.register_file("/dev/zero", "write").blocks(memory.size, count)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for start in (agent.write, agent.read):
            request = start(local, "me", remote)
            request.wait(TIMEOUT_S)
            assert request.report().nbytes == 10 << 30
        assert not memory.any()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def test_memory_stays_bounded_for_ten_gibibytes():
    assert int(in_new_process(move_ten_gibibytes)) * KIB < 8 * MIB


def test_paths_are_queried_and_closed_with_their_registration(tmp_path):
    path = tmp_path / "rw:odd, name\n"
    with storage_agent("POSIX") as agent:
        before = len(os.listdir("/proc/self/fd"))
        with agent.register_file(path, "create") as file:
            move(agent, "write", noise(100), file.blocks(100))
        assert len(os.listdir("/proc/self/fd")) == before
        found, missing, below = agent.query("FILE", path, tmp_path / "missing", path / "below")
    assert found == kvferry.StoredInfo(100, int(path.stat().st_mtime))
    assert missing is below is None


def count_threads_after_a_read(path):
    with storage_agent("POSIX") as agent:
        move(agent, "read", pages(32 * MIB), agent.register_file(path).blocks(MIB, 32), MIB)
        names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
    print(names.count("kvferry-io\n"))


def test_one_planned_cpu_copies_on_one_thread_and_keeps_one_spare(tmp_path, monkeypatch):
    noise(32 * MIB).tofile(tmp_path / "file")
    monkeypatch.setenv("KVFERRY_CPUS", "1")
    assert int(in_new_process(count_threads_after_a_read, tmp_path / "file")) in (1, 2)
