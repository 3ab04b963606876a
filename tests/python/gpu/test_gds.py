"""GDS and GDS_MT on the fake cuFile: which way the bytes take, and that it is said."""

import os
import tempfile

import numpy as np
import pytest
from fake_cuda import BLOCK, BLOCKS, SIZE, TIMEOUT_S, GpuArray, on_fake_cuda, pattern

import kvferry
from kvferry import Blocks


def round_trip(backend, **options):
    """Gives the report of the READ, and what was logged."""
    source, back = GpuArray(pattern(1)), GpuArray(np.zeros(SIZE, np.uint8), 1)
    with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with kvferry.Agent("me", backends={backend: options}) as agent:
                agent.register(source, back)
                agent.register_file(file)
                device = agent.register_file(file).id
                remote = Blocks([(i * BLOCK, BLOCK, device) for i in range(BLOCKS)][::-1], "FILE")
                for start, array in [(agent.write, source), (agent.read, back)]:
                    request = start(Blocks.of(array, block_bytes=BLOCK), "me", remote)
                    request.wait(TIMEOUT_S)
                report = request.report()
        finally:
            os.dup2(stderr, 2)
        assert file.read() == pattern(1).reshape(BLOCKS, BLOCK)[::-1].tobytes()
        assert np.array_equal(back.contents(), pattern(1))
        return report, os.pread(log.fileno(), 4096, 0).decode()


@on_fake_cuda
def test_cufile_moves_the_bytes_in_batches_or_on_threads():
    for backend, options, way in [
        ("GDS", {"batch_limit": 10}, "cuFile, in batches"),
        ("GDS_MT", {}, "cuFile, on threads"),
    ]:
        report, log = round_trip(backend, **options)
        assert (report.route, report.route_reason, log) == ("storage", way, "")


@on_fake_cuda
def test_whatever_cufile_lacks_is_worked_around_and_said():
    for lacking, way, cause in [
        ("driver", "staged", "nvidia-fs is not loaded"),
        ("nvidia_fs", "staged", "neither nvidia-fs nor"),
        ("files", "staged", "the file system is not supported"),
        ("memory", "staged", "more than it may pin"),
        ("batches", "cuFile, without its batches", "cannot make a batch"),
        ("room", "cuFile, without its batches", "cannot start a batch"),
        ("room,answers", "cuFile, without its batches", "cannot start a batch"),
        ("answers", "cuFile, in batches", "holds a request's memory until cuFile answers"),
    ]:
        os.environ["FAKE_CUFILE"] = lacking
        report, log = round_trip("GDS")
        assert way in report.route_reason, report
        assert cause in log, log


@on_fake_cuda
def test_a_refused_batch_is_not_awaited_for_ever():
    os.environ["FAKE_CUFILE"] = "room,speech"
    report, log = round_trip("GDS", batch_limit=1, batch_pool_size=1)
    assert "without its batches" in report.route_reason
    assert "may still use" in log


@on_fake_cuda
def test_the_option_cufile_overrules_the_choice():
    report, log = round_trip("GDS", cufile="never")
    assert ("staged" in report.route_reason, log) == (True, "")
    os.environ["FAKE_CUFILE"] = "nvidia_fs"
    assert "compatibility mode" in round_trip("GDS", cufile="always")[0].route_reason
    os.environ["FAKE_CUFILE"] = "driver"
    with pytest.raises(kvferry.BackendError, match="cuFile cannot start"):
        round_trip("GDS_MT", cufile="always")


@on_fake_cuda
def test_an_error_of_cufiles_own_is_named_when_it_comes_in_errno():
    os.environ["FAKE_CUFILE"] = "rights"
    for backend in ("GDS", "GDS_MT"):
        with pytest.raises(kvferry.BackendError, match="a flag of the file is not supported"):
            round_trip(backend)


@on_fake_cuda
def test_a_full_disk_is_named_through_cufile_too():
    array = GpuArray(pattern(1))
    for backend in ("GDS", "GDS_MT"):
        with kvferry.Agent("me", backends=[backend]) as agent:
            agent.register(array)
            remote = agent.register_file("/dev/full", "write").blocks(SIZE)
            with pytest.raises(kvferry.BackendError, match="No space left"):
                agent.write(array, "me", remote).wait(TIMEOUT_S)
