import os

import numpy as np
import pytest

import kvferry
from remote import POOL_BYTES, ROUTES, Remote

os.environ.update(UCX_NET_DEVICES="lo", KVFERRY_TCP_INTERFACES="lo", OPENBLAS_NUM_THREADS="1")
for inherited in ("KVFERRY_SAME_HOST", "UCX_TLS", "NIXL_TELEMETRY_ENABLE"):
    os.environ.pop(inherited, None)


@pytest.fixture
def route(request, monkeypatch):
    """The same-host route, unless the test is marked `on_every_route`."""
    route = ROUTES[getattr(request, "param", "host")]
    usable = [backend.name for backend in kvferry.backends() if backend.unavailable is None]
    if route.backend not in usable:
        pytest.skip(f"this build has no {route.backend}")
    monkeypatch.setenv("KVFERRY_SAME_HOST", "1" if route.name == "shared_memory" else "0")
    return route


@pytest.fixture
def remote(route):
    with Remote(route.backend) as remote:
        yield remote


@pytest.fixture
def pool():
    return np.zeros(POOL_BYTES, np.uint8)


@pytest.fixture
def agent(route, pool):
    with kvferry.Agent("local", backends=[route.backend]) as agent:
        agent.register(pool)
        yield agent


@pytest.fixture
def peer(agent, remote, pool):
    """The name of `remote`, to which `agent` is connected."""
    name = agent.add_peer(remote.metadata)
    agent.read(pool[:1], name, remote.span(0, 1)).wait(30)
    pool[0] = 0
    return name
