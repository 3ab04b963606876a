"""Handles to prepared lists and requests. Each releases itself when it is dropped."""

from kvferry import _core

nixl_backend_handle = int


class nixl_prepped_dlist_handle:
    __slots__ = ("_backends", "_list")

    def __init__(self, prepared: _core.List, backends: str | None) -> None:
        self._list = prepared
        self._backends = backends

    @property
    def _handle(self) -> int:
        return id(self._list)

    def release(self) -> None:
        self._list.release()

    def __repr__(self) -> str:
        return f"nixl_prepped_dlist_handle({self._handle:#x})"


class nixl_xfer_handle:
    __slots__ = ("_xfer",)

    def __init__(self, xfer: _core.Xfer) -> None:
        self._xfer = xfer

    @property
    def _handle(self) -> int:
        return id(self._xfer)

    def release(self) -> None:
        """Cancels a running request. After success it no longer touches local memory."""
        self._xfer.release()

    def __repr__(self) -> str:
        return f"nixl_xfer_handle({self._handle:#x})"


def require(argument: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"{argument} must be a {kind.__name__}, not {type(value).__name__}"
        ) from None
