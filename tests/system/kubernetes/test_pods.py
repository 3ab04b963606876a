"""The set-up of docs/kubernetes.md."""

import os
import re
import time

import pytest
from network_hosts import TIMEOUT_S
from pods import MANIFESTS, ROLES, manifests

CONNECT = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], int(sys.argv[2])), 0.5)
except OSError as error:
    print("ended", type(error).__name__, sep="\\n")
"""
IDLE = "import kvferry, sys; agent = kvferry.Agent('idle'); print(flush=True); sys.stdin.read()"


def range_of(cluster):
    (text,) = {pod.variables("")["KVFERRY_PORT_RANGE"] for pod in cluster.pods.values()}
    first, last = map(int, text.split("-"))
    return range(first, last + 1)


def close_the_range(cluster):
    """Leaves the pods their metadata port alone."""
    (policy,) = manifests("NetworkPolicy").values()
    for rule in policy["ingress"]:
        rule["ports"] = [one for one in rule["ports"] if one["port"] == cluster.metadata_port]
    cluster.apply_policies([policy])


def put_on_one_node(cluster, **volumes):
    for role, pod in cluster.pods.items():
        pod.node, pod.volume = "prefill", volumes.get(role, "")
        pod.environment["KVFERRY_SOCKET_DIR"] = pod.volume


def test_the_manifests_move_a_cache(cluster):
    for backend, protocol in ("UCX", "TCP"), ("SPRAY", "UDP"):
        outcomes = cluster.move_cache(backend=backend)
        assert outcomes["decode"]["route"] == "relay"
        port = re.search(rf"{protocol} to 10\.1\.0\.2:(\d+)", outcomes["decode"]["reason"])[1]
        assert int(port) in range_of(cluster)
        for outcome in outcomes.values():
            assert outcome["user"] != 0
            assert not outcome["can_write"]
            assert "WARN" not in outcome["log"]


def test_the_firewall_drops_all_else_and_passes_the_whole_range(cluster):
    ports = range_of(cluster)
    for port, error in (ports[-1], "ConnectionRefusedError"), (ports[-1] + 1, "TimeoutError"):
        process = cluster.run("decode", "-c", CONNECT, "prefill", str(port))
        assert process.stdout.readline().strip() == error


def test_the_page_quotes_the_manifests():
    page = (MANIFESTS.parents[1] / "docs/kubernetes.md").read_text()
    lines = {line.strip() for file in MANIFESTS.iterdir() for line in file.read_text().split("\n")}
    quoted = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1].splitlines()
    assert {line.strip() for line in quoted if not line.startswith("#")} <= lines


def test_decode_waits_for_a_name_that_comes_later(cluster):
    cluster.resolve_prefill_to(None)
    # The resolver gives up at once, since the firewall would swallow its questions.
    cluster.pods["decode"].environment["RES_OPTIONS"] = "attempts:0"
    workers = {role: cluster.start_worker(role) for role in reversed(ROLES)}
    assert not workers["decode"].poll()
    cluster.resolve_prefill_to(cluster.pods["prefill"].address)
    cluster.outcomes(workers)


def test_behind_nat_the_pods_advertise_their_host_ports(cluster):
    """Each node forwards other port numbers to its pod, and no pod's own address is routed."""
    ports = range_of(cluster)
    inward, outward = [], []
    for number, pod in enumerate(cluster.pods.values(), 1):
        node, base = f"10.9.0.{number}", 20000 + 1000 * number
        pod.environment["KVFERRY_ADVERTISE_ADDRESS"] = f"{node}:{base}"
        forwarded = {base + i: port for i, port in enumerate(ports)}
        forwarded[cluster.metadata_port] = cluster.metadata_port
        inward += [
            f"ip daddr {node} {protocol} dport {outer} dnat to {pod.address}:{inner};"
            for outer, inner in forwarded.items()
            for protocol in ("tcp", "udp")
        ]
        outward.append(f"ip saddr {pod.address} snat to {node};")
    cluster.nft(
        "ip nodes",
        f"chain inward {{ type nat hook prerouting priority -100; {' '.join(inward)} }};"
        f"chain outward {{ type nat hook postrouting priority 100; {' '.join(outward)} }};"
        "chain apart { type filter hook prerouting priority -300;"
        " ip daddr { 10.1.0.2, 10.2.0.2 } drop; };",
    )
    cluster.resolve_prefill_to("10.9.0.1")
    assert "TCP to 10.9.0.1:21000" in cluster.move_cache()["decode"]["reason"]
    assert "UDP to 10.9.0.1:2100" in cluster.move_cache(backend="SPRAY")["decode"]["reason"]


def test_pods_of_one_node_share_memory_through_a_folder(cluster):
    put_on_one_node(cluster, prefill="/mnt/kvferry", decode="/mnt" + "/long" * 60)
    cluster.pods["decode"].security["runAsUser"] += 1
    close_the_range(cluster)
    assert cluster.move_cache()["decode"]["route"] == "shared_memory"
    assert cluster.move_cache(allocate=True)["decode"]["route"] == "mapped"
    assert not os.listdir(cluster.volume)


def test_the_sockets_of_killed_pods_are_swept_and_no_others(cluster):
    put_on_one_node(cluster, prefill="/mnt/kvferry", decode="/mnt/kvferry")
    bystanders = {"kvferry-0123456789abcdef.sock", "other"}  # plain files
    for name in bystanders:
        (cluster.volume / name).touch()
    with cluster.scope():
        cluster.run("prefill", "-c", IDLE)
        alive = set(os.listdir(cluster.volume))
        with cluster.scope():
            killed = cluster.run("decode", "-c", IDLE)
            both = set(os.listdir(cluster.volume))
            assert bystanders < alive < both
            killed.kill()
            give_up = time.monotonic() + TIMEOUT_S
            while list(cluster.pods["decode"].host.sockets()):
                assert time.monotonic() < give_up
        assert set(os.listdir(cluster.volume)) == both
        cluster.run("decode", "-c", IDLE)
        assert set(os.listdir(cluster.volume)) & both == alive
    assert cluster.move_cache()["decode"]["route"] == "shared_memory"


@pytest.mark.parametrize("volumes", [{}, {"decode": "/mnt/kvferry"}])
def test_without_the_folder_a_warning_names_it(cluster, volumes):
    put_on_one_node(cluster, **volumes)
    decode = cluster.move_cache()["decode"]
    assert decode["route"] == "relay"
    assert re.search(r"slower network route.*name it in KVFERRY_SOCKET_DIR", decode["log"])
    assert ("KVFERRY_SOCKET_DIR: No such file" in decode["reason"]) == bool(volumes)
