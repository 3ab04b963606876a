"""Blocks that were checked once, for requests that pick them by index."""

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

from numpy.typing import NDArray

from kvferry import _core
from kvferry._gpu_buffers import BuffersBehind
from kvferry._request import Priority, Request
from kvferry._watcher import Watcher

Indices: TypeAlias = Sequence[int] | NDArray[Any]


class PreparedList:
    """Made by `Agent.prepare()`. Requests start from a local list and name a peer's."""

    __slots__ = ("_gpu_buffers", "_list", "_watcher")

    def __init__(
        self, prepared: _core.List, watcher: Watcher, gpu_buffers: tuple[BuffersBehind, ...] = ()
    ) -> None:
        self._list = prepared
        self._watcher = watcher
        self._gpu_buffers = gpu_buffers

    def read(
        self,
        local_indices: Indices,
        remote: "PreparedList",
        remote_indices: Indices,
        *,
        notify: bytes = b"",
        backend: str | None = None,
        after: object = None,
        deadline: float | None = None,
        priority: Priority = "normal",
    ) -> Request:
        """Starts copying block `remote_indices[i]` of `remote` to our block `local_indices[i]`.

        The peer receives `notify`, unless it is empty, once all the data has arrived.
        The copy waits for the work that is queued on the streams of our GPU buffers in the lists,
        or else on `after`: a CUDA stream, an event, or NO_WAIT. The call itself does not wait.
        A request that has not ended `deadline` seconds after its post fails with StalledError.
        `priority` sets its share of a connection or storage backend that other requests use too.
        """
        return self._start(
            _core.READ,
            local_indices,
            remote,
            remote_indices,
            notify,
            backend,
            after,
            deadline,
            priority,
        )

    def write(
        self,
        local_indices: Indices,
        remote: "PreparedList",
        remote_indices: Indices,
        *,
        notify: bytes = b"",
        backend: str | None = None,
        after: object = None,
        deadline: float | None = None,
        priority: Priority = "normal",
    ) -> Request:
        """As `read()`, in the other direction."""
        return self._start(
            _core.WRITE,
            local_indices,
            remote,
            remote_indices,
            notify,
            backend,
            after,
            deadline,
            priority,
        )

    def _start(
        self,
        op: int,
        local_indices: Indices,
        remote: "PreparedList",
        remote_indices: Indices,
        notify: bytes,
        backend: str | None,
        after: object,
        deadline: float | None,
        priority: Priority,
    ) -> Request:
        if not isinstance(remote, PreparedList):
            raise TypeError(f"remote must be a PreparedList, not {type(remote).__name__}")
        xfer = self._list.pick(
            op, local_indices, remote._list, remote_indices, notify, backend, False, priority
        )
        return Request(
            xfer, self._watcher, after, deadline, self._gpu_buffers + remote._gpu_buffers
        )

    def __len__(self) -> int:
        return self._list.length()

    def close(self) -> None:
        """Frees the list. Requests that were made from it stay valid."""
        self._list.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
