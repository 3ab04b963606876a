"""Deadlines, revoking, read-only memory and the secret, through the typed interface."""

import math

import numpy as np
import pytest

import kvferry
from kvferry import Blocks
from remote import TIMEOUT_S


@pytest.fixture
def owner(route):
    with kvferry.Agent("owner", backends=[route.backend]) as owner:
        yield owner


def test_a_deadline_fails_a_request_to_a_frozen_peer(agent, peer, remote, pool):
    with agent.prepare(Blocks.of(pool)) as local, agent.prepare(remote.span(), peer=peer) as far:
        with remote.paused():
            requests = [
                agent.read(pool, peer, remote.span(), deadline=0.02),
                local.write([0], far, [0], deadline=0.02),
            ]
            for request in requests:
                with pytest.raises(kvferry.StalledError, match="deadline of 20 ms"):
                    request.wait(TIMEOUT_S)
        local.read([0], far, [0], deadline=math.inf).wait(TIMEOUT_S)


@pytest.mark.parametrize("deadline", [0, -1, math.nan])
def test_a_deadline_must_lie_ahead(agent, peer, remote, pool, deadline):
    with pytest.raises(kvferry.InvalidError, match="deadline must be above 0"):
        agent.read(pool, peer, remote.span(), deadline=deadline)


def test_a_revoked_peer_is_refused_until_it_is_admitted(agent, owner, pool):
    cache = np.ones(64, np.uint8)
    owner.register(cache)
    agent.add_peer(owner.metadata())
    owner.revoke_peer(agent.name)
    with pytest.raises(kvferry.DisconnectedError, match="revoked"):
        agent.write(pool[:64], "owner", Blocks.of(cache)).wait(TIMEOUT_S)
    assert cache.all()
    owner.admit_peer(agent.name)
    agent.write(pool[:64], "owner", Blocks.of(cache)).wait(TIMEOUT_S)
    assert not cache.any()
    with pytest.raises(kvferry.InvalidError, match="own"):
        owner.revoke_peer("owner", timeout=None)


def test_read_only_memory_can_only_be_read(agent, owner, pool):
    weights = np.ones(64, np.uint8)
    owner.register(weights, read_only=True)
    agent.add_peer(owner.metadata())
    with pytest.raises(kvferry.InvalidError, match="read-only"):
        agent.write(pool[:64], "owner", Blocks.of(weights))
    agent.read(pool[:64], "owner", Blocks.of(weights)).wait(TIMEOUT_S)
    assert pool[:64].all()


def test_the_secret_admits_those_who_share_it(agent, route, pool, monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", "0123456789abcdef")
    cache = np.ones(64, np.uint8)
    with (
        kvferry.Agent("owner", backends=[route.backend]) as owner,
        kvferry.Agent("friend", backends=[route.backend]) as friend,
    ):
        owner.register(cache)
        friend.register(pool)
        for reader in (agent, friend):
            reader.add_peer(owner.metadata())
        with pytest.raises(kvferry.MismatchError, match="KVFERRY_SECRET"):
            agent.read(pool[:64], "owner", Blocks.of(cache)).wait(TIMEOUT_S)
        friend.read(pool[:64], "owner", Blocks.of(cache)).wait(TIMEOUT_S)
    assert pool[:64].all()


def test_flushing_waits_until_notifications_are_confirmed(agent, peer, remote):
    with remote.paused():
        agent.notify(peer, b"hello")
        assert not agent.flush_notifications(peer, 0.02)
        assert not agent.flush_notifications(timeout=0)
    assert agent.flush_notifications()
    assert remote.call("receive", 0).message == b"hello"
    assert agent.lost_notifications == 0


def test_closing_warns_of_unconfirmed_notifications(agent, peer, remote, pool, capfd):
    agent.read(pool, peer, remote.span()).wait(TIMEOUT_S)
    with remote.paused():
        for _ in range(3):
            agent.notify(peer, b"bye")
        agent.close()
    assert agent.lost_notifications == 3
    assert "3 notifications to peer 'remote' may not have arrived" in capfd.readouterr().err
