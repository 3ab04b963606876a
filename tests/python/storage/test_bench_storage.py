"""`kvferry bench` against files and objects."""

import subprocess
import sys
from pathlib import Path

import pytest
from seaweed import ACCESS_KEY, BUCKET, SECRET_KEY
from storing import TIMEOUT_S

SHORT = (
    "--num_iter=2 --large_blk_iter_ftr=1 --warmup_iter=0 --num_threads=2 --check_consistency "
    "--max_block_size=8192 --start_batch_size=3 --max_batch_size=3"
)


def bench(line):
    command = [Path(sys.executable).with_name("kvferry"), "bench", *f"{SHORT} {line}".split()]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)


def assert_has_rows(result):
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()[4:]]
    assert [(row[0], row[-1]) for row in rows] == [("4096", "storage"), ("8192", "storage")]


@pytest.mark.parametrize("op", ["READ", "WRITE"])
@pytest.mark.parametrize(
    "flags",
    [
        "POSIX",
        "POSIX --num_files=2 --prepared_xfer",
        "GDS_MT --gds_batch_limit=128",
        "POSIX --num_initiator_dev=2 --pipeline_depth=2 --randomize_location_mode=blockaligned",
        "POSIX --reregister_mem --posix_kernel_queue_size=8 --gds_mt_num_threads=2",
        "POSIX --nocheck_consistency --randomize_location_mode=bytealigned",
    ],
)
def test_files_are_measured_checked_and_gone_afterwards(tmp_path, op, flags):
    assert_has_rows(bench(f"--op_type={op} --filepath={tmp_path} --backend {flags}"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("GDS --target_seg_type VRAM", "--target_seg_type has no effect"),
        ("POSIX --etcd_endpoints http://127.0.0.1:9", "--etcd_endpoints has no effect"),
        ("POSIX --device_list lo --progress_threads 2", "--progress_threads has no effect"),
        ("POSIX --posix_api_type AIO", "AIO has no effect"),
        ("POSIX --gds_mt_num_threads 999", "takes 0 to 256; using 256"),
    ],
)
def test_a_line_for_nixlbench_runs_with_a_warning(tmp_path, flags, warning):
    result = bench(f"--filepath={tmp_path} --backend {flags}")
    assert_has_rows(result)
    assert warning in result.stderr


@pytest.mark.parametrize("api", ["URING", "POSIXAIO"])
def test_the_api_type_sets_the_engine(tmp_path, api):
    line = f"--backend=POSIX --filepath={tmp_path} --posix_api_type={api}"
    assert "engine is given twice" in bench(f"{line} --param engine=auto").stderr
    result = bench(line)
    if api == "URING" and "kernel.io_uring_disabled" in result.stderr:
        pytest.skip("io_uring is not allowed here")
    assert_has_rows(result)


def test_named_files_share_the_blocks_and_stay(tmp_path):
    assert_has_rows(bench(f"--backend=POSIX --num_files=2 --filenames={tmp_path}/a,{tmp_path}/b"))
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [3 * 8192] * 2
    assert not any(file.stat().st_mode & 0o077 for file in tmp_path.iterdir())


@pytest.mark.parametrize("op", ["READ", "WRITE"])
def test_objects_are_measured_and_checked(server, amazon_client, op):
    account = f"--obj_access_key={ACCESS_KEY} --obj_secret_key={SECRET_KEY}"
    store = f"--obj_endpoint_override={server.endpoint} --obj_bucket_name={BUCKET}"
    assert_has_rows(bench(f"--backend=OBJ --op_type={op} {account} {store}"))
    assert amazon_client.head_object(Bucket=BUCKET, Key="kvferry-bench/5")["ContentLength"] == 8192


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("--backend=OBJ --param endpoint_override=127.0.0.1:9", "bucket"),
        ("--backend=POSIX --filepath=/no/such/folder", "/no/such/folder"),
        ("--backend=POSIX --target_seg_type=OBJ", "must be FILE"),
        ("--backend=POSIX --filenames=a,b", "--num_files is 1"),
        ("--backend=POSIX --scattered", "--randomize_location_mode"),
        ("--backend=POSIX --randomize_location_mode=bytealigned", "--check_consistency"),
    ],
)
def test_what_cannot_run_is_refused_by_name(line, culprit):
    result = bench(line)
    assert (result.returncode, culprit in result.stderr) == (2, True), result.stderr
