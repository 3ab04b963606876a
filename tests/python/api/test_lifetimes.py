"""Handles and buffers against other threads, signals, the collector, fork and exit."""

import gc
import itertools
import mmap
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvferry
from kvferry import Blocks
from probes import interrupt_at, peak_allocation, run_script
from remote import TIMEOUT_S

ENDED = (kvferry.CanceledError, kvferry.ClosedError)


def test_buffer_lives_until_its_last_registration_ends(agent):
    buffer = np.zeros(64)
    alive = weakref.ref(buffer)
    first, second = agent.register(buffer), agent.register(buffer)
    del buffer
    first.close()
    first.close()
    assert alive() is not None
    second.close()
    assert alive() is None


def test_forgotten_registration_holds_the_buffer_until_the_agent_closes(agent):
    buffer = bytearray(64)
    agent.register(buffer)
    gc.collect()
    with pytest.raises(BufferError):
        buffer.extend(b"grown")
    agent.close()
    buffer.extend(b"grown")
    assert len(buffer) == 69


def is_registered(agent, blocks):
    try:
        agent.prepare(blocks).close()
    except kvferry.NotFoundError:
        return False
    return True


def test_ctrl_c_never_leaves_freed_memory_registered(agent):
    for step in itertools.count():
        buffer = np.zeros(64)
        alive, blocks = weakref.ref(buffer), Blocks.of(buffer)
        interrupted = interrupt_at(step, agent.register, buffer)
        del buffer
        assert alive() is not None or not is_registered(agent, blocks), step
        if not interrupted:
            break
    assert step > 100


def test_interrupted_close_can_be_repeated_and_spares_other_registrations(agent):
    buffer = np.zeros(64)
    for step in itertools.count():
        with agent.register(buffer):
            registration = agent.register(buffer)
            interrupted = interrupt_at(step, registration.close)
            registration.close()
            assert is_registered(agent, Blocks.of(buffer)), step
        assert not is_registered(agent, Blocks.of(buffer)), step
        if not interrupted:
            break
    assert step > 10


@pytest.mark.parametrize(
    "view",
    [
        lambda owner: owner,
        lambda owner: memoryview(owner)[8:],
        lambda owner: np.ndarray(8, np.uint8, owner)[2:],
        lambda owner: np.lib.stride_tricks.as_strided(np.ndarray(8, np.uint8, owner)),
    ],
)
@pytest.mark.parametrize(
    ("make", "free"),
    [
        (lambda: bytearray(64), bytearray.clear),
        (lambda: mmap.mmap(-1, 64), mmap.mmap.close),
        (lambda: np.zeros(64, np.uint8), lambda array: array.resize(1 << 20, refcheck=False)),
    ],
)
def test_the_owner_of_registered_bytes_cannot_free_them(agent, view, make, free):
    owner = make()
    with agent.register(view(owner)), pytest.raises((BufferError, ValueError)):
        free(owner)
    free(owner)


def test_closed_things_say_so_and_close_again(agent, pool):
    blocks = Blocks.of(pool, block_bytes=8)
    registration = agent.register(pool)
    local, target = agent.prepare(blocks), agent.prepare(blocks, peer=agent.name)
    request = local.read([0], target, [1])
    request.close()
    with pytest.raises(kvferry.ClosedError, match="request"):
        request.done()
    target.close()
    with pytest.raises(kvferry.ClosedError, match="remote list"):
        local.read([0], target, [1])
    agent.close()
    with pytest.raises(kvferry.ClosedError):
        agent.metadata()
    for closable in (request, target, local, registration, agent):
        closable.close()


def test_dropping_a_running_request_warns(agent, peer, remote, pool):
    with remote.paused(), pytest.warns(RuntimeWarning, match="cancelled"):
        agent.read(pool, peer, remote.span())


def poll_for_ever(request, started):
    started.wait()
    while not request.done():
        pass


def wait_for_ever(request, started):
    started.wait()
    request.wait()


@pytest.mark.parametrize("closing", ["request", "agent"])
def test_closing_ends_other_threads_polls_and_waits(agent, peer, remote, pool, closing):
    with remote.paused(), ThreadPoolExecutor(3) as threads:
        for _ in range(20 if closing == "request" else 1):
            request, started = agent.read(pool, peer, remote.span()), threading.Barrier(4)
            jobs = (poll_for_ever, wait_for_ever, wait_for_ever)
            users = [threads.submit(job, request, started) for job in jobs]
            started.wait()
            (request if closing == "request" else agent).close()
            for user in users:
                assert isinstance(user.exception(TIMEOUT_S), ENDED)


def test_closing_the_agent_ends_a_receive(agent):
    with ThreadPoolExecutor(1) as threads:
        receiver = threads.submit(agent.receive)
        agent.close()
        assert isinstance(receiver.exception(TIMEOUT_S), kvferry.ClosedError)


def test_closing_a_list_while_another_thread_picks(agent, pool):
    blocks = Blocks.of(pool, block_bytes=8)
    evens = np.arange(0, 100_000, 2)
    local, picking = agent.prepare(blocks), threading.Event()

    def pick_for_ever(target):
        while True:
            local.read(evens, target, evens + 1).close()
            picking.set()

    with ThreadPoolExecutor(1) as threads:
        for _ in range(10):
            target = agent.prepare(blocks, peer=agent.name)
            picking.clear()
            picker = threads.submit(pick_for_ever, target)
            picking.wait(TIMEOUT_S)
            target.close()
            assert isinstance(picker.exception(TIMEOUT_S), kvferry.ClosedError)


def test_ctrl_c_interrupts_waits(agent, peer, remote, pool):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with remote.paused(), agent.read(pool, peer, remote.span()) as request:
            for wait in (request.wait, agent.receive):
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                with pytest.raises(KeyboardInterrupt):
                    wait()
            assert not request.done()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_polling_allocates_nothing(agent, peer, remote, pool):
    with remote.paused(), agent.read(pool, peer, remote.span()) as request:
        assert peak_allocation(request.done) == 0
        assert peak_allocation(lambda: agent.receive(0)) == 0
        assert peak_allocation(request.report) > 0


def test_exit_closes_agents_and_delivers_their_last_words(remote):
    result = run_script(f"""
        import threading, numpy, kvferry
        agent, pool = kvferry.Agent("leaving", backends=["TCP"]), numpy.zeros(1 << 20, "u1")
        agent.register(pool)
        peer = agent.add_peer({remote.metadata!r})
        request = agent.read(pool, peer, kvferry.Blocks([({remote.address}, 1 << 20, 0)]))
        def busy():
            while True:
                request.wait()
                request.repost()
        threading.excepthook = lambda _: None
        threading.Thread(target=busy, daemon=True).start()
        agent.notify(peer, b"bye")
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert remote.call("receive", TIMEOUT_S).message == b"bye"


def test_forked_child_is_refused_and_leaves_the_parent_working():
    result = run_script("""
        import os, sys, kvferry
        agent = kvferry.Agent("parent", backends=["TCP"])
        if os.fork() == 0:
            try:
                agent.metadata()
            except kvferry.ClosedError as error:
                print(error)
            sys.exit()
        assert os.wait()[1] == 0
        agent.notify("parent", b"alive")
        print(agent.receive(30).message)
    """)
    assert result.returncode == 0, result.stderr
    assert "fork" in result.stdout
    assert "alive" in result.stdout
