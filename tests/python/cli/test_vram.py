"""VRAM in `kvferry bench` and the GPUs in `kvferry info`, on the driver in FAKE_CUDA_DIR."""

import os
from pathlib import Path

import pytest
from installed_command import output_of, records_of, run

FAKE_CUDA = Path(os.environ.get("FAKE_CUDA_DIR", Path(__file__).parents[3] / "build/fake_cuda"))
SHORT = "bench --num_iter=16 --warmup_iter=0 --max_batch_size=4 --check_consistency"
ONE_ROW = f"{SHORT} --backend=TCP --max_block_size=4096 --start_batch_size=4"
BOTH_VRAM = "--initiator_seg_type=VRAM --target_seg_type=VRAM"

needs_fake_driver = pytest.mark.skipif(
    "REAL_CUDA" in os.environ, reason="it chooses the GPUs or the driver's version"
)


@pytest.fixture(autouse=True)
def fake_cuda(monkeypatch):
    assert (FAKE_CUDA / "libcuda.so.1").exists(), "make test-python builds the fake driver"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(FAKE_CUDA), prepend=os.pathsep)


@pytest.fixture(params=["no device", "no driver"])
def reason_for_no_gpu(request, monkeypatch, tmp_path):
    if request.param == "no device":
        monkeypatch.setenv("FAKE_CUDA_DEVICES", "0")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        return "CUDA_ERROR_NO_DEVICE"
    # An empty file hides the real driver too, where there is one.
    (tmp_path / "libcuda.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    return "the CUDA driver cannot be loaded"


def routes(line, **variables):
    return [row.split()[-1] for row in output_of(line, **variables).splitlines()[4:]]


@pytest.mark.parametrize("op", ["READ", "WRITE"])
@pytest.mark.parametrize(
    ("initiator", "target", "same_host", "route"),
    [
        ("VRAM", "VRAM", "1", "cuda_ipc"),
        ("DRAM", "VRAM", "1", "cuda_ipc"),
        ("VRAM", "DRAM", "1", "shared_memory"),
        ("VRAM", "VRAM", "0", "relay"),
        ("DRAM", "VRAM", "0", "relay"),
        ("VRAM", "DRAM", "0", "relay"),
    ],
)
def test_every_mix_moves_the_right_bytes(op, initiator, target, same_host, route):
    line = (
        f"{SHORT} --op_type={op} --initiator_seg_type={initiator} --target_seg_type={target}"
        " --max_block_size=8192 --num_threads=2"
    )
    assert routes(line, KVFERRY_SAME_HOST=same_host, KVFERRY_CUDA_IPC=same_host) == [route] * 6


@needs_fake_driver
@pytest.mark.parametrize("mode", ["SG", "MG"])
def test_each_device_is_a_gpu(mode):
    line = f"{ONE_ROW} {BOTH_VRAM} --mode={mode} --num_initiator_dev=2 --num_target_dev=2"
    assert routes(line, FAKE_CUDA_DEVICES="2") == ["cuda_ipc"]
    assert (
        "--num_initiator_dev is 2, and this host has 1 GPU"
        in run(f"{line} --target_seg_type=DRAM", FAKE_CUDA_DEVICES="1").stderr
    )


def test_scattered_vram_is_checked_and_has_no_limit():
    (row,) = records_of(f"{ONE_ROW} {BOTH_VRAM} --scattered --pool_size=262144")
    assert (row["route"], row["limit_gb_per_s"]) == ("cuda_ipc", None)


def test_prepared_lists_have_each_sides_type():
    assert routes(f"{ONE_ROW} --target_seg_type=VRAM --prepared_xfer") == ["cuda_ipc"]


@pytest.mark.parametrize("op", ["READ", "WRITE"])
def test_the_consistency_check_looks_at_the_gpu(spy, op):
    result = run(f"{ONE_ROW} {BOTH_VRAM} --op_type={op}", LD_PRELOAD=spy, SPY_DROP_LAST_BLOCK="1")
    assert result.returncode == 1
    assert "consistency check failed: thread 0, block 3, byte 0" in result.stderr


@needs_fake_driver
def test_a_buffer_too_large_for_the_gpu_is_named():
    result = run(f"bench {BOTH_VRAM} --max_block_size={8 << 20}", FAKE_CUDA_MEMORY_MIB="4")
    assert result.returncode == 1
    assert f"allocate {8 << 20} bytes on the GPU: CUDA_ERROR_OUT_OF_MEMORY" in result.stderr


@pytest.mark.parametrize("flag", ["--initiator_seg_type", "--target_seg_type"])
def test_vram_without_a_gpu_is_refused(reason_for_no_gpu, flag):
    result = run(f"{ONE_ROW} {flag}=VRAM")
    assert (result.returncode, result.stdout) == (2, "")
    (complaint,) = result.stderr.splitlines()
    assert flag in complaint
    assert reason_for_no_gpu in complaint


@pytest.mark.usefixtures("reason_for_no_gpu")
def test_dram_needs_no_gpu():
    assert routes(ONE_ROW) == ["shared_memory"]


@needs_fake_driver
def test_info_lists_the_driver_and_its_gpus():
    info = output_of("info", FAKE_CUDA_DEVICES="2", FAKE_CUDA_DRIVER_VERSION="12080")
    section = info.partition("\n\nCUDA: ")[2].partition("\n\n")[0]
    assert section.splitlines()[1:] == [
        "  Version: 12.8",
        "  GPUs:",
        "    0: Fake (not a GPU)",
        "    1: Fake (not a GPU)",
    ]


def test_info_says_why_there_is_no_gpu(reason_for_no_gpu):
    assert reason_for_no_gpu in output_of("info").partition("  GPUs: none: ")[2]
