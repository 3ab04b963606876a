"""Scattered blocks, and the limit beside them."""

import pytest
from installed_command import records_of, run

SCATTERED = "bench --backend=TCP --num_iter=16 --warmup_iter=0 --scattered --blocking"
ONE_ROW = f"{SCATTERED} --max_block_size=4096 --start_batch_size=8 --max_batch_size=8"


def requests(spy, flags):
    """For each side, the requests as lists of blocks' numbers."""
    result = run(f"{ONE_ROW} --format=table {flags}", LD_PRELOAD=spy, SPY_LIST_BLOCKS="1")
    assert result.returncode == 0, result.stderr
    pairs = [line.split()[2:] for line in result.stderr.splitlines() if "spy: block" in line]
    sides = []
    for column in zip(*pairs, strict=True):
        addresses = [int(address) for address in column]
        numbers = [(address - min(addresses)) // 4096 for address in addresses]
        sides.append([numbers[at : at + 8] for at in range(0, len(numbers), 8)])
    return sides


def test_requests_use_up_the_pool_and_no_blocks_touch(spy):
    local, remote = requests(spy, f"--pool_size={128 * 4096}")
    assert local != remote
    for side in local, remote:
        blocks = [block for request in side for block in request]
        assert sorted(blocks) == list(range(128))
        assert any(request != sorted(request) for request in side)
        assert not any(block + 1 in request for request in side for block in request)


def test_the_seed_decides_the_blocks(spy):
    seeded = f"--pool_size={128 * 4096} --randomize_location_mode_seed="
    assert requests(spy, seeded + "1") == requests(spy, seeded + "1") != requests(spy, seeded + "2")


@pytest.mark.parametrize("op", ["READ", "WRITE"])
@pytest.mark.parametrize(("same_host", "kind"), [("1", "copy"), ("0", "socket")])
@pytest.mark.parametrize(
    "flags",
    [
        "--pool_size=1 --start_block_size=4097 --pipeline_depth=2",
        "--pool_size=4000000 --start_block_size=1153 --prepared_xfer --num_threads=2",
    ],
)
def test_odd_blocks_arrive_and_have_a_limit(op, same_host, kind, flags):
    rows = records_of(
        f"{SCATTERED} --op_type={op} --check_consistency --max_block_size=4097 {flags}"
        " --start_batch_size=5 --max_batch_size=5",
        KVFERRY_SAME_HOST=same_host,
    )
    assert {row["limit_kind"] for row in rows} == {kind}
    for row in rows:
        assert row["percent_of_limit"] == pytest.approx(
            100 * row["gb_per_s"] / row["limit_gb_per_s"]
        )


def test_the_consistency_check_finds_a_missing_block(spy):
    line = f"{ONE_ROW} --pool_size=4000000 --check_consistency"
    result = run(line, LD_PRELOAD=spy, SPY_DROP_LAST_BLOCK="1")
    assert result.returncode == 1
    assert "consistency check failed: thread 0, block 7, byte 0" in result.stderr
