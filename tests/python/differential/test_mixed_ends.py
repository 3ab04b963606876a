"""Where one end runs NVIDIA's NIXL, kvferry's end names it, and the cure."""

import json
import re
import sys

import pytest
from installations import HERE, run
from network_hosts import Network, why_unavailable

NAMED = r"NVIDIA's NIXL.*Both ends must run kvferry.*KVFERRY_REPLACE_NIXL=1"


@pytest.fixture(scope="module")
def said():
    if why := why_unavailable():
        pytest.skip(f"cannot make network namespaces: {why}")
    with Network() as network:
        program = (sys.executable, HERE / "mixed_ends.py", "etcd", "tcpstore")
        support = str(HERE.parents[1] / "support")
        return json.loads(run(network.add_host().inside(*program), PYTHONPATH=support).stdout)


@pytest.mark.parametrize("way", ["add_peer", "add_remote_agent", "fetch", "etcd", "tcpstore"])
def test_its_metadata_is_named(said, way):
    assert re.search(f"MismatchError: .*the metadata comes from {NAMED}", said[way])


@pytest.mark.parametrize(
    "way", ["publish", "withdraw", "fetch with a secret", "fetch with no backend"]
)
def test_its_listener_is_named(said, way):
    assert re.search(rf"MismatchError: .*the listener at 127.0.0.1:\d+ is {NAMED}", said[way])


@pytest.mark.parametrize(
    "call", ["send_local_metadata", "fetch_remote_metadata", "invalidate_local_metadata"]
)
def test_our_listener_warns_of_its_client(said, call):
    assert re.fullmatch(f"kvferry WARN: .* was called by {NAMED}\n", said[call])
    assert "from 127.0.0.1" in said[call]


def test_its_descriptor_lists_load(said):
    assert said["descriptors"] == [[64, 8, 0]]
