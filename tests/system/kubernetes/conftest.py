import pytest
from network_hosts import why_unavailable
from pods import Cluster


@pytest.fixture
def cluster():
    if why := why_unavailable():
        pytest.skip(f"cannot make network namespaces: {why}")
    with Cluster(environment={"KVFERRY_CPUS": "8"}) as cluster:
        yield cluster
