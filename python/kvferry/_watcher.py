"""Wakes the coroutines that await an agent's requests."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kvferry import _core


@dataclass
class _Watch:
    """One event loop's awaiters, by the id of their request. Only its thread changes them."""

    fd: int
    awaiters: dict[int, dict[asyncio.Future[None], _core.Xfer]] = field(default_factory=dict)

    def wake(self, tags: list[int]) -> None:
        for tag in tags:
            for future, xfer in list(self.awaiters.get(tag, {}).items()):
                if future.done():
                    continue
                try:
                    if xfer.test():
                        future.set_result(None)
                    else:  # It was posted again, or the tag is of an earlier request with its id.
                        xfer.watch(tag)
                except Exception as error:
                    future.set_exception(error)


class Watcher:
    """An agent has one descriptor, so the loop that clears it passes the news to the others."""

    def __init__(self, core: _core.Agent) -> None:
        self._core = core
        self._watches: dict[asyncio.AbstractEventLoop, _Watch] = {}
        self._suspended: dict[asyncio.Task[Any] | None, Coroutine[Any, None, None]] = {}
        # Reentrant, because the collector may finalize an abandoned awaiter at any point.
        self._lock = threading.RLock()

    async def until_done(self, xfer: _core.Xfer) -> None:
        if xfer.test():
            return
        loop = asyncio.get_running_loop()
        watch = self._join(loop)
        future, tag = loop.create_future(), id(xfer)
        awaiters = watch.awaiters.setdefault(tag, {})
        awaiters[future] = xfer
        try:
            xfer.watch(tag)
            await future
        except asyncio.CancelledError:
            xfer.cancel()
            raise
        finally:
            del awaiters[future]
            if not awaiters:
                del watch.awaiters[tag]
            if not watch.awaiters:
                self._leave(loop, watch)

    def step(self, xfer: _core.Xfer, error: BaseException | None) -> object:
        """Advances `until_done()` for a task whose coroutine is the request itself."""
        task = asyncio.current_task()
        awaiter = self._suspended.pop(task, None)
        if awaiter is None:
            if error is not None:
                xfer.cancel()
                raise error
            awaiter = self.until_done(xfer)
        future = awaiter.send(None) if error is None else awaiter.throw(error)
        self._suspended[task] = awaiter
        return future

    def _on_readable(self, ours: _Watch) -> None:
        ended = self._core.take_ended()
        with self._lock:
            watches = list(self._watches.items())
        for loop, watch in watches:
            if loop.is_closed():  # Over its awaiters.
                self._leave(loop, watch)
            elif watch is not ours and (tags := [tag for tag in ended if tag in watch.awaiters]):
                with suppress(RuntimeError):  # It has closed just now.
                    loop.call_soon_threadsafe(watch.wake, tags)
        ours.wake(ended)

    def _join(self, loop: asyncio.AbstractEventLoop) -> _Watch:
        with self._lock:
            if loop not in self._watches:
                # A copy of our own stays valid whenever the agent closes the original.
                watch = self._watches[loop] = _Watch(os.dup(self._core.fileno()))
                loop.add_reader(watch.fd, self._on_readable, watch)
            return self._watches[loop]

    def _leave(self, loop: asyncio.AbstractEventLoop, watch: _Watch) -> None:
        with self._lock:
            if self._watches.pop(loop, None) is None:
                return
        if not loop.is_closed():
            loop.remove_reader(watch.fd)
        os.close(watch.fd)
