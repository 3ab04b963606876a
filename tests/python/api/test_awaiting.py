import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvferry
from remote import POOL_BYTES, TIMEOUT_S, on_every_route, pattern

PART = POOL_BYTES // 256


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, TIMEOUT_S))


def read_part(agent, peer, remote, pool, part):
    return agent.read(pool[part * PART :][:PART], peer, remote.span(part * PART, PART))


async def start_awaiting(*requests):
    tasks = [asyncio.ensure_future(request) for request in requests]
    await asyncio.sleep(0)
    return tasks


@on_every_route
def test_many_awaiters_share_a_loop(agent, peer, remote, pool):
    async def main():
        with remote.paused():
            requests = [read_part(agent, peer, remote, pool, part) for part in range(256)]
            tasks = await start_awaiting(*requests, requests[0])
            assert not any(task.done() for task in tasks)
        await asyncio.gather(*tasks)

    run(main())
    assert np.array_equal(pool, pattern())


class CountsTests:
    """Stands in for the extension's request."""

    def __init__(self, xfer):
        self.xfer, self.tests = xfer, 0

    def test(self):
        self.tests += 1
        return self.xfer.test()

    def __getattr__(self, name):
        return getattr(self.xfer, name)


def test_an_await_tests_no_other_awaited_request(agent, peer, remote, pool):
    async def main():
        with remote.paused():
            waiting = [read_part(agent, peer, remote, pool, part) for part in range(100)]
            for request in waiting:
                request._xfer = CountsTests(request._xfer)
            tasks = await start_awaiting(*waiting)
            half = POOL_BYTES // 2
            for _ in range(20):
                await agent.read(pool[half:][:PART], agent.name, kvferry.Blocks.of(pool[-PART:]))
            assert {request._xfer.tests for request in waiting} == {1}
        await asyncio.gather(*tasks)

    run(main())


def test_two_loops_await_one_request(agent, peer, remote, pool):
    are_waiting = threading.Barrier(3)

    async def wait_for(request):
        [task] = await start_awaiting(request)
        are_waiting.wait(TIMEOUT_S)
        await task

    with ThreadPoolExecutor(2) as threads:
        with remote.paused():
            request = agent.read(pool, peer, remote.span())
            loops = [threads.submit(run, wait_for(request)) for _ in range(2)]
            are_waiting.wait(TIMEOUT_S)
        for loop in loops:
            loop.result()
    assert np.array_equal(pool, pattern())


def test_loops_in_several_threads_all_wake(agent, peer, remote, pool):
    async def read_quarter(first):
        for part in range(first, 256, 4):
            await read_part(agent, peer, remote, pool, part)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, [read_quarter(first) for first in range(4)]))
    assert np.array_equal(pool, pattern())


def test_awaiter_wakes_when_another_thread_finishes_the_request(agent, peer, remote, pool):
    async def main():
        with remote.paused():
            request = agent.read(pool, peer, remote.span())
            [task] = await start_awaiting(request)
        while not request.done():
            pass
        await task

    run(main())
    assert np.array_equal(pool, pattern())


def test_cancelling_the_task_cancels_the_request_and_leaks_nothing(agent, peer, remote, pool):
    async def give_up():
        request = agent.read(pool, peer, remote.span())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0.05)
        with pytest.raises(kvferry.CanceledError):
            request.done()
        return os.listdir("/proc/self/fd")

    with remote.paused():
        assert run(give_up()) == run(give_up())


async def no_time_left(request):
    await asyncio.wait_for(request, 0)


async def cancelled_gather(request):
    gathered = asyncio.gather(request)
    gathered.cancel()
    await gathered


async def cancelled_task(request):
    task = asyncio.ensure_future(request)
    task.cancel()
    await task


@pytest.mark.parametrize("give_up", [no_time_left, cancelled_gather, cancelled_task])
def test_cancelling_before_the_first_step_cancels_the_request(agent, peer, remote, pool, give_up):
    with remote.paused(), agent.read(pool, peer, remote.span()) as request:
        with pytest.raises((TimeoutError, asyncio.CancelledError)):
            run(give_up(request))
        with pytest.raises(kvferry.CanceledError):
            request.done()


@pytest.mark.parametrize("ending", ["peer dies", "request closes", "agent closes"])
def test_awaiter_gets_the_failure(agent, peer, remote, pool, ending):
    remote.pause()
    request = agent.read(pool, peer, remote.span())
    end, errors = {
        "peer dies": (remote.kill, kvferry.DisconnectedError),
        "request closes": (request.close, (kvferry.ClosedError, kvferry.CanceledError)),
        "agent closes": (agent.close, (kvferry.ClosedError, kvferry.CanceledError)),
    }[ending]
    ender = threading.Thread(target=end)

    async def main():
        [task] = await start_awaiting(request)
        ender.start()
        await task

    with pytest.raises(errors):
        run(main())
    ender.join()
