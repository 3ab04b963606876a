"""Every query of the Grafana dashboard, on a real Prometheus that scrapes real agents."""

import contextlib
import json
import re
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from scraped_host import TIMEOUT_S, eventually, freeze

import kvferry

ROOT = Path(__file__).parents[3]
DASHBOARD = json.loads((ROOT / "examples/grafana/kvferry.json").read_text())
DECODE = 'decode "0"\\'
READ, WRITTEN = 65536, 1000


class Prometheus:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/api/v1"

    def get(self, path, **parameters):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"{self.url}/{path}?{urllib.parse.urlencode(parameters)}"
        with opener.open(url, timeout=TIMEOUT_S) as response:
            return json.load(response)["data"]

    def await_scrape(self):
        """Returns the time of one that began after this call."""
        began = time.time()
        while time.time() < began + TIMEOUT_S:
            with contextlib.suppress(OSError):
                for series in self.get("query", query="timestamp(agent_tx_bytes_total)")["result"]:
                    if float(series["value"][1]) > began:
                        return float(series["value"][1])
            time.sleep(0.05)
        pytest.fail("Prometheus does not scrape")

    def legends(self, target, variables, at):
        """Runs a panel's query as Grafana does, and returns each line's value by its legend."""
        lines = {}
        for series in self.get("query", query=expand(target["expr"], variables), time=at)["result"]:
            legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
            assert legend.format_map(series["metric"]) not in lines
            lines[legend.format_map(series["metric"])] = float(series["value"][1])
        return lines


def expand(text, variables):
    return re.sub(r"\$(\w+)", lambda match: variables[match[1]], text)


@pytest.fixture
def prometheus(host, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"job_name": "kvferry", "static_configs": [{"targets": [f"127.0.0.1:{host.port}"]}]}
    config = tmp_path / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}))
    command = [
        ROOT / "build/prometheus/bin/prometheus",
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with subprocess.Popen(command) as process:
        yield Prometheus(port)
        process.kill()


def test_every_query_gives_what_the_agents_did(prometheus, host, start, spawn, monkeypatch):
    monkeypatch.setenv("KVFERRY_SAME_HOST", "0")
    monkeypatch.setenv("KVFERRY_CPUS", "2")
    # Every request falls in the second bucket, across which Prometheus interpolates.
    monkeypatch.setenv("NIXL_TELEMETRY_HISTOGRAM_BUCKETS_US", "0.5,1e9")
    ours, theirs = np.zeros(READ, np.uint8), np.ones(2 * READ, np.uint8)
    prefill = start("prefill", theirs, backends=["SPRAY"])
    decode = start(DECODE, ours, backends=["SPRAY", "TCP"], stall_timeout=float("inf"))
    decode.add_peer(prefill.metadata())
    monkeypatch.setenv("NIXL_TELEMETRY_ENABLE", "n")
    silent, _, (metadata, blocks_of_silent) = spawn("silent")
    blocks_of_silent = kvferry.Blocks([(blocks_of_silent.rows[0][0], READ, 0)])
    freeze(silent)
    decode.add_peer(metadata)

    def run(rounds):
        for _ in range(rounds):
            decode.read(ours, "prefill", kvferry.Blocks.of(theirs[:READ])).wait(TIMEOUT_S)
            decode.read(ours, "prefill", kvferry.Blocks.of(theirs[READ:])).wait(TIMEOUT_S)
            blocks = kvferry.Blocks.of(theirs[:WRITTEN])
            decode.write(ours[:WRITTEN], "prefill", blocks).wait(TIMEOUT_S)
            decode.read(ours, "silent", blocks_of_silent).close()

    def scrape_after(rounds):
        totals = {("tx",): 2 * rounds, ("rx",): rounds}
        eventually(lambda: host.of("prefill", "kvferry_served_requests_total", "direction"), totals)
        return prometheus.await_scrape()

    with decode.read(ours, "silent", blocks_of_silent):
        run(1)  # a rate needs each series from before
        began = scrape_after(1)
        run(10)
        ended = scrape_after(11)

    # A range from one scrape to another leaves nothing to extrapolate.
    span_ms = round((ended - began) * 1000) + 1
    variables = {"__rate_interval": f"{span_ms}ms"}
    labels = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        match = {"match[]": expand(series, variables)}
        labels[variable["name"]] = set(prometheus.get(f"label/{label}/values", **match))
        variables[variable["name"]] = variable["allValue"]
    assert labels == {"agent": {"prefill", DECODE}, "peer": {"prefill", "silent", DECODE}}

    def shown(variables):
        return {
            panel["title"]: {
                legend: value
                for target in panel["targets"]
                for legend, value in prometheus.legends(target, variables, ended).items()
            }
            for panel in DASHBOARD["panels"]
        }

    rate = 10 / (span_ms / 1000)
    read, written = 2 * READ * rate, WRITTEN * rate
    idle = {f"{DECODE} tx": 0, f"{DECODE} rx": 0}
    expected = {
        "Served bytes": {"prefill tx": read, "prefill rx": written} | idle,
        "Served bytes by peer and route": {
            f"{DECODE} relay tx": read,
            f"{DECODE} relay rx": written,
        },
        "Served requests": {"prefill tx": 2 * rate, "prefill rx": rate} | idle,
        "Requested bytes": {
            f"{DECODE} READ": read,
            f"{DECODE} WRITE": written,
            "prefill READ": 0,
            "prefill WRITE": 0,
        },
        "Requested bytes by peer and route": {
            "prefill relay rx": read,
            "prefill relay tx": written,
        },
        "Requests in flight by peer": {"silent": 1},
        "Latency by peer": {"prefill p50": 0.5e9, "prefill p99": 0.99e9},
        "Connections": {
            "prefill inbound": 1,
            "prefill outbound": 0,
            f"{DECODE} inbound": 0,
            f"{DECODE} outbound": 1,
        },
        "Registered memory": {"prefill": 2 * READ, DECODE: READ},
        "Errors": {f"{DECODE} canceled": rate},
        "Failed requests by peer": {"silent canceled": 11},
    }
    panels = shown(variables)
    resent = panels.pop("SPRAY retransmissions by peer")
    assert set(resent) == {"prefill", DECODE}
    assert all(0 <= share < 1 for share in resent.values())
    assert panels == {title: pytest.approx(lines, rel=0.01) for title, lines in expected.items()}

    assert not any(shown(variables | {"agent": "nobody"}).values())
    one_peer = shown(variables | {"peer": "silent"})
    assert {title for title, lines in one_peer.items() if "by peer" in title and lines} == {
        "Requests in flight by peer",
        "Failed requests by peer",
    }


def test_every_panel_and_variable_takes_the_chosen_data_source():
    chooser, *variables = DASHBOARD["templating"]["list"]
    assert (chooser["type"], chooser["query"]) == ("datasource", "prometheus")
    for user in variables + DASHBOARD["panels"]:
        assert user["datasource"] == {"type": "prometheus", "uid": f"${{{chooser['name']}}}"}
