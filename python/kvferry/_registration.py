"""Registered memory."""

import threading
from collections.abc import Sequence
from typing import Self

from kvferry import _core
from kvferry._errors import InvalidError
from kvferry._memory import Row, memory_of
from kvferry._pins import pin, unpin


class Registration:
    """Made by `Agent.register()`. Dropping it leaves the memory registered."""

    def __init__(
        self, core: _core.Agent, buffers: Sequence[object], read_only: bool = False
    ) -> None:
        memories = [memory for memory in map(memory_of, buffers) if memory.length]
        self._core = core
        self._rows_by_type: dict[int, list[Row]] = {}
        self._registered_types: list[int] = []
        self._lock = threading.Lock()
        try:
            # Closing goes backwards, so GPU memory that is busy leaves everything registered.
            for mem_type in (_core.DRAM, _core.VRAM):
                if group := [memory for memory in memories if memory.mem_type == mem_type]:
                    rows = self._rows_by_type[mem_type] = [memory.row for memory in group]
                    core.register(mem_type, _packed(rows), None, (), read_only)
                    pin(core, group)
                    self._registered_types.append(mem_type)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Deregisters. Afterwards neither a peer nor a request of ours touches the memory.

        After BusyError the buffers stay registered and alive, and it can be called again.
        """
        with self._lock:
            while self._registered_types and not self._core.closed:
                mem_type = self._registered_types[-1]
                rows = self._rows_by_type[mem_type]
                self._core.deregister(mem_type, _packed(rows))
                self._registered_types.pop()
                unpin(self._core, mem_type, rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def select(only: Sequence[Registration]) -> tuple[int, bytearray | None]:
    """The memory type and the rows of partial metadata. Without registrations, None: all memory."""
    rows_by_type: dict[int, list[Row]] = {}
    for registration in only:
        if not isinstance(registration, Registration):
            raise TypeError(f"expected a Registration, not {type(registration).__name__}")
        for mem_type, rows in registration._rows_by_type.items():
            rows_by_type.setdefault(mem_type, []).extend(rows)
    if len(rows_by_type) > 1:
        raise InvalidError(
            "partial metadata cannot mix host and GPU memory; register and list them apart"
        )
    mem_type, rows = next(iter(rows_by_type.items()), (_core.DRAM, []))
    return mem_type, _packed(rows) if only else None


def _packed(rows: list[Row]) -> bytearray:
    return _core.pack_rows(rows, 3, 3)
