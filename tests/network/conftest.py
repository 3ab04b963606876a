import sys
from pathlib import Path

import pytest
from network_hosts import Network, why_unavailable

# The fabric's tests use the benchmark's network.
sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))

from fabric.network import build_fabric


@pytest.fixture
def fabric():
    if why := why_unavailable():
        pytest.skip(f"cannot make network namespaces: {why}")
    with build_fabric(["a1", "b1"]) as fabric:
        yield fabric


@pytest.fixture
def network():
    if why := why_unavailable():
        pytest.skip(f"cannot make network namespaces: {why}")
    with Network() as network:
        yield network


@pytest.fixture
def initiator(network):
    return network.add_host()


@pytest.fixture
def target(network):
    return network.add_host()
