"""What `kvferry bench` posts, checks and prints."""

import re
from collections import Counter

import pytest
from installed_command import output_of, run

COLUMNS = [
    "Block Size (B)",
    "Batch Size",
    "B/W (GB/Sec)",
    "Avg Lat. (us)",
    "Avg Prep (us)",
    "P99 Prep (us)",
    "Avg Post (us)",
    "P99 Post (us)",
    "Avg Tx (us)",
    "P99 Tx (us)",
    "Route",
]
SHORT = "bench --backend=TCP --num_iter=16 --warmup_iter=0"
ONE_ROW = f"{SHORT} --max_block_size=4096 --start_batch_size=4 --max_batch_size=4"


def table(line, **variables):
    _title, _blank, heading, _rule, *rows = output_of(line, **variables).splitlines()
    assert re.split(r" {2,}", heading) == COLUMNS
    return [dict(zip(COLUMNS, row.split(), strict=True)) for row in rows]


def sizes(rows):
    return [(int(row["Block Size (B)"]), int(row["Batch Size"])) for row in rows]


def calls(spy, line):
    result = run(line, LD_PRELOAD=spy)
    assert result.returncode == 0, result.stderr
    return Counter(re.findall(r"^spy: (.*)", result.stderr, re.MULTILINE))


@pytest.mark.parametrize("op", ["READ", "WRITE"])
@pytest.mark.parametrize(
    ("backend", "same_host", "route"),
    [
        ("UCX", "1", "shared_memory"),
        ("UCX", "0", "relay"),
        ("TCP", "0", "relay"),
        ("SPRAY", "0", "relay"),
    ],
)
def test_every_route_moves_the_right_bytes(op, backend, same_host, route):
    rows = table(
        f"{SHORT} --backend={backend} --op_type={op} --check_consistency --num_threads=2"
        " --max_block_size=65536 --max_batch_size=4",
        KVFERRY_SAME_HOST=same_host,
    )
    assert [row["Route"] for row in rows] == [route] * 15


@pytest.mark.parametrize("backend", ["UCX", "TCP", "UCCL"])
def test_a_device_and_backend_options_are_accepted(backend):
    line = f"{ONE_ROW} --backend {backend} --device_list lo --param num_workers=2"
    (row,) = table(line, KVFERRY_SAME_HOST="0")
    assert row["Route"] == "relay"


def test_batch_sizes_double_inside_block_sizes():
    rows = table(
        f"{SHORT} --start_block_size 1000 --max_block_size 3999 --start_batch_size 3"
        " --max_batch_size 6 --check_consistency true --prepared_xfer --total_buffer_size 12000"
    )
    assert sizes(rows) == [(1000, 3), (1000, 6), (2000, 3), (2000, 6)]


@pytest.mark.parametrize("threads", [1, 3])
def test_bandwidth_and_latency_come_from_one_wall_time(threads):
    (row,) = table(f"{ONE_ROW} --num_threads={threads}")
    bandwidth, latency = float(row["B/W (GB/Sec)"]), float(row["Avg Lat. (us)"])
    # Each is rounded in print, so each stands for an interval.
    lowest = (bandwidth - 5e-7) * (latency - 0.05)
    highest = (bandwidth + 5e-7) * (latency + 0.05)
    assert lowest <= 4096 * threads / 1000 <= highest


def test_iterations_are_rounded_up_and_divided_for_large_blocks(spy):
    line = (
        f"bench --backend=TCP --start_block_size={1 << 20} --max_block_size={2 << 20}"
        " --num_iter=17 --warmup_iter=1 --num_threads=2 --large_blk_iter_ftr=4"
    )
    posted = calls(spy, line)
    assert posted[f"post {1 << 20} bytes in 1"] == 24 + 8
    assert posted[f"post {2 << 20} bytes in 1"] == 6 + 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"create": 1, "post 16384 bytes in 4": 16}),
        ("--recreate_xfer", {"create": 16, "post 16384 bytes in 4": 16}),
        ("--recreate_xfer=0", {"create": 1, "post 16384 bytes in 4": 16}),
        ("--pipeline_depth=3", {"create": 3, "post 16384 bytes in 4": 16}),
        ("--pipeline_depth=99", {"create": 16, "post 16384 bytes in 4": 16}),
        ("--reregister_mem", {"create": 16, "post 16384 bytes in 4": 16}),
        ("--prepared_xfer", {"post 16384 bytes in 1": 16}),
    ],
)
def test_request_life(spy, flags, expected):
    assert calls(spy, f"{ONE_ROW} {flags}") == expected


@pytest.mark.parametrize("op", ["READ", "WRITE"])
def test_the_consistency_check_finds_a_missing_block(spy, op):
    line = f"{ONE_ROW} --op_type={op} --check_consistency"
    result = run(line, LD_PRELOAD=spy, SPY_DROP_LAST_BLOCK="1")
    assert result.returncode == 1
    assert "consistency check failed: thread 0, block 3, byte 0" in result.stderr
    assert "4096" not in result.stdout


def test_the_target_checks_its_notifications(spy):
    result = run(ONE_ROW, LD_PRELOAD=spy, SPY_FORGE_NOTIFICATION="1")
    assert result.returncode == 1
    assert "notification that does not belong to row 1" in result.stderr


@pytest.mark.parametrize("op", ["READ", "WRITE"])
@pytest.mark.parametrize(
    "flags",
    [
        "--pipeline_depth=3 --num_threads=2",
        "--pipeline_depth=3 --prepared_xfer --recreate_xfer",
        "--pipeline_depth=2 --reregister_mem",
        "--enable_pt=false",
        "--progress_threads=2 --blocking",
    ],
)
def test_every_way_of_posting_moves_the_right_bytes(op, flags):
    line = f"{ONE_ROW} --op_type={op} --check_consistency --warmup_iter=1 {flags}"
    assert sizes(table(line, KVFERRY_SAME_HOST="0")) == [(4096, 4)]


def test_the_example_of_nixlbench_runs_as_it_is_written():
    line = (
        "bench --initiator_seg_type=DRAM --target_seg_type=DRAM --start_block_size=4096"
        " --max_block_size=4096 --num_iter=100000"
    )
    assert sizes(table(line)) == [(4096, 1)]
