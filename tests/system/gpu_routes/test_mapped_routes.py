"""What a mapping of the peer's memory must do, wherever the peer is."""

import pytest
from deployments import KIB, MIB, AgentError, driver_is_fake


def expect_mapped(seen, nbytes=4 * MIB):
    assert seen["route"] == "cuda_ipc", seen
    if driver_is_fake():
        assert (seen["through_host"], seen["bytes_between_devices"]) == (0, nbytes), seen


def test_small_blocks_cross_an_nvlink_cluster_in_a_few_launches(site, fake_driver):
    with site.pair("hosts", "fabric", 64 * MIB) as pair:
        seen = pair.move("READ", 8 * KIB)
    expect_mapped(seen, 64 * MIB)
    assert 1 <= seen["launches"] <= 8


@pytest.mark.parametrize("deployment", ["same", "pid"])
def test_fabric_memory_on_one_host_is_mapped_once(site, fake_driver, deployment):
    with site.pair(deployment, "fabric") as pair:
        for operation, new_mappings in ("READ", 1), ("WRITE", 0):
            seen = pair.move(operation, 64 * KIB)
            expect_mapped(seen)
            assert seen["ipc_mappings"] == new_mappings


@pytest.mark.parametrize("memory", ["malloc", "posix"])
def test_no_payload_takes_the_network_between_containers_of_one_host(site, fake_driver, memory):
    with site.pair("net", memory) as pair:
        before = site.bytes_on_cable()
        expect_mapped(pair.move("WRITE", 64 * KIB))
        assert 0 < site.bytes_on_cable() - before < 256 * KIB


@pytest.mark.parametrize(
    ("deployment", "memory", "used"),
    [
        ("same", "malloc", True),
        ("net", "posix", True),
        ("both", "fabric", True),
        ("hosts", "fabric", True),
        ("hosts", "fabric", False),
    ],
)
def test_deregistered_memory_is_out_of_reach(site, deployment, memory, used):
    with site.pair(deployment, memory) as pair:
        if used:
            expect_mapped(pair.move("WRITE", 64 * KIB))
        pair.deregister()
        if driver_is_fake():
            assert pair.initiator.counters()["ipc_mappings"] == 0
        pair.initiator.fill(1)
        pair.target.fill(2)
        for operation in "WRITE", "READ":
            with pytest.raises(AgentError, match=r"NotFoundError.*'target'"):
                pair.initiator.move(operation, 64 * KIB)
        assert pair.target.holds(2)
        assert pair.initiator.holds(1)

        pair.target.register()
        pair.introduce()
        expect_mapped(pair.move("WRITE", 64 * KIB))


@pytest.mark.parametrize(("deployment", "memory"), [("same", "malloc"), ("hosts", "fabric")])
def test_a_write_waits_for_the_stream_that_its_array_names(site, deployment, memory):
    with site.pair(deployment, memory) as pair:
        expect_mapped(pair.move("WRITE", 64 * KIB))
        assert not pair.initiator.write_before_the_fill(7)
        assert pair.target.count(7) == 4 * MIB


def test_ucx_opens_no_port_in_an_nvlink_cluster(site, fake_driver):
    def ports(memory):
        with site.pair("hosts", memory) as pair:
            pair.move("READ", 64 * KIB)
            return [sorted(where for where, _, _ in one.sockets()) for one in (site.near, site.far)]

    # test_ucx_ports.py shows that outside a cluster the ports are all ours.
    outside = ports("posix")
    assert all(outside)
    assert ports("fabric") == outside


def test_pods_that_share_a_folder_pass_posix_handles_through_it(site, fake_driver, tmp_path):
    """Without the folder they could not: see the deployment "both" in test_route_matrix.py."""
    with site.pair("both", "posix", settings={"KVFERRY_SOCKET_DIR": str(tmp_path)}) as pair:
        before = site.bytes_on_cable()
        for operation in "WRITE", "READ":
            expect_mapped(pair.move(operation, 64 * KIB))
        assert site.bytes_on_cable() - before < 4 * KIB  # the kernel's own chatter
        pair.initiator.kill()
        pair.deregister()


@pytest.mark.parametrize(("deployment", "route"), [("net", "cuda_ipc"), ("both", "shared_memory")])
def test_legacy_handles_take_the_folder_too(site, fake_driver, tmp_path, deployment, route):
    with site.pair(deployment, "malloc", settings={"KVFERRY_SOCKET_DIR": str(tmp_path)}) as pair:
        seen = pair.move("READ", 64 * KIB)
    assert seen["route"] == route, seen
    assert "TCP" not in seen["reason"]
