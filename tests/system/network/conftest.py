import pytest
from network_hosts import Network, why_unavailable

from benchmarks.fabric.network import build_fabric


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
