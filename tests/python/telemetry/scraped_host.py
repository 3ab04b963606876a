"""Agents that share a Prometheus port, which is read by Prometheus's own parser."""

import http.client
import importlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import kvferry

TIMEOUT_S = 60


def eventually(read, wanted):
    deadline = time.monotonic() + TIMEOUT_S
    while (found := read()) != wanted:
        assert time.monotonic() < deadline, f"{found} is not {wanted}"
        time.sleep(0.03)


def freeze(process):
    os.kill(process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


def serve(pipe, name, on_gpu):
    """Sends its metadata and blocks, and reads those of a peer if it is sent any."""
    memory = np.ones(1 << 20, np.uint8)
    memory = importlib.import_module("fake_cuda").GpuArray(memory) if on_gpu else memory
    with kvferry.Agent(name, backends=["TCP"]) as agent, agent.register(memory):
        pipe.send((agent.metadata(), kvferry.Blocks.of(memory)))
        metadata, blocks = pipe.recv()
        with agent.read(memory, agent.add_peer(metadata), blocks) as request:
            request.wait(TIMEOUT_S)
            pipe.send(request.report().route)


class Rank:
    def __init__(self, name, settings, python, module, lifeline):
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("rank.py"), module, name],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            pass_fds=[lifeline],
        )
        self._await_ready()

    def _await_ready(self):
        assert "ready\n" in self.process.stdout

    def do(self, order):
        print(order, file=self.process.stdin, flush=True)
        self._await_ready()

    def kill(self):
        self.process.kill()
        self.process.wait()


class Host:
    def __init__(self, directory):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.ranks = []
        self.lifeline = os.pipe()
        self.settings = {
            "UCX_NET_DEVICES": "lo",
            "KVFERRY_TCP_INTERFACES": "lo",
            "NIXL_TELEMETRY_ENABLE": "y",
            "NIXL_TELEMETRY_EXPORTER": "prometheus",
            "NIXL_TELEMETRY_PROMETHEUS_LOCAL": "y",
            "NIXL_TELEMETRY_PROMETHEUS_PORT": str(self.port),
            "NIXL_TELEMETRY_MULTIPROC_DIR": str(directory),
        }

    def start(self, name, python=sys.executable, module="kvferry.nixl", **settings):
        self.ranks.append(Rank(name, self.settings | settings, python, module, self.lifeline[0]))
        return self.ranks[-1]

    def families(self):
        deadline = time.monotonic() + TIMEOUT_S
        while True:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
            try:
                connection.request("GET", "/metrics")
                page = connection.getresponse().read().decode()
                return list(text_string_to_metric_families(page))
            except ConnectionError:
                assert time.monotonic() < deadline
                time.sleep(0.05)
            finally:
                connection.close()

    def samples(self):
        samples = [sample for family in self.families() for sample in family.samples]
        series = [(sample.name, *sorted(sample.labels.items())) for sample in samples]
        assert len(set(series)) == len(series)
        return samples

    def values(self, metric, label="agent_name"):
        return {s.labels.get(label): s.value for s in self.samples() if s.name == metric}

    def of(self, agent, metric, *labels):
        """One agent's values, by those labels."""
        return {
            tuple(sample.labels[label] for label in labels): sample.value
            for sample in self.samples()
            if sample.name == metric and sample.labels["agent_name"] == agent
        }

    def stop(self):
        for rank in self.ranks:
            rank.kill()
            rank.process.stdin.close()
            rank.process.stdout.close()
        self.ranks.clear()
