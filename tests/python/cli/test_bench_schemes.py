"""Several devices on a side."""

import re

import pytest
from installed_command import output_of, records_of, run

ONE_ROW = (
    "bench --backend=TCP --num_iter=16 --warmup_iter=1 --max_block_size=4096 --blocking"
    " --start_batch_size=2 --max_batch_size=2 --check_consistency"
)


def devices(scheme, initiators, targets):
    return f"--scheme={scheme} --num_initiator_dev={initiators} --num_target_dev={targets}"


@pytest.mark.parametrize(("mode", "op"), [("SG", "WRITE"), ("SG", "READ"), ("MG", "WRITE")])
@pytest.mark.parametrize(
    ("scheme", "initiators", "targets"),
    [("pairwise", 2, 2), ("onetomany", 1, 3), ("manytoone", 3, 1), ("tp", 2, 4), ("tp", 4, 2)],
)
def test_every_link_moves_its_own_bytes(spy, mode, op, scheme, initiators, targets):
    line = f"{ONE_ROW} --mode={mode} --op_type={op} {devices(scheme, initiators, targets)}"
    result = run(line, LD_PRELOAD=spy)
    assert result.returncode == 0, result.stderr
    posted = [int(size) for size in re.findall(r"spy: post (\d+)", result.stderr)]
    links = max(initiators, targets)
    assert posted == ([8192] * 32 * links if mode == "SG" else [8192 * links] * 32)


def test_the_consistency_check_covers_the_last_link(spy):
    line = f"{ONE_ROW} --mode=MG {devices('tp', 2, 4)}"
    result = run(line, LD_PRELOAD=spy, SPY_DROP_LAST_BLOCK="1")
    assert result.returncode == 1
    assert re.search("consistency check failed: .* on flow 3", result.stderr)


@pytest.mark.parametrize(
    ("flags", "links_in_total"),
    [
        (f"--mode=MG {devices('pairwise', 3, 3)} --prepared_xfer --scattered --pool_size=99999", 1),
        (f"--mode=MG {devices('manytoone', 3, 1)}", 3),
        (f"--mode=SG {devices('onetomany', 1, 2)} --prepared_xfer --pipeline_depth=2", 2),
    ],
)
def test_bandwidth_counts_pairs_and_not_fan_out(flags, links_in_total):
    (row,) = records_of(f"{ONE_ROW} {flags}")
    assert row["gb_per_s"] * row["avg_latency_us"] == pytest.approx(4.096)
    assert row["total_gb_per_s"] == pytest.approx(links_in_total * row["gb_per_s"])
    assert row["aggregate_gb_per_s"] is None


def test_pairs_of_processes_add_two_columns():
    line = f"{ONE_ROW} {devices('pairwise', 2, 2)} --device_list=lo,lo"
    _title, _blank, heading, _rule, row = output_of(line).splitlines()
    assert re.split(r" {2,}", heading)[3:5] == ["Aggregate B/W (GB/Sec)", "Network Util (%)"]
    own, aggregate, percent = map(float, row.split()[2:5])
    assert aggregate > own
    assert percent == pytest.approx(aggregate / (2 * 50) * 100, abs=2e-6)


def test_each_pair_takes_its_own_network_device():
    result = run(f"{ONE_ROW} {devices('pairwise', 2, 2)} --device_list=lo,absent0")
    assert result.returncode != 0
    assert "absent0" in result.stderr
    assert "lo,absent0" not in result.stderr
