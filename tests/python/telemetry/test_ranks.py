"""Prometheus with several processes."""

import time
from pathlib import Path

import pytest
from scraped_host import TIMEOUT_S

NIXL_PYTHON = Path(__file__).parents[3] / "build/nixl/bin/python"

both_exporters = pytest.mark.parametrize("exporter", ["prometheus", "prometheus_mp"])


@both_exporters
def test_every_rank_is_scraped_and_another_serves_when_the_first_dies(host, exporter):
    host.settings["NIXL_TELEMETRY_EXPORTER"] = exporter
    ranks = [host.start(f"rank{number}") for number in range(3)]
    for number, rank in enumerate(ranks):
        rank.do(f"WRITE {100 + number}")
    assert host.values("agent_tx_bytes_total") == {"rank0": 100, "rank1": 101, "rank2": 102}

    ranks[0].do(f"fork {host.lifeline[0]}")
    ranks[0].kill()
    ranks[2].do("WRITE 1000")
    totals = host.values("agent_tx_bytes_total")
    assert (totals["rank1"], totals["rank2"]) == (101, 1102)
    assert host.values("agent_tx_last_bytes")["rank2"] == 1000


@pytest.mark.parametrize(("ttl", "names"), [("3600", {"stays", "goes"}), ("0", {"stays"})])
def test_a_dead_ranks_last_values_stay_until_they_are_stale(host, tmp_path, ttl, names):
    host.settings |= {
        "NIXL_TELEMETRY_EXPORTER": "prometheus_mp",
        "NIXL_TELEMETRY_MP_STALE_TTL": ttl,
    }
    host.start("stays")
    host.start("goes").kill()
    assert set(host.values("agent_memory_registered_total")) == names
    assert len(list(tmp_path.glob("*counters*"))) == len(names)


def test_agents_that_share_a_name_have_distinct_series(host):
    host.start("same").kill()
    host.start("same").do("READ 1")
    second = host.start("same")
    second.do("READ 2")
    assert host.values("agent_rx_bytes_total", "pid") == {None: 1, str(second.process.pid): 2}
    host.ranks[1].kill()
    assert host.values("agent_rx_bytes_total", "pid")[str(second.process.pid)] == 2


def test_bytes_by_peer_and_histograms(host):
    rank = host.start("a", NIXL_TELEMETRY_HISTOGRAM_BUCKETS_US="0.5, 1e9")
    for order in ("READ 5", "READ 6", "WRITE 7"):
        rank.do(order)
    assert host.values("agent_peer_bytes_total", "direction") == {"rx": 11, "tx": 7}
    assert set(host.values("agent_peer_bytes_total", "route")) == {"self"}
    assert host.values("agent_xfer_time_us_bucket", "le") == {"0.5": 0, "1e9": 3, "+Inf": 3}
    assert host.values("agent_xfer_time_us_sum") == host.values("agent_xfer_time_total")


@both_exporters
def test_dashboards_find_every_series_that_nixl_exports(host, exporter):
    host.settings |= {"NIXL_TELEMETRY_EXPORTER": exporter, "LOCAL_RANK": "3"}

    def series_of(**library):
        rank = host.start("a", **library)
        rank.do("WRITE 100")
        deadline = time.monotonic() + TIMEOUT_S
        while host.values("agent_tx_requests_num_total") != {"a": 1}:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        series = {
            (
                family.type,
                sample.name,
                *sorted((sample.labels | {"pid": "pid" in sample.labels}).items()),
            ): None if "time" in sample.name else sample.value
            for family in host.families()
            for sample in family.samples
            if sample.name.startswith("agent_") and sample.name != "agent_peer_bytes_total"
        }
        host.stop()
        return series

    assert series_of() == series_of(python=NIXL_PYTHON, module="nixl._api")
