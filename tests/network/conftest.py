import sys
from pathlib import Path

import pytest
from network_hosts import why_unavailable

# The fabric's tests use the benchmark's network.
sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))

from fabric.network import build_fabric


@pytest.fixture
def fabric():
    if why := why_unavailable():
        pytest.skip(f"cannot make network namespaces: {why}")
    with build_fabric(["a1", "b1"]) as fabric:
        yield fabric
