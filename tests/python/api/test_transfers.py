import time

import numpy as np
import pytest

import kvferry
from kvferry import Blocks
from remote import POOL_BYTES, TIMEOUT_S, on_every_route, pattern

BLOCK = 512


@on_every_route
def test_read_reports_route_and_timing(agent, peer, remote, pool, route):
    before = time.monotonic_ns()
    with agent.read(pool, peer, remote.span()) as request:
        request.wait(TIMEOUT_S)
        assert request.done()
        report = request.report()
    assert np.array_equal(pool, pattern())
    assert (report.backend, report.route, report.nbytes) == (*route, POOL_BYTES)
    assert report.route_reason
    assert before <= report.start_ns < report.start_ns + report.transfer_ns <= time.monotonic_ns()


@on_every_route
def test_scattered_write_notifies_and_touches_nothing_else(agent, peer, remote, pool):
    rng = np.random.default_rng(1)
    pool[:] = rng.integers(0, 256, POOL_BYTES, np.uint8)
    ours, theirs = (rng.permutation(POOL_BYTES // BLOCK)[:3000] for _ in range(2))
    with (
        agent.prepare(Blocks.of(pool, block_bytes=BLOCK)) as local,
        agent.prepare(remote.blocks(BLOCK), peer=peer) as far,
        local.write(ours, far, theirs, notify=b"\0here"),
    ):
        assert len(local) == len(far) == POOL_BYTES // BLOCK
        assert remote.call("receive", TIMEOUT_S) == kvferry.Notification("local", b"\0here")
    expected = pattern().reshape(-1, BLOCK)
    expected[theirs] = pool.reshape(-1, BLOCK)[ours]
    assert np.array_equal(remote.call("contents"), expected.ravel())


def test_one_off_request_takes_strided_blocks(agent, peer, remote, pool):
    far = Blocks([(remote.address, 8, 0, 100, 3), (remote.address + 1000, 8, 0, 16, 2)])
    agent.read(Blocks.of(pool[:40], block_bytes=8), peer, far).wait(TIMEOUT_S)
    expected = [pattern()[at : at + 8] for at in (0, 100, 200, 1000, 1016)]
    assert np.array_equal(pool[:40], np.concatenate(expected))
    assert not pool[40:].any()


def test_repost_moves_and_notifies_again(agent, peer, remote, pool):
    with agent.read(pool, peer, remote.span(), notify=b"again") as request:
        request.wait(TIMEOUT_S)
        pool[:] = 0
        request.repost()
        request.wait(TIMEOUT_S)
    assert np.array_equal(pool, pattern())
    assert [remote.call("receive", TIMEOUT_S).message for _ in range(2)] == [b"again"] * 2


def test_request_outlives_its_lists_and_merges_neighbours(agent, pool):
    pool[:32] = 5
    blocks = Blocks.of(pool, block_bytes=8)
    with agent.prepare(blocks) as local, agent.prepare(blocks, peer=agent.name) as target:
        request = local.write(range(4), target, range(8, 12))
    request.wait(TIMEOUT_S)
    assert (request.report().route, request.report().descriptors) == ("self", 1)
    assert pool[64:96].tolist() == [5] * 32


def test_running_request_times_out_and_refuses_a_repost(agent, peer, remote, pool):
    with remote.paused():
        request = agent.read(pool, peer, remote.span())
        with pytest.raises(TimeoutError):
            request.wait(0.01)
        with pytest.raises(kvferry.BusyError):
            request.repost()
        assert not request.done()
    request.wait(TIMEOUT_S)
    assert np.array_equal(pool, pattern())


@on_every_route
def test_cancelled_read_writes_nothing_more(agent, peer, remote, pool):
    with remote.paused():
        request = agent.read(pool[1:], peer, remote.span(1, POOL_BYTES - 1))
        request.cancel()
    with pytest.raises(kvferry.CanceledError):
        request.done()
    agent.read(pool[:1], peer, remote.span(0, 1)).wait(TIMEOUT_S)
    assert not pool[1:].any()


@on_every_route
def test_peer_death_fails_the_request(agent, peer, remote, pool):
    remote.pause()
    request = agent.read(pool, peer, remote.span())
    remote.kill()
    with pytest.raises(kvferry.DisconnectedError, match="remote"):
        request.wait(TIMEOUT_S)


def test_frozen_peer_stalls_the_request(remote, pool):
    with kvferry.Agent("impatient", backends=["TCP"], stall_timeout=0.2) as agent:
        agent.register(pool)
        remote.pause()
        with pytest.raises(kvferry.StalledError, match="remote"):
            agent.read(pool, agent.add_peer(remote.metadata), remote.span()).wait(TIMEOUT_S)


def test_deregistered_memory_is_out_of_reach(agent, peer, remote, pool):
    remote.call("deregister")
    with pytest.raises(kvferry.NotFoundError):
        agent.write(pool, peer, remote.span()).wait(TIMEOUT_S)
    assert np.array_equal(remote.call("contents"), pattern())


def test_removed_peer_is_unknown(agent, peer, remote, pool):
    agent.remove_peer(peer)
    with pytest.raises(kvferry.NotFoundError, match="remote"):
        agent.read(pool, peer, remote.span())


def test_partial_metadata_shows_only_its_registrations(agent, pool):
    shown = np.ones(64, np.uint8)
    with kvferry.Agent("other", backends=["TCP"]) as other:
        peer = other.add_peer(agent.metadata(agent.register(shown)))
        assert len(other.prepare(Blocks.of(shown), peer=peer)) == 1
        with pytest.raises(kvferry.NotFoundError):
            other.prepare(Blocks.of(pool), peer=peer)


@on_every_route
def test_notifications_arrive_in_order_from_an_unknown_sender(agent, remote):
    assert agent.receive(0) is None
    assert agent.receive(0.01) is None
    messages = [b"", b"a\0b", bytes(1 << 20)]
    remote.call("add_peer", agent.metadata())
    for message in messages:
        remote.call("notify", "local", message)
    received = [agent.receive(TIMEOUT_S) for _ in messages]
    assert received == [kvferry.Notification("remote", message) for message in messages]
