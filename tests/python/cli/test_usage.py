"""Help, the version, and command lines that are refused."""

import re
import subprocess
from importlib.metadata import version

import pytest
from installed_command import COMMAND, output_of, run


def test_version_is_the_package_version():
    assert output_of("--version") == f"kvferry {version('kvferry')}\n"


@pytest.mark.parametrize("command", ["", "info", "bench"])
def test_help(command):
    assert output_of(f"{command} --help").startswith(f"Usage: kvferry {command}")


def test_bench_has_the_defaults_of_nixlbench():
    defaults = dict(re.findall(r"--(\w+) .*\(default (\w+)\)", output_of("bench --help")))
    expected = {
        "backend": "UCX",
        "device_list": "all",
        "op_type": "WRITE",
        "initiator_seg_type": "DRAM",
        "target_seg_type": "DRAM",
        "start_block_size": "4096",
        "max_block_size": str(64 << 20),
        "start_batch_size": "1",
        "max_batch_size": "1",
        "total_buffer_size": str(8 << 30),
        "num_iter": "1000",
        "warmup_iter": "100",
        "large_blk_iter_ftr": "16",
        "num_threads": "1",
        "check_consistency": "false",
        "recreate_xfer": "false",
        "prepared_xfer": "false",
        "num_files": "1",
        "storage_enable_direct": "false",
        "scheme": "pairwise",
        "mode": "SG",
        "pipeline_depth": "1",
        "asio_port": "12345",
    }
    assert {name: defaults[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("", "name a command"),
        ("ferry", "'ferry'"),
        ("--version now", "'now'"),
        ("info --all", "'--all'"),
        ("bench fast", "'fast'"),
        ("bench --scheme=ring", "--scheme"),
        ("bench --num", "--num is not supported"),
        ("bench --num_iter", "--num_iter needs a value"),
        ("bench --backend --num_iter=1", "--backend needs a value"),
        ("bench --backend=", "--backend needs a value"),
        ("bench --num_iter=0", "--num_iter"),
        ("bench --num_iter -1", "--num_iter"),
        ("bench --num_iter=2147483648", "--num_iter"),
        ("bench --warmup_iter=", "--warmup_iter"),
        ("bench --num_threads=0", "--num_threads"),
        ("bench --large_blk_iter_ftr=0", "--large_blk_iter_ftr"),
        ("bench --start_block_size=4K", "'4K'"),
        ("bench --max_block_size=99999999999999999999999", "--max_block_size"),
        ("bench --check_consistency=maybe", "'maybe'"),
        ("bench --op_type=COPY", "'COPY'"),
        ("bench --initiator_seg_type=FILE", "--initiator_seg_type"),
        ("bench --target_seg_type vram", "--target_seg_type"),
        ("bench --device_list=lo --param device_list=lo", "device_list is given twice"),
        ("bench --backend=TCP --device_list=absent0", "absent0"),
        ("bench --max_block_size=512", "--start_block_size (4096) exceeds"),
        ("bench --start_batch_size=2", "--start_batch_size (2) exceeds"),
        ("bench --max_batch_size=256", "--total_buffer_size"),
        ("bench --max_block_size=4096 --num_threads=2 --total_buffer_size=8191", "--total_buffer"),
        (f"bench --max_block_size={1 << 62} --max_batch_size=4", "--total_buffer_size"),
        (f"bench --max_block_size={1 << 60} --total_buffer_size={1 << 60}", "this machine has"),
        ("bench --backend=PIGEON", "PIGEON"),
        ("bench --param streams", "NAME=VALUE"),
        ("bench --param==1", "NAME=VALUE"),
        ("bench --backend=TCP --param colour=red", "colour"),
        ("bench --param num_workers=many", "many"),
    ],
)
def test_a_bad_command_line_is_refused_by_name(line, culprit):
    result = run(line)
    assert (result.returncode, result.stdout) == (2, "")
    (complaint,) = result.stderr.splitlines()
    assert culprit in complaint


def test_output_that_cannot_be_written_is_an_error():
    with open("/dev/full", "w") as full:
        result = subprocess.run([COMMAND, "--help"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert "cannot write the output" in result.stderr
