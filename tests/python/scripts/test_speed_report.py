"""The speed benchmark's verdicts and tables, on made-up figures, and its check of the bytes."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks.runner.process import ROOT
from benchmarks.runner.results import Samples, save
from benchmarks.speed.cases import LATENCY
from benchmarks.speed.comparisons import COMPARISONS
from benchmarks.speed.pool import Pool
from benchmarks.speed.suite import SUITE


def winning_results():
    """kvferry is a hundred times better than every other engine, and level with the limit."""
    results = {name: Samples() for name in COMPARISONS}
    for name, comparison in COMPARISONS.items():
        for key, engine in comparison.engines.items():
            slowness = 1 if engine.library == "kvferry" else 100
            for case in comparison.cases:
                if engine.library == "baseline":
                    figures = {} if case == LATENCY else {"GB/s poor": 1, "GB/s good": 10}
                elif case == LATENCY:
                    figures = {"median us": slowness, "p99 us": 2 * slowness}
                else:
                    figures = {"GB/s": 10 / slowness, "CPU ms/GB": slowness}
                results[name].add(key, case.name, figures)
    return results


def misses(results):
    targets = [each for name in results for each in SUITE.parts[name].targets(results[name])]
    return [(each.group, each.name) for each in targets if not each.is_met()]


@pytest.mark.parametrize(
    ("part", "engine", "case", "figure", "met", "missed", "claim"),
    [
        ("host", "nixl-best", "READ 512 B", "GB/s", 1.24, 1.26, "allocated"),
        ("host", "kvferry", "WRITE 2 MiB", "GB/s", 0.106, 0.104, "NIXL at its best"),
        ("host", "nixl-best", LATENCY.name, "median us", 2.1, 1.9, "allocated"),
        ("host", "limit", "READ 4 KiB", "GB/s poor", 11.7, 11.8, "limit"),
        ("host", "kvferry", LATENCY.name, "p99 us", 199, 201, "p99"),
        ("tcp", "limit", "READ 4 KiB", "GB/s poor", 11.1, 11.2, "limit"),
        ("tcp", "nixl-best", "READ 32 KiB", "CPU ms/GB", 1.1, 0.9, "UCX backend: CPU"),
        ("tcp", "nixl-best", "WRITE 4 KiB", "GB/s", 1.42, 1.44, "UCX backend"),
        ("tcp", "mooncake", "READ 2 MiB", "GB/s", 9.9, 10.1, "Mooncake"),
        ("host-shapes", "nixl-best", "READ 1152 B", "GB/s", 3.8, 3.9, "other shapes"),
        ("tcp-shapes", "nixl-best", "WRITE 72 KiB", "GB/s", 9.0, 9.2, "other shapes"),
    ],
)
def test_a_target_turns_at_its_figure(part, engine, case, figure, met, missed, claim):
    results = winning_results()
    samples = results[part].values[engine][case]
    samples[figure] = [met, missed, met]
    assert misses(results) == []
    samples[figure] = [missed, met, missed]
    assert {(claim in title, name) for title, name in misses(results)} == {(True, case)}


def report(path):
    command = [sys.executable, "-m", "benchmarks", "speed", "--saved", "--results", path]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)


def test_the_report_fails_on_a_miss_and_says_what_is_absent(tmp_path):
    results, path = winning_results(), tmp_path / "bench.json"
    save(results, path)
    passed = report(path)
    assert passed.returncode == 0
    assert "| READ, Limit: a bare socket | 10.0 | 10.0 | 10.0 | 10.0 | 10.0 |" in passed.stdout
    assert "Not measured: posting, costs." in passed.stdout

    results["host"].values["nixl-best"]["READ 512 B"]["GB/s"] = [1.6]
    save(results, path)
    failed = report(path)
    assert failed.returncode == 1
    assert "| 10 of 11 | READ 512 B: 6.25, not at least 8 |" in failed.stdout
    assert "10.0 against 1.60 GB/s" in failed.stdout

    results["host"].trial = "it was small"
    save(results, path)
    trial = report(path)
    assert trial.returncode == 0
    assert "not judged: it was small" in trial.stdout

    path.write_text("[]")
    assert f"cannot read results from {path}" in report(path).stderr


@pytest.mark.parametrize("damaged", [None, 150, 5000])
def test_a_wrong_or_stray_byte_is_noticed(damaged):
    source, destination = Pool(8192), Pool(8192)
    source.fill()
    destination._bytes[100:200] = source._bytes[4000:4100]
    if damaged:
        destination._bytes[damaged] = destination._bytes[damaged] % 255 + 1
    arrived = destination.holds_only(*np.array([[100], [4000], [100]]))
    assert arrived == (damaged is None)
