"""Blocks that were checked once, for requests that pick them by index."""

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

from numpy.typing import NDArray

from kvferry import _core
from kvferry._request import Request
from kvferry._watcher import Watcher

Indices: TypeAlias = Sequence[int] | NDArray[Any]


class PreparedList:
    """Made by `Agent.prepare()`. Requests start from a local list and name a peer's."""

    __slots__ = ("_list", "_watcher")

    def __init__(self, prepared: _core.List, watcher: Watcher) -> None:
        self._list = prepared
        self._watcher = watcher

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
    ) -> Request:
        """Starts copying block `remote_indices[i]` of `remote` to our block `local_indices[i]`.

        The peer receives `notify`, unless it is empty, once all the data has arrived. With `after`,
        a CUDA stream or event, the copy waits for the work that is queued on it; the call does not.
        A request that has not ended `deadline` seconds after its post fails with StalledError.
        """
        return self._start(
            _core.READ, local_indices, remote, remote_indices, notify, backend, after, deadline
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
    ) -> Request:
        """As `read()`, in the other direction."""
        return self._start(
            _core.WRITE, local_indices, remote, remote_indices, notify, backend, after, deadline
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
    ) -> Request:
        if not isinstance(remote, PreparedList):
            raise TypeError(f"remote must be a PreparedList, not {type(remote).__name__}")
        xfer = self._list.pick(
            op, local_indices, remote._list, remote_indices, notify, backend, False
        )
        return Request(xfer, self._watcher, after, deadline)

    def __len__(self) -> int:
        return self._list.length()

    def close(self) -> None:
        """Frees the list. Requests that were made from it stay valid."""
        self._list.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
