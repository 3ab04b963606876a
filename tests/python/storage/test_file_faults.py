"""Files that fail: each is an error with its cause, and the agent goes on."""

import os
import resource
import subprocess

import pytest
from storing import KIB, MIB, TIMEOUT_S, in_new_process, move, noise, pages, storage_agent

import kvferry
from kvferry import BackendError, Blocks, InvalidError


@pytest.fixture(params=["POSIX", "GDS", "GDS_MT"])
def agent(request, tmp_path):
    with storage_agent(request.param) as agent:
        yield agent
        move(agent, "write", noise(9), agent.register_file(tmp_path / "after", "create").blocks(9))


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"\7" * 8 * KIB)
    return path


def test_a_read_past_the_end_names_the_file_the_descriptor_and_the_size(agent, path):
    said = rf"{path}' over .*descriptor 2 \(offset 8192, .*past the end.*size is 8192; 1 of 3"
    with pytest.raises(BackendError, match=said):
        move(agent, "read", pages(12 * KIB), agent.register_file(path).blocks(4 * KIB, 3), 4 * KIB)


def test_an_offset_that_no_file_has_is_an_error(agent, path):
    file = agent.register_file(path, "write")
    for op in ("read", "write"):
        with pytest.raises(BackendError, match="too large"):
            move(agent, op, pages(1), file.blocks(1, offset=2**64 - 2))
    assert path.read_bytes() == b"\7" * 8 * KIB


def test_a_closed_descriptor_fails_and_never_reaches_the_next_file_under_its_number(agent, path):
    descriptor = os.open(path, os.O_RDWR)
    first = agent.register_file(descriptor)
    again = agent.register_file(descriptor)
    move(agent, "read", pages(KIB), again.blocks(KIB))
    again.close()
    other = os.open(path.with_name("other"), os.O_CREAT | os.O_RDWR)
    os.close(descriptor)
    with pytest.raises(BackendError, match=f"descriptor {descriptor} .*has been closed$"):
        move(agent, "read", pages(KIB), first.blocks(KIB))
    with pytest.raises(BackendError, match="closed, or was never open"):
        agent.register_file(descriptor)

    os.dup2(other, descriptor)
    with pytest.raises(BackendError, match="now belongs to another file"):
        move(agent, "write", noise(KIB), first.blocks(KIB))
    assert os.fstat(other).st_size == 0
    with agent.register_file(descriptor) as renewed:
        first.close()
        move(agent, "write", noise(KIB), renewed.blocks(KIB))
    assert os.fstat(other).st_size == KIB
    os.close(descriptor)
    os.close(other)


def test_what_is_no_usable_file_is_refused(agent, path):
    fifo = path.with_name("fifo")
    os.mkfifo(fifo)
    with path.open("ab") as appending:
        for file, cause in [
            (path.with_name("missing"), "missing': No such file"),
            (path.parent, "neither a file nor a device"),
            (fifo, "neither a file nor a device"),
            (appending, "O_APPEND"),
            (2**40, "never open"),
        ]:
            with pytest.raises(BackendError, match=cause):
                agent.register_file(file)
    for arguments in [("a\0b",), ("",), (-1,), (path, "append"), (0, "create")]:
        with pytest.raises(InvalidError):
            agent.register_file(*arguments)


def test_the_wrong_direction_is_named(agent, path):
    with pytest.raises(InvalidError, match="opened read-only"):
        move(agent, "write", noise(KIB), agent.register_file(path).blocks(KIB))
    with (
        open(os.open(path, os.O_WRONLY), "wb") as file,
        pytest.raises(BackendError, match="write-only"),
    ):
        move(agent, "read", pages(KIB), agent.register_file(file).blocks(KIB))


def test_an_unaligned_direct_write_is_refused_before_anything_moves(agent, path):
    try:
        file = agent.register_file(path, "write", direct=True)
    except BackendError:
        pytest.skip("the temporary folder does not offer O_DIRECT")
    remote = Blocks([(0, 4 * KIB, file.id), (4 * KIB + 1, 4 * KIB, file.id)], "FILE")
    with pytest.raises(InvalidError, match=r"descriptor 1 \(offset 4097.*O_DIRECT.*multiples of"):
        move(agent, "write", noise(8 * KIB), remote, 4 * KIB)
    assert path.read_bytes() == b"\7" * 8 * KIB


def write_until_it_fails(path, engine):
    source = noise(4 * MIB)
    with storage_agent("POSIX", engine=engine, thread_count=1) as agent:
        agent.register(source)
        remote = agent.register_file(path, "create").blocks(64 * KIB, 64)
        request = agent.write(Blocks.of(source, block_bytes=64 * KIB), "me", remote)
        with pytest.raises(BackendError) as caught:
            request.wait(TIMEOUT_S)
        failed = request.failures()
    with open(path, "rb") as file:
        written = file.read()
    assert written == source[: len(written)].tobytes()
    assert sorted(failed) == list(range(len(written) // (64 * KIB), 64))
    print(caught.value)


def write_past_the_size_limit(path, engine):
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB + 100 * KIB, MIB + 100 * KIB))
    write_until_it_fails(path, engine)


@pytest.mark.parametrize("engine", ["auto", "threads"])
def test_a_short_write_tells_where_it_stopped(tmp_path, engine):
    said = in_new_process(write_past_the_size_limit, tmp_path / "f", engine)
    assert "descriptor 17 " in said
    assert f"cut short at offset {MIB + 100 * KIB}: File too large" in said


def test_a_full_disk_tells_which_blocks_were_written(tmp_path):
    mount = f'mount -t tmpfs -o size=1500k tmpfs {tmp_path} && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace may be made here")
    assert "No space left" in in_new_process(
        write_until_it_fails, tmp_path / "f", "auto", prefix=prefix
    )


def test_a_full_device_is_an_error(agent):
    with pytest.raises(BackendError, match="No space left"):
        move(agent, "write", noise(KIB), agent.register_file("/dev/full", "write").blocks(KIB))


def test_a_write_that_the_device_has_failed_on_the_ring_is_not_tried_again():
    memory = noise(4 * KIB)
    with storage_agent("POSIX") as agent:
        agent.register(memory)
        device = agent.register_file("/dev/full", "write", sync=True).id
        remote = Blocks([(0, KIB, device, 2 * KIB, 4)], "FILE")
        request = agent.write(Blocks.of(memory, block_bytes=KIB), "me", remote)
        with pytest.raises(BackendError, match=r"No space left.*4 of 4"):
            request.wait(TIMEOUT_S)
        assert request.report().operations == 4


def test_a_cancelled_read_stops_early_and_its_outcomes_are_true():
    memory = noise(64 * MIB)
    with storage_agent("POSIX") as agent:
        agent.register(memory)
        local = Blocks([(memory.ctypes.data, memory.size, 0)] * 100_000)
        request = agent.read(
            local, "me", agent.register_file("/dev/zero").blocks(64 * MIB, 100_000)
        )
        with pytest.raises(kvferry.BusyError):
            request.failures()
        request.cancel()
        memory[:] = 9
        with pytest.raises(kvferry.CanceledError):
            request.done()
        assert request.failures()[99_999] is kvferry.CanceledError
    assert (memory == 9).all()
