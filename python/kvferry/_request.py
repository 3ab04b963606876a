"""A posted request, and what it can tell about itself."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

from kvferry import _core
from kvferry._errors import InvalidError, make_error
from kvferry._gpu_buffers import BuffersBehind
from kvferry._streams import post
from kvferry._watcher import Watcher

Priority: TypeAlias = Literal["high", "normal", "low"]


@dataclass(frozen=True)
class Report:
    """All from `route` on describe the latest post. Up to `fenced` they wait for its end."""

    backend: str
    nbytes: int
    descriptors: int
    """Blocks, after neighbours were merged."""
    route: str
    """"self", "mapped", "cuda_ipc", "shared_memory", "relay", "direct", "storage" or "none"."""
    route_reason: str
    operations: int
    """Frames, puts, gets, GPU launches, or reads and writes of storage."""
    start_ns: int
    """time.monotonic_ns() at the post."""
    post_ns: int
    transfer_ns: int
    """From the post to the end, however late that was noticed."""
    fenced: bool
    """Whether the request can no longer change the peer's memory."""
    bytes_done: int = 0
    elapsed_ns: int = 0
    """Until now, or `transfer_ns`. The next five add up to it."""
    queued_ns: int = 0
    connecting_ns: int = 0
    wire_ns: int = 0
    peer_ns: int = 0
    gpu_ns: int = 0
    rtt_ns: int = 0
    """With the next three, of its connection meanwhile. 0 where that is unknown."""
    window_bytes: int = 0
    sent_packets: int = 0
    retransmitted_packets: int = 0
    bottleneck_kind: str = "none"
    """Or "queue", "connecting", "rate", "loss", "latency", "window", "network", "copy", "peer",
    "gpu" or "storage"."""
    bottleneck: str = ""
    """One sentence, for people."""


def report_of(xfer: _core.Xfer) -> Report:
    result, progress = xfer.report()
    return Report(**result, **progress)


class Request:
    """Made, and posted, by `read()` and `write()`. Closing or dropping it cancels it.

    `await request` waits for it, and cancelling the waiting task cancels the request.
    """

    __slots__ = ("_gpu_buffers", "_watcher", "_xfer")

    def __init__(
        self,
        xfer: _core.Xfer,
        watcher: Watcher,
        after: object,
        deadline: float | None = None,
        gpu_buffers: tuple[BuffersBehind, ...] = (),
    ) -> None:
        self._xfer = xfer
        self._watcher = watcher
        self._gpu_buffers = gpu_buffers
        if deadline is not None:
            xfer.set_deadline(_deadline_ms(deadline))
        if after is None and not gpu_buffers:
            xfer.post(b"")
        else:
            post(xfer, after, gpu_buffers)

    def done(self) -> bool:
        """Whether every byte is at its destination. Raises the error of a failed request."""
        return self._xfer.test()

    def wait(self, timeout: float | None = None) -> None:
        """Blocks until done. TimeoutError, after `timeout` seconds, leaves the request running."""
        if not self._xfer.wait(timeout):
            raise TimeoutError(f"the request is still running after {timeout} s")

    def __await__(self) -> Generator[Any, None, None]:
        return self._watcher.until_done(self._xfer).__await__()

    # send() and throw() make the request a coroutine to asyncio. It wraps any other awaitable in
    # a coroutine of its own, which swallows a cancellation that comes before its first step.

    def send(self, value: None, /) -> object:
        """For asyncio's tasks."""
        return self._watcher.step(self._xfer, None)

    def throw(self, error: BaseException | type[BaseException], /, *_: object) -> object:
        """For asyncio's tasks."""
        return self._watcher.step(self._xfer, error() if isinstance(error, type) else error)

    def repost(self, *, after: object = None) -> None:
        """Runs an ended request again, with all its options except `after`."""
        if after is None and not self._gpu_buffers:
            self._xfer.post(b"")
        else:
            post(self._xfer, after, self._gpu_buffers)

    def cancel(self) -> None:
        """Stops a running request and drops its notification. An ended one keeps its result."""
        self._xfer.cancel()

    def failures(self) -> dict[int, type[Exception]]:
        """For an ended request: by position, the kind of error of each block that failed.

        With storage the other blocks have arrived, and NotFoundError marks a miss. Between agents
        all blocks share the request's fate.
        """
        return {at: type(make_error(status, "")) for at, status in self._xfer.failures().items()}

    def report(self) -> Report:
        """Any thread may ask, also while the request runs."""
        return report_of(self._xfer)

    def close(self) -> None:
        """Cancels and frees. Afterwards the request no longer touches local memory."""
        self._xfer.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._xfer.release()


def _deadline_ms(seconds: float) -> int:
    if not seconds > 0:
        raise InvalidError(f"deadline must be above 0 seconds, not {seconds}")
    return math.ceil(seconds * 1000) if seconds < 2**40 else -1
