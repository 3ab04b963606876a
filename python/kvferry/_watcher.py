"""Wakes the coroutines that await an agent's requests."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from kvferry import _core


@dataclass
class _Watch:
    """One event loop's awaiters. Only that loop's thread touches them."""

    fd: int
    awaiters: dict[asyncio.Future[None], _core.Xfer] = field(default_factory=dict)

    def wake_ended(self) -> None:
        for future, xfer in list(self.awaiters.items()):
            if future.done():
                continue
            try:
                if xfer.test():
                    future.set_result(None)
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
        future = loop.create_future()
        watch.awaiters[future] = xfer
        try:
            # Another loop may have cleared the descriptor before we joined.
            if not xfer.test():
                await future
        except asyncio.CancelledError:
            xfer.cancel()
            raise
        finally:
            del watch.awaiters[future]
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

    def wake_all(self) -> None:
        with self._lock:
            watches = list(self._watches.items())
        for loop, watch in watches:
            try:
                loop.call_soon_threadsafe(watch.wake_ended)
            except RuntimeError:  # The loop was closed over its awaiters.
                self._leave(loop, watch)

    def _on_readable(self) -> None:
        self._core.progress()
        self.wake_all()

    def _join(self, loop: asyncio.AbstractEventLoop) -> _Watch:
        with self._lock:
            if loop not in self._watches:
                # A copy of our own stays valid whenever the agent closes the original.
                self._watches[loop] = _Watch(os.dup(self._core.fileno()))
                loop.add_reader(self._watches[loop].fd, self._on_readable)
            return self._watches[loop]

    def _leave(self, loop: asyncio.AbstractEventLoop, watch: _Watch) -> None:
        with self._lock:
            if self._watches.pop(loop, None) is None:
                return
        if not loop.is_closed():
            loop.remove_reader(watch.fd)
        os.close(watch.fd)
