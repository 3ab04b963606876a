"""Starts processes on the hosts of a fabric."""

import sys
from collections.abc import Callable

from benchmarks.fabric.endpoints import METRICS_PORT
from benchmarks.fabric.network import Fabric
from benchmarks.runner.process import Launch
from benchmarks.runner.worker import Worker

ENVIRONMENT = {
    "KVFERRY_SAME_HOST": "0",
    "KVFERRY_TCP_INTERFACES": "eth0",
    "KVFERRY_SPRAY_INTERFACES": "eth0",
    "UCX_TLS": "tcp",
    "KVFERRY_UCX_OWN_TCP": "0",  # Our TCP is an engine of its own.
    "UCX_NET_DEVICES": "eth0",
    "HF_HUB_OFFLINE": "1",
}
_TELEMETRY = {
    "NIXL_TELEMETRY_EXPORTER": "prometheus",
    "NIXL_TELEMETRY_PROMETHEUS_LOCAL": "y",
    "NIXL_TELEMETRY_PROMETHEUS_PORT": str(METRICS_PORT),
}


def start_host(
    fabric: Fabric,
    host: str,
    factory: Callable[..., object],
    *arguments: object,
    python: str = sys.executable,
) -> Worker:
    """The worker holds `factory(host, *arguments)`."""
    launch = Launch(ENVIRONMENT | _TELEMETRY, fabric.on(host))
    return Worker(host, factory, host, *arguments, python=python, launch=launch)
